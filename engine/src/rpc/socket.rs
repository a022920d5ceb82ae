//! The socket that a connection starts on: TCP, or a Unix socket for shared memory.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use spinlane_ring::fork::Fd;
use zerocopy::IntoBytes;

use super::handshake::{GREETING_BYTES, Greeting};
use super::pipe::peer_gone;
use super::wire::{MessageKind, violation};
use crate::error::{Error, Result};
use crate::net;
use crate::sys::{socket, tcp};

pub(super) enum HandshakeSocket {
    Tcp(tcp::TcpStream),
    Unix(socket::Socket),
}

/// What has arrived of a greeting. An ack brings the descriptor of the shared memory with it.
#[derive(Default)]
pub(super) struct PartialGreeting {
    bytes: Vec<u8>,
    pub(super) fds: Vec<Fd>,
}

impl HandshakeSocket {
    /// It never waits, since a new socket has room for a whole greeting.
    pub(super) fn send_greeting(&self, greeting: &Greeting, fds: &[BorrowedFd<'_>]) -> Result<()> {
        let is_sent = match self {
            Self::Tcp(stream) => stream.send(&[IoSlice::new(greeting.as_bytes())]) == Ok(GREETING_BYTES),
            Self::Unix(socket) => socket.send(greeting.as_bytes(), fds).is_ok(),
        };
        if is_sent { Ok(()) } else { Err(peer_gone()) }
    }

    /// Reads what has arrived of a greeting, and nothing past it.
    pub(super) fn receive_greeting(
        &self,
        partial: &mut PartialGreeting,
        kind: MessageKind,
    ) -> Result<Option<Greeting>> {
        let bytes = &mut partial.bytes;
        let missing = GREETING_BYTES - bytes.len();
        match self {
            _ if missing == 0 => {}
            Self::Tcp(stream) => {
                let mut part = [0; GREETING_BYTES];
                let len = stream.receive(&mut part[..missing]).map_err(|_| peer_gone())?;
                bytes.extend(&part[..len]);
            }
            Self::Unix(socket) => {
                let mut packet = [0; GREETING_BYTES + 1];
                match socket.receive(&mut packet) {
                    Ok((GREETING_BYTES, fds)) => (*bytes, partial.fds) = (packet[..GREETING_BYTES].into(), fds),
                    Ok((1.., _)) => return Err(violation("the peer does not speak ofl")),
                    Err(Errno::AGAIN) => {}
                    Err(Errno::MFILE) => return Err(Error::system("receive the shared memory", Errno::MFILE)),
                    _ => return Err(peer_gone()),
                }
            }
        }
        Greeting::parse(bytes, kind)
    }

    /// Anyone may take an abstract socket's name or connect to it, so both sides check this.
    pub(super) fn check_user(&self, allowed_users: &[u32]) -> Result<()> {
        let Self::Unix(socket) = self else { return Ok(()) };
        net::check_peer_user(socket, allowed_users, |_| "list it with allow_user".into())
    }
}

impl AsFd for HandshakeSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Tcp(stream) => stream.as_fd(),
            Self::Unix(socket) => socket.as_fd(),
        }
    }
}
