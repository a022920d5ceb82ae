//! One connection's way of sending a planned call and receiving its response.

use std::os::fd::{AsFd, BorrowedFd};

use super::stage::{Passage, Plan, Stage};
use crate::error::{Error, ErrorKind, Result};
use crate::rpc::pipe::{FrameReader, Pipe, Reading, peer_gone};
use crate::rpc::runs::{Run, Runs};
use crate::rpc::wire::{HEADER_BYTES, Header, RemoteRange, violation};
use crate::sys::poll::Interest;
use crate::sys::tcp;
use crate::sys::verbs::{Domain, Local, QueuePair, Verb};

/// Dropping it ends the connection, and after that no reply can land.
#[expect(clippy::large_enum_variant, reason = "a link is boxed whole")]
pub(super) enum Link {
    Stream { pipe: Pipe, outgoing: Runs, reader: FrameReader },
    Rdma(RdmaLink),
}

pub(super) struct RdmaLink {
    queue_pair: QueuePair,
    /// It stays silent, and becomes readable when the server has gone.
    socket: tcp::TcpStream,
    /// How many more sends the queue has room for.
    credits: u32,
    response: Header,
}

/// The call whose response is due.
#[derive(Clone, Copy)]
pub(super) struct Due<'a> {
    pub(super) slot: u8,
    pub(super) request: &'a Header,
    /// None if the call has been abandoned.
    pub(super) plan: Option<&'a Plan>,
}

/// A send's completion may come after its response, so a full window can have two for each call.
fn send_depth(inflight: u32) -> u32 {
    2 * inflight
}

fn unasked() -> Error {
    violation("the server sent a response that nobody had asked for")
}

impl Link {
    pub(super) fn queue_pair(domain: &Domain, inflight: u32) -> Result<QueuePair> {
        let queue_pair = domain.queue_pair(send_depth(inflight), inflight)?;
        // SAFETY: the receives are empty.
        (0..inflight).try_for_each(|_| unsafe { queue_pair.post_receive(Local::default()) })?;
        Ok(queue_pair)
    }

    pub(super) fn over_rdma(queue_pair: QueuePair, socket: tcp::TcpStream, inflight: u32) -> Self {
        let response = zerocopy::FromZeros::new_zeroed();
        Self::Rdma(RdmaLink { queue_pair, socket, credits: send_depth(inflight), response })
    }

    pub(super) fn over_pipe(pipe: Pipe) -> Self {
        Self::Stream { pipe, outgoing: Runs::default(), reader: FrameReader::new() }
    }

    /// Whether the last request has not wholly left.
    #[inline(always)]
    pub(super) fn is_sending(&self) -> bool {
        matches!(self, Self::Stream { outgoing, .. } if !outgoing.is_empty())
    }

    #[inline(always)]
    pub(super) fn can_begin(&mut self) -> Result<bool> {
        match self {
            Self::Stream { outgoing, .. } => Ok(outgoing.is_empty()),
            Self::Rdma(link) => Ok(link.credits > 0 || link.reclaim()?),
        }
    }

    /// Starts on a request, after `can_begin`.
    ///
    /// # Safety
    /// The plan is the slot's, with all but its direct parts copied. Those and its ranges stay
    /// valid until the response is whole, or the link has dropped.
    #[inline(always)]
    pub(super) unsafe fn begin(&mut self, stage: &Stage, slot: u8, plan: &Plan, header: &Header) -> Result<()> {
        let payload = stage.requests.body(slot.into());
        let end = payload + header.len.get() as usize;
        match self {
            Self::Stream { outgoing, .. } => {
                let mut start = payload - HEADER_BYTES;
                // SAFETY: the slot's prefix has room for a header, which needs no alignment.
                unsafe { (start as *mut Header).write(*header) };
                for part in plan.parts.iter().filter(|part| part.passage == Passage::Direct) {
                    outgoing.push(Run { address: start, len: payload + part.offset - start });
                    outgoing.push(Run { address: part.source.address, len: part.source.len });
                    start = payload + part.offset + part.source.len;
                }
                outgoing.push(Run { address: start, len: end - start });
                Ok(())
            }
            Self::Rdma(link) => {
                let ranges = payload - plan.ranges.len() * size_of::<RemoteRange>();
                let (start, mut header) = (ranges - HEADER_BYTES, *header);
                header.ranges = (plan.ranges.len() as u16).into();
                header.response_address = (stage.replies.prefix(slot.into()) as u64).into();
                header.response_key = stage.replies.remote_key().into();
                // SAFETY: the slot's prefix has room for the header and every range, and the area
                // stays registered for longer than the queue pair lives.
                unsafe {
                    (start as *mut Header).write(header);
                    for (index, range) in plan.ranges.iter().enumerate() {
                        let (address, len) = ((range.landing as u64).into(), (range.target.len as u32).into());
                        (ranges as *mut RemoteRange).add(index).write(RemoteRange {
                            address,
                            key: range.remote_key.into(),
                            len,
                        });
                    }
                    link.queue_pair.post(&[(Verb::Send, stage.requests.local(start, end - start))], 0)?;
                }
                link.credits -= 1;
                link.reclaim().map(drop)
            }
        }
    }

