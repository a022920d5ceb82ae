//! Where a server listens, and what it offers there.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use crate::error::{Result, check_range};
use crate::net::{self, Accept};
use crate::rpc::Backend;
use crate::rpc::handshake::{Limits, check_service};
use crate::rpc::socket::Socket;
use crate::rpc::url::Url;
use crate::sys::verbs::Domain;
use crate::sys::{socket, tcp};

const MAX_CONNECTIONS: usize = 1 << 16;

/// The settings of a server that do not concern its threads.
#[derive(Clone, Debug)]
pub(crate) struct Offer {
    pub(crate) service: String,
    pub(crate) urls: Vec<String>,
    pub(crate) max_request_bytes: usize,
    pub(crate) max_reply_bytes: usize,
    pub(crate) max_inflight: usize,
    pub(crate) max_connections: usize,
    pub(crate) allowed_users: Vec<u32>,
    pub(crate) requires_rdma: bool,
}

enum Listener {
    Tcp(tcp::TcpListener),
    Unix(socket::Listener),
}

/// One listening socket. TCP and RDMA share it if their URLs have the same host and port.
pub(super) struct Door {
    listener: Listener,
    /// As they were given, so with any port 0.
    terms: Vec<(Url, Limits)>,
}

impl Offer {
    /// Returns the doors, and each URL as a client would give it.
    pub(super) fn open_doors(&self) -> Result<(Vec<Door>, Vec<String>)> {
        check_service(&self.service)?;
        check_range("max_connections", self.max_connections, 1..=MAX_CONNECTIONS)?;
        let (mut doors, mut urls) = (Vec::<Door>::new(), Vec::new());
        for text in &self.urls {
            let url: Url = text.parse()?;
            let limits = Limits::new(
                url.request_bytes.unwrap_or(self.max_request_bytes),
                url.reply_bytes.unwrap_or(self.max_reply_bytes),
                self.max_inflight,
            )?;
            let index = match doors.iter().position(|door| door.can_share_with(&url)) {
                Some(index) => index,
                None => {
                    doors.push(Door::open(&url, !self.allowed_users.is_empty())?);
                    doors.len() - 1
                }
            };
            let door = &mut doors[index];
            let specific = door.bound().map(|bound| bound.ip()).filter(|local| !local.is_unspecified());
            if let Some(local) = specific.filter(|_| url.backend == Backend::Rdma && self.requires_rdma) {
                Domain::open(&url.rdma, local)?;
            }
            urls.push(Url { port: door.bound().map_or(0, |bound| bound.port()), ..url.clone() }.to_string());
            door.terms.push((url, limits));
        }
        Ok((doors, urls))
    }
}

impl Door {
    fn open(url: &Url, open_to_all: bool) -> Result<Self> {
        let listener = match url.backend {
            Backend::SharedMemory => socket::Listener::bind(&url.location(), open_to_all).map(Listener::Unix),
            _ => net::listen(&url.host_port().resolve()?).map(Listener::Tcp).map_err(Into::into),
        };
        Ok(Self { listener: listener.map_err(|cause| net::cannot_listen(url, cause))?, terms: Vec::new() })
    }

    fn bound(&self) -> Option<SocketAddr> {
        if let Listener::Tcp(listener) = &self.listener { Some(listener.address()) } else { None }
    }

    fn can_share_with(&self, url: &Url) -> bool {
        let is_twin = |(other, _): &(Url, _)| {
            other.backend != url.backend && (&other.place, other.port) == (&url.place, url.port)
        };
        self.bound().is_some() && url.backend != Backend::SharedMemory && self.terms.iter().all(is_twin)
    }

    pub(super) fn terms_for(&self, backend: Option<Backend>) -> Option<&(Url, Limits)> {
        self.terms.iter().find(|(url, _)| Some(url.backend) == backend)
    }
}

impl Accept for Door {
    type Connection = Socket;

    fn accept(&self) -> rustix::io::Result<Socket> {
        match &self.listener {
            Listener::Tcp(listener) => listener.accept().map(Socket::Tcp),
            Listener::Unix(listener) => listener.accept().map(Socket::Unix),
        }
    }
}

impl AsFd for Door {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.listener {
            Listener::Tcp(listener) => listener.as_fd(),
            Listener::Unix(listener) => listener.as_fd(),
        }
    }
}
