//! A stream of bytes in each direction, by TCP or through shared memory. Both carry the same frames.

mod frames;
mod shm;
mod tcp;

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd};

pub(super) use frames::{FrameProgress, FrameReader, FrameSink};
pub(super) use shm::{MAX_SHORT_BYTES, ShmPipe};
pub(super) use tcp::TcpPipe;

use crate::error::{Error, ErrorKind, Result};
use crate::rpc::wire::Header;
use crate::sys::poll::Interest;

/// How much one turn moves in each direction, so that others get theirs.
const TURN_BYTES: usize = 256 << 10;

#[cold]
pub(super) fn peer_gone() -> Error {
    Error::fixed(ErrorKind::PeerGone, "the peer has closed the connection")
}

pub(crate) enum Pipe {
    Tcp(TcpPipe),
    Shm(ShmPipe),
}

impl Pipe {
    /// Sends as much of `parts` as there is room for, and returns how many bytes that was.
    #[inline]
    pub(super) fn write(&mut self, parts: &[IoSlice<'_>]) -> Result<usize> {
        match self {
            Self::Tcp(pipe) => pipe.write(parts),
            Self::Shm(pipe) => Ok(pipe.write(parts)),
        }
    }

    /// Sends a whole frame at once, between two others, if it is short and the pipe has a quicker way for that.
    #[inline]
    pub(super) fn write_short(&mut self, header: &Header, body: &[u8]) -> bool {
        if let Self::Shm(pipe) = self { pipe.write_short(header, body) } else { false }
    }

    /// Whether it is known, without a system call, that there is nothing to read.
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        matches!(self, Self::Shm(pipe) if pipe.is_empty())
    }

    /// Fills the start of `into`, which is not empty, with some of what has arrived. Returns how much that was.
    #[inline]
    fn read(&mut self, into: &mut [u8]) -> Result<usize> {
        match self {
            Self::Tcp(pipe) => pipe.read(into),
            Self::Shm(pipe) => pipe.read(into),
        }
    }

    /// Drops up to `most` bytes that have arrived, and returns how many they were.
    fn skip(&mut self, most: usize) -> Result<usize> {
        match self {
            Self::Tcp(pipe) => pipe.skip(most),
            Self::Shm(pipe) => pipe.skip(most),
        }
    }

    /// What the lane's or the worker's poller watches the descriptor for. TCP is edge-triggered, so
    /// that the interest need not follow whether we are reading or writing.
    pub(super) fn interest(&self) -> Interest {
        match self {
            Self::Tcp(_) => Interest::IN | Interest::OUT | Interest::RDHUP | Interest::ET,
            Self::Shm(_) => Interest::IN,
        }
    }

    /// Asks the peer to make the descriptor readable at its next step. TCP does so anyway.
    pub(super) fn arm(&self, is_writing: bool) {
        if let Self::Shm(pipe) = self {
            pipe.arm(is_writing);
        }
    }

    pub(super) fn disarm(&self) {
        if let Self::Shm(pipe) = self {
            pipe.disarm();
        }
    }

    /// Makes the descriptor unreadable again. False means that the peer has gone, though what it wrote can be read.
    pub(super) fn clear_wake_ups(&self) -> bool {
        match self {
            Self::Tcp(_) => true,
            Self::Shm(pipe) => pipe.clear_wake_ups(),
        }
    }
}

impl AsFd for Pipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Tcp(pipe) => pipe.socket.as_fd(),
            Self::Shm(pipe) => pipe.socket.as_fd(),
        }
    }
}