    /// Sends more of the last request, and says whether any of it left.
    #[inline(always)]
    pub(super) fn flush(&mut self) -> Result<bool> {
        match self {
            // SAFETY: the caller of `begin` vouched for the runs.
            Self::Stream { pipe, outgoing, .. } if !outgoing.is_empty() => unsafe { pipe.write(outgoing) },
            _ => Ok(false),
        }
    }

    /// Takes a turn at the next response. With no call due, it looks for the end of the connection.
    #[inline(always)]
    pub(super) fn receive(&mut self, stage: &Stage, due: Option<Due<'_>>) -> Result<Reading> {
        let (pipe, reader) = match self {
            Self::Stream { pipe, reader, .. } => (pipe, reader),
            Self::Rdma(link) => return link.receive(stage, due),
        };
        let plan = due.and_then(|due| due.plan);
        let place = |response: &Header, body: &mut Runs| {
            response.check_response(due.ok_or_else(unasked)?.request)?;
            let mut left = response.len.get() as usize;
            for range in plan.iter().flat_map(|plan| &plan.ranges) {
                let len = left.min(range.target.len);
                body.push(Run { address: range.landing, len });
                left -= len;
            }
            // Only a reply that is not wanted has anything left.
            body.push(Run { address: 0, len: left });
            Ok(())
        };
        // SAFETY: the caller of `begin` vouched for the ranges, and an abandoned call stays so.
        unsafe { reader.read(pipe, plan.is_some(), place) }
    }

    /// The checked header of the response that has just become whole.
    #[inline(always)]
    pub(super) fn response(&self) -> &Header {
        match self {
            Self::Stream { reader, .. } => &reader.header,
            Self::Rdma(link) => &link.response,
        }
    }

    /// Whether a turn at `receive` notices that the server has gone. If not, only `clear` does.
    #[inline(always)]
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

    pub(super) fn arm(&self) {
        match self {
            Self::Stream { pipe, outgoing, .. } => pipe.arm(!outgoing.is_empty()),
            Self::Rdma(link) => link.queue_pair.arm(),
        }
    }

    pub(super) fn disarm(&self) {
        if let Self::Stream { pipe, .. } = self {
            pipe.disarm();
        }
    }

    /// Silences the descriptors. False means that the server has gone, though its last replies count.
    pub(super) fn clear(&self) -> bool {
        match self {
            Self::Stream { pipe, .. } => pipe.clear(),
            Self::Rdma(link) => {
                link.queue_pair.clear();
                link.socket.receive(&mut [0]) == Ok(0)
            }
        }
    }

    /// The true cause of a failure: a transfer also fails when the server has gone.
    pub(super) fn blame(&self, error: Error) -> Error {
        match self {
            Self::Rdma(_) if error.kind() == ErrorKind::Rdma && !self.clear() => peer_gone(),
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
    #[inline(always)]
    fn reclaim(&mut self) -> Result<bool> {
        while self.queue_pair.next_sent()?.is_some() {
            self.credits += 1;
        }
        Ok(self.credits > 0)
    }

    #[inline(always)]
    fn receive(&mut self, stage: &Stage, due: Option<Due<'_>>) -> Result<Reading> {
        let Some(arrival) = self.queue_pair.next_arrival()? else { return Ok(Reading::Idle) };
        let due = due.ok_or_else(unasked)?;
        if arrival.immediate != Some(due.request.id.get() as u32) {
            return Err(violation("the server signalled another request than the next"));
        }
        // SAFETY: the prefix is mapped, and any bytes are a header. It is read once, since the server
        // can write it again. The receive is empty.
        unsafe {
            self.response = (stage.replies.prefix(due.slot.into()) as *const Header).read_volatile();
            self.queue_pair.post_receive(Local::default())?;
        }
        self.response.check_response(due.request).map(|()| Reading::Whole)
    }
}

impl Drop for RdmaLink {
    fn drop(&mut self) {
        self.queue_pair.fail();
    }
}
