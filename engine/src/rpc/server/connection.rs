//! One connection as its worker drives it: requests in, to the handler, and answers out in order.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::Request;
use super::slots::{ConnectionShared, SlotRing};
use crate::error::{Error, ErrorKind, Result};
use crate::rpc::Backend;
use crate::rpc::pipe::{FrameReader, Pipe, peer_gone};
use crate::rpc::wire::HEADER_BYTES;
use crate::sys::poll::Interest;
use crate::sys::tcp;
use crate::sys::verbs::QueuePair;

#[expect(clippy::large_enum_variant, reason = "a connection is boxed whole")]
pub(super) enum ServerLink {
    Stream {
        pipe: Pipe,
        reader: FrameReader,
        /// How much of the oldest answer has left.
        sent_bytes: usize,
    },
    /// The handshake's socket stays open, so that each side sees the other go. Handlers post on the
    /// queue pair too, so that is in [`ConnectionShared`].
    Rdma { socket: tcp::TcpStream },
}

impl ServerLink {
    pub(super) fn over_pipe(pipe: Pipe) -> Self {
        Self::Stream { pipe, reader: FrameReader::new(), sent_bytes: 0 }
    }
}

pub(super) struct ServerConnection {
    link: ServerLink,
    slots: SlotRing,
}

impl ServerConnection {
    pub(super) fn new(link: ServerLink, slots: SlotRing) -> Self {
        Self { link, slots }
    }

    #[inline]
    pub(super) fn shared(&self) -> &Arc<ConnectionShared> {
        self.slots.shared()
    }

    /// Whether looking at it takes a system call.
    #[inline]
    pub(super) fn is_costly(&self) -> bool {
        self.shared().backend == Backend::Tcp
    }

    /// Takes one bounded turn, and says whether anything happened. An error ends the connection.
    #[inline]
    pub(super) fn turn(&mut self, handler: &mut dyn FnMut(Request)) -> Result<bool> {
        if self.shared().is_gone() {
            return Err(peer_gone());
        }
        if let ServerLink::Stream { pipe: Pipe::Shm(pipe), reader, .. } = &mut self.link
            && !self.slots.has_requests()
        {
            if pipe.is_empty() {
                return Ok(false);
            }
            if reader.is_between_frames() && self.slots.serve_short(pipe, handler) {
                // An answer that is too long for a short slot must not wait for other connections' handlers.
                if self.slots.is_sending() {
                    self.send()?;
                }
                return Ok(true);
            }
        }
        self.serve(handler)
    }

    #[inline(never)]
    fn serve(&mut self, handler: &mut dyn FnMut(Request)) -> Result<bool> {
        let mut worked = self.slots.has_requests() && self.send()?;
        worked |= match &mut self.link {
            ServerLink::Stream { pipe, reader, .. } => self.slots.receive_from_pipe(pipe, reader)?,
            ServerLink::Rdma { .. } => self.slots.receive_from_nic()?,
        };
        // While an answer waits for room, new work would only make its client wait longer.
        if !self.slots.is_sending() && self.slots.has_undispatched() {
            self.slots.dispatch(handler);
            self.send()?;
            worked = true;
        }
        Ok(worked)
    }

    /// Sends the answers that are next in line, as far as there is room.
    #[inline]
    fn send(&mut self) -> Result<bool> {
        let mut worked = false;
        loop {
            let is_retry = self.slots.is_sending();
            if let Some(rdma) = self.shared().rdma.as_ref().filter(|_| is_retry) {
                worked |= rdma.reclaim()?;
            }
            let Some(mut answer) = self.slots.oldest_answer()? else { return Ok(worked) };
            let has_left = match &mut self.link {
                ServerLink::Stream { pipe, sent_bytes, .. } => {
                    let (frame, rest) = (answer.frame(), &answer.frame()[*sent_bytes..]);
                    let is_short = *sent_bytes == 0 && pipe.write_short(answer.header(), &frame[HEADER_BYTES..]);
                    let len = if is_short { rest.len() } else { pipe.write(&[IoSlice::new(rest)])? };
                    worked |= len > 0;
                    *sent_bytes = if len == rest.len() { 0 } else { *sent_bytes + len };
                    len == rest.len()
                }
                ServerLink::Rdma { .. } => answer.post()?,
            };
            if !has_left {
                // A first failure counts as work, so that the worker tries again before it sleeps.
                return Ok(worked || !is_retry);
            }
            answer.retire();
            if let ServerLink::Stream { reader, .. } = &self.link {
                self.slots.rewind(reader);
            }
            worked = true;
        }
    }

    fn queue_pair(&self) -> Option<&QueuePair> {
        self.shared().rdma.as_ref().map(|rdma| &rdma.queue_pair)
    }

    /// What a sleeping worker must watch.
    pub(super) fn descriptor(&self) -> (BorrowedFd<'_>, Interest) {
        match &self.link {
            ServerLink::Stream { pipe, .. } => (pipe.as_fd(), pipe.interest()),
            ServerLink::Rdma { .. } => (self.queue_pair().map_or(self.socket(), AsFd::as_fd), Interest::IN),
        }
    }

    pub(super) fn socket(&self) -> BorrowedFd<'_> {
        match &self.link {
            ServerLink::Stream { pipe, .. } => pipe.as_fd(),
            ServerLink::Rdma { socket } => socket.as_fd(),
        }
    }

    /// Asks for the descriptor to become readable at the connection's next step, before the worker sleeps.
    pub(super) fn arm(&self) {
        match &self.link {
            ServerLink::Stream { pipe, .. } => pipe.arm(self.slots.is_sending()),
            ServerLink::Rdma { .. } => self.queue_pair().into_iter().for_each(QueuePair::arm),
        }
    }

    pub(super) fn disarm(&self) {
        if let ServerLink::Stream { pipe, .. } = &self.link {
            pipe.disarm();
        }
    }

    /// Makes the descriptor unreadable again.
    pub(super) fn clear_wake_ups(&self) {
        match &self.link {
            ServerLink::Stream { pipe, .. } if !pipe.clear_wake_ups() => self.shared().mark_gone(),
            _ => self.queue_pair().into_iter().for_each(QueuePair::clear_wake_ups),
        }
    }

    /// Tells the client at once that the connection has ended. Freeing its memory can wait.
    #[cold]
    pub(super) fn end(&self, cause: &Error) {
        let permit = &self.shared().permit;
        // An RDMA transfer fails too when its client disconnects, and the socket may show that only later.
        if !matches!(cause.kind(), ErrorKind::PeerGone | ErrorKind::Closed | ErrorKind::Rdma) {
            permit.counters.errors.add(1);
            tracing::warn!(connection = permit.number, error = %cause, "an rpc connection was closed");
        }
        self.shared().mark_gone();
        // It fails only if the client has closed first.
        let _ = rustix::net::shutdown(self.socket(), rustix::net::Shutdown::Both);
        self.queue_pair().into_iter().for_each(QueuePair::fail);
    }
}
