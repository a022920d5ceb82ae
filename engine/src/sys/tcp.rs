//! Non-blocking TCP sockets. Services make them through `net`.

use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, RecvFlags, SendAncillaryBuffer, SendFlags, SocketFlags, SocketType, sockopt};
use spinlane_ring::fork::Fd;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// A host that has vanished is noticed after four of these: one of silence, and three probes.
const KEEPALIVE_PERIOD: Duration = Duration::from_secs(5);

fn socket_for(address: SocketAddr, kind: SocketType) -> Result<Fd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    Fd::create(|| net::socket_with(family, kind, FLAGS, None))
}

fn local_address(fd: &Fd) -> Result<SocketAddr> {
    net::getsockname(fd)?.try_into()
}

/// The local address that the kernel would reach `remote` from. Nothing is sent.
pub(crate) fn route_to(remote: SocketAddr) -> Result<IpAddr> {
    let fd = socket_for(remote, SocketType::DGRAM)?;
    net::connect(&fd, &remote)?;
    Ok(local_address(&fd)?.ip())
}

pub(crate) struct TcpListener {
    fd: Fd,
    address: SocketAddr,
}

impl TcpListener {
    pub(crate) fn bind(address: SocketAddr) -> Result<Self> {
        let fd = socket_for(address, SocketType::STREAM)?;
        // The connections of a killed server must not block its restart.
        sockopt::set_socket_reuseaddr(&fd, true)?;
        net::bind(&fd, &address)?;
        net::listen(&fd, 4096)?;
        Ok(Self { address: local_address(&fd)?, fd })
    }

    /// Where it listens, with the port that it got.
    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    /// A listener at `[::]` takes IPv4 connections too, unless the host's settings say otherwise.
    pub(crate) fn accepts_ipv4(&self) -> bool {
        self.address.is_ipv4() || sockopt::ipv6_v6only(&self.fd) == Ok(false)
    }

    pub(crate) fn accept(&self) -> Result<TcpStream> {
        TcpStream::new(Fd::create(|| net::accept_with(&self.fd, FLAGS))?)
    }
}

impl AsFd for TcpListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

pub(crate) struct TcpStream(Fd);

impl TcpStream {
    fn new(fd: Fd) -> Result<Self> {
        sockopt::set_tcp_nodelay(&fd, true)?;
        // Some sandboxes lack these, and then only deadlines notice a host that has vanished.
        let _ = sockopt::set_tcp_keepidle(&fd, KEEPALIVE_PERIOD)
            .and_then(|()| sockopt::set_tcp_keepintvl(&fd, KEEPALIVE_PERIOD))
            .and_then(|()| sockopt::set_tcp_keepcnt(&fd, 3))
            .and_then(|()| sockopt::set_socket_keepalive(&fd, true));
        Ok(Self(fd))
    }

    /// Starts to connect. Once the socket is writable, `finish_connecting` says how it went.
    pub(crate) fn start_connecting(remote: SocketAddr, local: Option<IpAddr>) -> Result<Self> {
        let stream = Self::new(socket_for(remote, SocketType::STREAM)?)?;
        if let Some(local) = local {
            net::bind(&stream.0, &SocketAddr::new(local, 0))?;
        }
        match net::connect(&stream.0, &remote) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(stream),
            Err(cause) => Err(cause),
        }
    }

    pub(crate) fn finish_connecting(&self) -> Result<()> {
        sockopt::socket_error(&self.0)?
    }

    pub(crate) fn local_ip(&self) -> Result<IpAddr> {
        Ok(local_address(&self.0)?.ip().to_canonical())
    }

    /// Sends as much as there is room for, which may be nothing.
    #[inline]
    pub(crate) fn send(&self, parts: &[IoSlice<'_>]) -> Result<usize> {
        let sent = match parts {
            [whole] => net::send(&self.0, whole, SendFlags::NOSIGNAL),
            _ => net::sendmsg(&self.0, parts, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL),
        };
        if sent == Err(Errno::AGAIN) { Ok(0) } else { sent }
    }

    /// Receives what has arrived, which may be nothing. The end of the stream is `CONNRESET`.
    #[inline]
    pub(crate) fn receive(&self, buffer: &mut [u8]) -> Result<usize> {
        debug_assert!(!buffer.is_empty());
        match net::recv(&self.0, buffer, RecvFlags::empty()) {
            Ok((_, 0)) => Err(Errno::CONNRESET),
            Err(Errno::AGAIN) => Ok(0),
            other => other.map(|(_, len)| len),
        }
    }
}

impl AsFd for TcpStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
