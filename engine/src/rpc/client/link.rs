//! One connection's way of sending a call's request and receiving its response.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::active::ActiveCall;
use super::shared::ClientShared;
use crate::error::{Error, ErrorKind, Result};
use crate::rpc::pipe::{FrameProgress, FrameReader, FrameSink, Pipe, ShmPipe, peer_gone};
use crate::rpc::wire::{Header, violation};
use crate::sys::poll::Interest;
use crate::sys::tcp;
use crate::sys::verbs::{Domain, QueuePair};

/// Dropping it ends the connection, and after that no reply can land.
pub(super) enum ClientLink {
    Stream {
        pipe: Pipe,
        reader: FrameReader,
        /// The bytes of the last request's frame that have yet to leave.
        unsent: Range<usize>,
    },
    Rdma(RdmaLink),
}

pub(super) struct RdmaLink {
    queue_pair: QueuePair,
    /// It stays silent, and becomes readable when the server has gone.
    socket: tcp::TcpStream,
    /// How many more sends the queue has room for.
    credits: u32,
    response: Header,
    /// Fields drop in their order, so the queue pair goes before the memory that it can reach.
    _memory: Arc<ClientShared>,
}

/// The call that the next response must answer, with its request's header as it was sent. It is empty
/// if no response is due.
pub(super) struct AwaitedCall<'a>(pub(super) Option<(ActiveCall<'a>, &'a Header)>);

impl AwaitedCall<'_> {
    #[inline]
    fn get(&self) -> Result<&(ActiveCall<'_>, &Header)> {
        self.0.as_ref().ok_or_else(|| violation("the server sent a response that nobody had asked for"))
    }
}

impl FrameSink for AwaitedCall<'_> {
    #[inline]
    fn check(&self, response: &Header) -> Result<()> {
        response.check_response(self.get()?.1)
    }

    #[inline]
    fn room(&mut self, offset: usize) -> Option<&mut [u8]> {
        self.0.as_mut()?.0.reply_room(offset)
    }
}

/// A send's completion may come after its response, so a full window can have two for each call.
fn send_depth(inflight: u32) -> u32 {
    2 * inflight
}

impl ClientLink {
    /// Makes the queue pair for [`over_rdma`](Self::over_rdma), whose address goes into the hello.
    pub(super) fn queue_pair(domain: &Domain, inflight: u32) -> Result<QueuePair> {
        let queue_pair = domain.queue_pair(send_depth(inflight), inflight)?;
        (0..inflight).try_for_each(|_| queue_pair.expect_immediate())?;
        Ok(queue_pair)
    }

    pub(super) fn over_rdma(queue_pair: QueuePair, socket: tcp::TcpStream, shared: Arc<ClientShared>) -> Self {
        let (credits, response) = (send_depth(shared.limits.inflight), zerocopy::FromZeros::new_zeroed());
        Self::Rdma(RdmaLink { queue_pair, socket, credits, response, _memory: shared })
    }

    pub(super) fn over_pipe(pipe: Pipe) -> Self {
        Self::Stream { pipe, reader: FrameReader::new(), unsent: 0..0 }
    }

    /// Whether the last request has not wholly left.
    #[inline]
    pub(super) fn is_sending(&self) -> bool {
        matches!(self, Self::Stream { unsent, .. } if !unsent.is_empty())
    }

    #[inline]
    pub(super) fn can_begin(&mut self) -> Result<bool> {
        match self {
            Self::Rdma(link) => Ok(link.credits > 0 || link.reclaim()?),
            _ => Ok(!self.is_sending()),
        }
    }

    /// Its shared memory, while no frame is partly written or read.
    #[inline]
    pub(super) fn between_frames(&mut self) -> Option<&mut ShmPipe> {
        match self {
            Self::Stream { pipe: Pipe::Shm(pipe), reader, unsent }
                if Range::is_empty(unsent) && reader.is_between_frames() =>
            {
                Some(pipe)
            }
            _ => None,
        }
    }

