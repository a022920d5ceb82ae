//! How to make a server.

use super::listener::ServerSettings;
use crate::threads::Idle;

#[derive(Clone, Debug)]
pub(super) enum ThreadModel {
    /// This many pinned workers, on the next cores of the engine.
    Workers(usize),
    WorkersOn(Vec<usize>),
    PerConnection,
}

/// How to make a server. A URL's `max_req` and `max_resp` override the limits that are set here.
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerConfig {
    pub(super) settings: ServerSettings,
    pub(super) threads: ThreadModel,
    pub(super) idle: Idle,
    pub(super) tcp_idle: Option<Idle>,
}

impl ServerConfig {
    /// Listens at `url`, whose port may be 0, for clients that ask for this service's name.
    pub fn new(url: impl Into<String>, service: impl Into<String>) -> Self {
        let settings = ServerSettings {
            service: service.into(),
            urls: vec![url.into()],
            max_request_bytes: 16 << 20,
            max_reply_bytes: 16 << 20,
            max_inflight: crate::rpc::MAX_INFLIGHT,
            max_connections: 256,
            allowed_users: Vec::new(),
            requires_rdma: true,
        };
        Self { settings, threads: ThreadModel::Workers(1), idle: Idle::default(), tcp_idle: None }
    }

    /// Listens there as well. An `o1tcp` and an `o1rdma` URL with one host and port share a socket.
    pub fn also_at(mut self, url: impl Into<String>) -> Self {
        self.settings.urls.push(url.into());
        self
    }

    /// The longest request that a client may ask for: 16 MiB unless set, and at most 1 GiB.
    pub fn max_request_bytes(mut self, max_request_bytes: usize) -> Self {
        self.settings.max_request_bytes = max_request_bytes;
        self
    }

    /// The longest reply that a client may ask for: 16 MiB unless set, and at most 1 GiB.
    pub fn max_reply_bytes(mut self, max_reply_bytes: usize) -> Self {
        self.settings.max_reply_bytes = max_reply_bytes;
        self
    }

    /// The most calls in flight that a connection is granted: 64 unless set lower.
    pub fn max_inflight(mut self, max_inflight: usize) -> Self {
        self.settings.max_inflight = max_inflight;
        self
    }

    /// How many connections there may be at once: 256 unless set, and at most 65,536.
    pub fn max_connections(mut self, max_connections: usize) -> Self {
        self.settings.max_connections = max_connections;
        self
    }

    /// Admits shared-memory clients that run as this user, besides our own.
    pub fn allow_user(mut self, user_id: u32) -> Self {
        self.settings.allowed_users.push(user_id);
        self
    }

    /// Whether a missing RDMA device fails the server, as it does unless this is set. Otherwise it
    /// fails only each client that asks for RDMA, as it always does at an address such as `0.0.0.0`.
    pub fn require_rdma(mut self, requires_rdma: bool) -> Self {
        self.settings.requires_rdma = requires_rdma;
        self
    }

    /// Has this many pinned workers, in place of one. They take cores as the engine's lanes do.
    pub fn workers(self, count: usize) -> Self {
        Self { threads: ThreadModel::Workers(count), ..self }
    }

    /// Has a worker pinned to each of these cores.
    pub fn workers_on(self, cores: impl IntoIterator<Item = usize>) -> Self {
        Self { threads: ThreadModel::WorkersOn(cores.into_iter().collect()), ..self }
    }

    /// Gives each connection a thread that is not pinned, so that its handler may block.
    pub fn thread_per_connection(self) -> Self {
        Self { threads: ThreadModel::PerConnection, ..self }
    }

    /// What the workers do while no request comes.
    pub fn idle(self, idle: Idle) -> Self {
        Self { idle, ..self }
    }

    /// With a thread for each connection, what those of TCP connections do, in place of [`idle`](Self::idle).
    /// Only the drop-in for ofl needs it, and it is no part of the stable API.
    #[doc(hidden)]
    pub fn tcp_idle(self, idle: Idle) -> Self {
        Self { tcp_idle: Some(idle), ..self }
    }
}
