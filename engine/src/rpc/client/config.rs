//! How to make a client, and what is known of one.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::rpc::Backend;

/// A lane's connection to one server. It keeps its memory and its handle from one connection to
/// the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Client(NonZeroU64);

impl Client {
    /// No other client of this process has had the number, so an old handle names nothing.
    pub(super) fn new(index: u8) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NonZeroU64::MIN.saturating_add((NEXT.fetch_add(1, Ordering::Relaxed) << 8 | u64::from(index)) - 1))
    }

    /// Its place in its lane's table.
    #[inline]
    pub(crate) fn index(self) -> u8 {
        self.0.get() as u8
    }

    /// The handle as a number, which is never zero.
    pub fn to_raw(self) -> u64 {
        self.0.get()
    }

    /// Undoes `to_raw`. A made-up number gives a handle that names nothing.
    pub fn from_raw(raw: u64) -> Option<Self> {
        NonZeroU64::new(raw).map(Self)
    }
}

/// How to make a client. The URL's `max_req` and `max_resp` override the limits that are set here.
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientConfig {
    pub(super) url: String,
    pub(super) service: String,
    pub(super) max_request_bytes: usize,
    pub(super) max_reply_bytes: usize,
    pub(super) max_inflight: usize,
    pub(super) stages_replies: bool,
    pub(super) allowed_users: Vec<u32>,
}

impl ClientConfig {
    /// For the server at `url`, which must have this service's name.
    pub fn new(url: impl Into<String>, service: impl Into<String>) -> Self {
        Self {
            url: url.into(),
            service: service.into(),
            max_request_bytes: 16 << 20,
            max_reply_bytes: 64 << 10,
            max_inflight: 4,
            stages_replies: true,
            allowed_users: Vec::new(),
        }
    }

    /// The longest request: 16 MiB unless set, and at most 1 GiB.
    pub fn max_request_bytes(self, max_request_bytes: usize) -> Self {
        Self { max_request_bytes, ..self }
    }

    /// The greatest total of a call's reply ranges: 64 KiB unless set, and at most 1 GiB.
    pub fn max_reply_bytes(self, max_reply_bytes: usize) -> Self {
        Self { max_reply_bytes, ..self }
    }

    /// How many calls there may be at once: 4 unless set, and at most 64. If the server grants
    /// fewer, the others wait their turn in the lane.
    pub fn max_inflight(self, max_inflight: usize) -> Self {
        Self { max_inflight, ..self }
    }

    /// Whether each call has room for a reply that cannot go straight to its ranges, as it has
    /// unless this is set. Without it less memory is pinned, and calls that need it are refused:
    /// those with GPU ranges, and over RDMA those with ranges that are not registered.
    pub fn stage_replies(self, stages_replies: bool) -> Self {
        Self { stages_replies, ..self }
    }

    /// Accepts a shared-memory server that runs as this user, besides our own.
    pub fn allow_user(mut self, user_id: u32) -> Self {
        self.allowed_users.push(user_id);
        self
    }
}

/// A client's settings and state. A worker's may be a moment old.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClientInfo {
    /// What carries its calls.
    pub backend: Backend,
    /// The longest request. Over RDMA it is cut to what the device can send.
    pub max_request_bytes: usize,
    /// The greatest total of a call's reply ranges.
    pub max_reply_bytes: usize,
    /// How many calls there may be at once.
    pub max_inflight: usize,
    /// How many of them the server takes at once. It is zero while there is no connection.
    pub granted_inflight: usize,
    /// Whether some request has yet to leave, so that a caller-driven lane must be polled.
    pub has_unsent_requests: bool,
}

impl ClientInfo {
    /// Whether it is connected, as far as the lane has noticed.
    pub fn is_connected(&self) -> bool {
        self.granted_inflight > 0
    }
}
