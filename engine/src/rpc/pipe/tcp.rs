//! A TCP stream, read through a buffer so that a small frame takes one system call.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::ops::Range;

use arrayvec::ArrayVec;
use rustix::io::Errno;

use super::peer_gone;
use crate::error::{Error, ErrorKind, Result};
use crate::rpc::runs::{MAX_RUNS, Run, Runs};
use crate::sys::tcp::TcpStream;

/// A run that is at least this long is received where it belongs.
const BUFFER_BYTES: usize = 16 << 10;

pub(crate) struct TcpPipe {
    pub(crate) socket: TcpStream,
    buffer: Box<[MaybeUninit<u8>]>,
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
        Self { socket, buffer: Box::new_uninit_slice(BUFFER_BYTES), unread: 0..0 }
    }

    /// # Safety
    /// As for [`Pipe::write`](super::Pipe::write).
    #[inline]
    pub(super) unsafe fn write(&mut self, runs: &mut Runs) -> Result<bool> {
        // SAFETY: the caller vouches for the runs.
        let slice = |run: &Run| IoSlice::new(unsafe { std::slice::from_raw_parts(run.address as *const u8, run.len) });
        let mut slices = ArrayVec::<_, MAX_RUNS>::new();
        slices.extend(runs.rest().iter().map(slice));
        let sent = self.socket.send(&slices).map_err(failed)?;
        runs.advance(sent);
        Ok(sent > 0)
    }

    /// # Safety
    /// As for [`Pipe::read`](super::Pipe::read).
    #[inline]
    pub(super) unsafe fn read(&mut self, into: Run, wanted: bool) -> Result<usize> {
        let to = into.address as *mut MaybeUninit<u8>;
        if self.unread.is_empty() {
            if wanted && into.len >= BUFFER_BYTES {
                // SAFETY: the caller vouches for the run.
                return self
                    .socket
                    .receive_uninit(unsafe { std::slice::from_raw_parts_mut(to, into.len) })
                    .map_err(failed);
            }
            self.unread = 0..self.socket.receive_uninit(&mut self.buffer).map_err(failed)?;
        }
        let len = into.len.min(self.unread.len());
        if wanted {
            // SAFETY: as above, and the buffer is ours.
            unsafe { to.copy_from_nonoverlapping(self.buffer[self.unread.clone()].as_ptr(), len) };
        }
        self.unread.start += len;
        Ok(len)
    }
}
