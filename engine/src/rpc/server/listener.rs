//! Where a server listens, and what it offers there.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use crate::error::{Result, check_range};
use crate::net::{self, Accept};
use crate::rpc::Backend;
use crate::rpc::handshake::{ConnectionLimits, check_service};
use crate::rpc::socket::HandshakeSocket;
use crate::rpc::url::Url;
use crate::sys::verbs::Domain;
use crate::sys::{socket, tcp};

const MAX_CONNECTIONS: usize = 1 << 16;

/// The settings of a server that do not concern its threads.
#[derive(Clone, Debug)]
pub(super) struct ServerSettings {
    pub(super) service: String,
    pub(super) urls: Vec<String>,
    pub(super) max_request_bytes: usize,
    pub(super) max_reply_bytes: usize,
    pub(super) max_inflight: usize,
    pub(super) max_connections: usize,
    pub(super) allowed_users: Vec<u32>,
    pub(super) requires_rdma: bool,
}

enum ListeningSocket {
    Tcp(tcp::TcpListener),
    Unix(socket::UnixListener),
}

/// One listening socket. TCP and RDMA share it if their URLs have the same host and port.
pub(super) struct Listener {
    socket: ListeningSocket,
    /// One for each backend. A URL is as it was given, so its port may be 0.
    offers: Vec<(Url, ConnectionLimits)>,
}

impl ServerSettings {
    /// Returns the listeners, and each URL as a client would give it.
    pub(super) fn listen(&self) -> Result<(Vec<Listener>, Vec<String>)> {
        check_service(&self.service)?;
        check_range("max_connections", self.max_connections, 1..=MAX_CONNECTIONS)?;
        let (mut listeners, mut urls) = (Vec::<Listener>::new(), Vec::new());
        for text in &self.urls {
            let url: Url = text.parse()?;
            let limits = ConnectionLimits::new(
                url.request_bytes.unwrap_or(self.max_request_bytes),
                url.reply_bytes.unwrap_or(self.max_reply_bytes),
                self.max_inflight,
            )?;
            let index = match listeners.iter().position(|listener| listener.can_share_with(&url)) {
                Some(index) => index,
                None => {
                    listeners.push(Listener::open(&url, !self.allowed_users.is_empty())?);
                    listeners.len() - 1
                }
            };
            let listener = &mut listeners[index];
            let specific = listener.bound().map(|bound| bound.ip()).filter(|local| !local.is_unspecified());
            if let Some(local) = specific.filter(|_| url.backend == Backend::Rdma && self.requires_rdma) {
                Domain::open(&url.rdma, local)?;
            }
            urls.push(Url { port: listener.bound().map_or(0, |bound| bound.port()), ..url.clone() }.to_string());
            listener.offers.push((url, limits));
        }
        Ok((listeners, urls))
    }
}

impl Listener {
    fn open(url: &Url, open_to_all: bool) -> Result<Self> {
        let socket = match url.backend {
            Backend::SharedMemory => {
                socket::UnixListener::bind(&url.location(), open_to_all).map(ListeningSocket::Unix)
            }
            _ => net::listen(&url.host_port().resolve()?).map(ListeningSocket::Tcp).map_err(Into::into),
        };
        Ok(Self { socket: socket.map_err(|cause| net::cannot_listen(url, cause))?, offers: Vec::new() })
    }

    fn bound(&self) -> Option<SocketAddr> {
        if let ListeningSocket::Tcp(listener) = &self.socket { Some(listener.address()) } else { None }
    }

    fn can_share_with(&self, url: &Url) -> bool {
        let differs_only_in_backend = |(other, _): &(Url, _)| {
            other.backend != url.backend && (&other.host_or_name, other.port) == (&url.host_or_name, url.port)
        };
        self.bound().is_some()
            && url.backend != Backend::SharedMemory
            && self.offers.iter().all(differs_only_in_backend)
    }

    pub(super) fn offer_for(&self, backend: Option<Backend>) -> Option<&(Url, ConnectionLimits)> {
        self.offers.iter().find(|(url, _)| Some(url.backend) == backend)
    }
}

impl Accept for Listener {
    type Connection = HandshakeSocket;

    fn accept(&self) -> rustix::io::Result<HandshakeSocket> {
        match &self.socket {
            ListeningSocket::Tcp(listener) => listener.accept().map(HandshakeSocket::Tcp),
            ListeningSocket::Unix(listener) => listener.accept().map(HandshakeSocket::Unix),
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.socket {
            ListeningSocket::Tcp(listener) => listener.as_fd(),
            ListeningSocket::Unix(listener) => listener.as_fd(),
        }
    }
}
