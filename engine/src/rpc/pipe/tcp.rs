//! A TCP stream, read through a buffer so that a small frame takes one system call.

use std::io::IoSlice;
use std::ops::Range;

use rustix::io::Errno;

use super::peer_gone;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::tcp::TcpStream;

/// A destination that is at least this long is filled straight from the socket.
const BUFFER_BYTES: usize = 16 << 10;

pub(crate) struct TcpPipe {
    pub(super) socket: TcpStream,
    buffer: Box<[u8]>,
    unread: Range<usize>,
}

#[cold]
fn failed(cause: Errno) -> Error {
    match cause {
        Errno::CONNRESET | Errno::PIPE | Errno::CONNABORTED => peer_gone(),
        Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH => {
            Error::new(ErrorKind::PeerGone, format!("the peer's host no longer answers: {cause}"))
        }
        _ => Error::system("use the connection's socket", cause),
    }
}

impl TcpPipe {
    pub(crate) fn new(socket: TcpStream) -> Self {
        Self { socket, buffer: vec![0; BUFFER_BYTES].into(), unread: 0..0 }
    }

    #[inline]
    pub(super) fn write(&mut self, parts: &[IoSlice<'_>]) -> Result<usize> {
        self.socket.send(parts).map_err(failed)
    }

    #[inline]
    pub(super) fn read(&mut self, into: &mut [u8]) -> Result<usize> {
        if self.unread.is_empty() && into.len() >= BUFFER_BYTES {
            return self.socket.receive(into).map_err(failed);
        }
        let bytes = self.take_buffered(into.len())?;
        into[..bytes.len()].copy_from_slice(bytes);
        Ok(bytes.len())
    }

    pub(super) fn skip(&mut self, most: usize) -> Result<usize> {
        self.take_buffered(most).map(<[u8]>::len)
    }

    #[inline]
    fn take_buffered(&mut self, most: usize) -> Result<&[u8]> {
        if self.unread.is_empty() {
            self.unread = 0..self.socket.receive(&mut self.buffer).map_err(failed)?;
        }
        let (start, len) = (self.unread.start, most.min(self.unread.len()));
        self.unread.start += len;
        Ok(&self.buffer[start..][..len])
    }
}