    /// Whether it is known, without a system call, that `receive` would find nothing.
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        matches!(self, Self::Stream { pipe, .. } if pipe.is_empty())
    }

    /// Starts to send a call whose parts have been copied, after `can_begin`.
    #[inline]
    pub(super) fn begin(&mut self, mut call: ActiveCall<'_>, header: &Header) -> Result<()> {
        match self {
            Self::Stream { pipe, unsent, .. } => {
                if call.write_short(pipe, header) {
                    return Ok(());
                }
                *unsent = 0..call.write_header(header);
                self.send_more(call).map(drop)
            }
            Self::Rdma(link) => {
                call.post(&link.queue_pair, *header)?;
                link.credits -= 1;
                link.reclaim().map(drop)
            }
        }
    }

    /// Sends more of `call`, which is the last that was begun, and says whether any of it left.
    #[inline]
    pub(super) fn send_more(&mut self, mut call: ActiveCall<'_>) -> Result<bool> {
        let Self::Stream { pipe, unsent, .. } = self else { return Ok(false) };
        let len = call.write_frame(pipe, unsent.start)?;
        unsent.start += len;
        Ok(len > 0)
    }

    /// Takes a turn at the next response. With no call awaited, it looks for the end of the connection.
    #[inline]
    pub(super) fn receive(&mut self, mut awaited: AwaitedCall<'_>) -> Result<FrameProgress> {
        match self {
            Self::Stream { pipe, reader, .. } => reader.read(pipe, &mut awaited),
            Self::Rdma(link) => link.receive(&awaited),
        }
    }

    /// The checked header of the response that has just become whole.
    #[inline]
    pub(super) fn response(&self) -> &Header {
        match self {
            Self::Stream { reader, .. } => reader.header(),
            Self::Rdma(link) => &link.response,
        }
    }

    /// Whether a turn at `receive` notices that the server has gone. If not, only `clear_wake_ups` does.
    #[inline]
    pub(super) fn notices_death(&self) -> bool {
        matches!(self, Self::Stream { pipe: Pipe::Tcp(_), .. })
    }

    /// What a sleeping lane must watch.
    pub(super) fn descriptors(&self) -> impl Iterator<Item = (BorrowedFd<'_>, Interest)> {
        let (first, second) = match self {
            Self::Stream { pipe, .. } => ((pipe.as_fd(), pipe.interest()), None),
            Self::Rdma(link) => ((link.socket.as_fd(), Interest::IN), Some((link.queue_pair.as_fd(), Interest::IN))),
        };
        [first].into_iter().chain(second)
    }

    /// Asks for a descriptor to become readable at the connection's next step, before the lane sleeps.
    pub(super) fn arm(&self) {
        match self {
            Self::Stream { pipe, .. } => pipe.arm(self.is_sending()),
            Self::Rdma(link) => link.queue_pair.arm(),
        }
    }

    pub(super) fn disarm(&self) {
        if let Self::Stream { pipe, .. } = self {
            pipe.disarm();
        }
    }

    /// Makes the descriptors unreadable again. False means that the server has gone, though its last replies count.
    pub(super) fn clear_wake_ups(&self) -> bool {
        match self {
            Self::Stream { pipe, .. } => pipe.clear_wake_ups(),
            Self::Rdma(link) => {
                link.queue_pair.clear_wake_ups();
                link.socket.receive(&mut [0]) == Ok(0)
            }
        }
    }

    /// What lies behind `error`: an RDMA transfer also fails when the server has gone.
    pub(super) fn root_cause(&self, error: Error) -> Error {
        match self {
            Self::Rdma(_) if error.kind() == ErrorKind::Rdma && !self.clear_wake_ups() => peer_gone(),
            // A failed send flushes the receives, whose completions say nothing more.
            Self::Rdma(link) if error.kind() == ErrorKind::Rdma => {
                std::iter::from_fn(|| link.queue_pair.next_sent().transpose()).find_map(Result::err).unwrap_or(error)
            }
            _ => error,
        }
    }
}

impl RdmaLink {
    /// Takes back the room of finished sends, and says whether there is any.
    #[inline]
    fn reclaim(&mut self) -> Result<bool> {
        while self.queue_pair.next_sent()?.is_some() {
            self.credits += 1;
        }
        Ok(self.credits > 0)
    }

    #[inline]
    fn receive(&mut self, awaited: &AwaitedCall<'_>) -> Result<FrameProgress> {
        let Some(arrival) = self.queue_pair.next_arrival()? else { return Ok(FrameProgress::Idle) };
        let (call, request) = awaited.get()?;
        if arrival.immediate != Some(request.id.get() as u32) {
            return Err(violation("the server signalled another request than the next"));
        }
        self.response = call.rdma_response();
        self.queue_pair.expect_immediate()?;
        self.response.check_response(request).map(|()| FrameProgress::Whole)
    }
}

impl Drop for RdmaLink {
    fn drop(&mut self) {
        self.queue_pair.fail();
    }
}
