//! Messages that a read took from the engine, and whose waiter had left.
//!
//! The sender has been told of success by then, and the engine cannot take a message back. So the
//! bytes wait here, in host memory, and the next read that matches takes them before any other.

use std::collections::VecDeque;

use spinlane::{Buffer, Device, Endpoint, ErrorKind, Lane, Options, Path, Peer};

use crate::errors::{Fault, Result};
use crate::progress::Outcome;
use crate::read::{Fence, Read, Sink, Source};
use crate::tensor::{Owner, Tensor, info_or_bytes};

/// Nobody may ever ask again for a ticket, or for a message of a peer that has left. Past either limit
/// the oldest of such a kind is dropped, though never the only one.
const MAX_ORPHANS: usize = 1024;
const MAX_ORPHAN_BYTES: usize = 256 << 20;

enum Content {
    Bytes(Buffer),
    /// The read was a skip or a decline. This stands in for the message if that call is made again.
    Discarded,
    /// The bytes could not be saved, and the next read reports that.
    Lost(Fault),
}

pub(crate) struct Message {
    source: Source,
    outcome: Outcome,
    content: Content,
    /// Where the read had the bytes, which is where a borrow gets them.
    device: Device,
    /// The serial number of the read that gave it back.
    taken_by: u64,
}

impl Message {
    /// Saves what a successful read took: `tensor`, or else the start of its `out`. None means that
    /// a loan turned out to be broken, so that its send fails too.
    pub(crate) fn save(lane: &mut Lane, read: &Read, outcome: &Outcome, tensor: Option<Tensor>) -> Option<Self> {
        let (mut device, mut is_intact) = (Device::Cpu, true);
        let copy_from = |fill: &dyn Fn(&mut [u8]) -> spinlane::Result<()>| {
            let mut copy = Buffer::zeroed(Device::Cpu, outcome.len)?;
            fill(copy.as_mut_slice().unwrap_or_default()).map(|()| copy)
        };
        let saved = match (tensor.and_then(|tensor| tensor.memory.take_owner()), &read.out) {
            (Some(Owner::Buffer(buffer) | Owner::SavedLoan(buffer)), _) if buffer.device() == Device::Cpu => {
                Some(Ok(buffer))
            }
            (Some(Owner::Buffer(buffer) | Owner::SavedLoan(buffer)), _) => {
                device = buffer.device();
                Some(copy_from(&|bytes| buffer.read(0, bytes)))
            }
            // Keeping the loan would keep the sender's credit, maybe for ever.
            (Some(Owner::Loan(loan)), _) => {
                device = loan.device();
                let copy = copy_from(&|bytes| loan.read(0, bytes));
                is_intact = lane.release_blocking(loan).is_ok() || outcome.path == Some(Path::Inline);
                Some(copy)
            }
            (_, Some(out)) => Some(copy_from(&|bytes| out.read(0, bytes))),
            (_, None) => None,
        };
        let content = match saved {
            Some(Ok(bytes)) => Content::Bytes(bytes),
            Some(Err(error)) => Content::Lost(Fault::new(
                error.kind(),
                format_args!("a cancelled read took this message, and could not keep it: {error}"),
            )),
            None => Content::Discarded,
        };
        let (source, outcome) = (read.source.narrowed_to(outcome.peer), outcome.clone());
        is_intact.then_some(Self { source, outcome, content, device, taken_by: read.serial })
    }

    /// Why this read must leave the message, if it must.
    fn refusal(&self, read: &Read) -> Option<Fault> {
        if read.sink == Sink::Discard {
            None
        } else if read.out.as_ref().is_some_and(|out| out.len() < self.outcome.len) {
            Some(Fault::too_small(self.outcome.len))
        } else if read.settings.path.is_some_and(|path| Some(path) != self.outcome.path) {
            Some(ErrorKind::PathUnavailable.into())
        } else {
            read.refusal(&self.outcome)
        }
    }

    /// Does what can fail of a delivery. After it, `into_result` has the bytes where it needs them.
    fn copy_for(&mut self, lane: &mut Lane, read: &mut Read) -> Result<()> {
        let Content::Bytes(bytes) = &mut self.content else { return Ok(()) };
        let options = read.with_time_left(Options::new());
        if let Some(out) = &mut read.out {
            if let Some(stream) = read.settings.stream().filter(|_| read.fence != Fence::Passed) {
                lane.fence_blocking(stream, &options)?;
            }
            out.write(0, &bytes.as_slice().unwrap_or_default()[..self.outcome.len])?;
        } else if read.sink == Sink::Borrow {
            self.move_to_device()?;
        }
        Ok(())
    }

    fn move_to_device(&mut self) -> Result<()> {
        if let Content::Bytes(bytes) = &mut self.content
            && self.device != Device::Cpu
            && self.outcome.len > 0
        {
            let mut moved = Buffer::zeroed(self.device, self.outcome.len)?;
            moved.write(0, &bytes.as_slice().unwrap_or_default()[..self.outcome.len])?;
            *bytes = moved;
        }
        Ok(())
    }

    fn into_result(self, sink: Sink) -> (Outcome, Option<Tensor>) {
        let info = info_or_bytes(self.outcome.info, self.outcome.len).ok();
        match (self.content, sink) {
            (Content::Lost(fault), _) => (Outcome { failure: Some(fault), ..self.outcome }, None),
            (Content::Bytes(bytes), Sink::New) => (self.outcome, info.map(|info| Tensor::of_buffer(bytes, info))),
            (Content::Bytes(bytes), Sink::Borrow) => {
                (self.outcome, info.map(|info| Tensor::of_saved_loan(bytes, info)))
            }
            _ => (self.outcome, None),
        }
    }
}

/// Each list is in the order of arrival. They are apart, since tickets' messages may stay for ever.
#[derive(Default)]
pub(crate) struct Unclaimed {
    of_channels: VecDeque<Message>,
    of_tickets: VecDeque<Message>,
    has_grown: bool,
}

impl Unclaimed {
    fn list_for(&mut self, source: &Source) -> &mut VecDeque<Message> {
        if source.is_ticket() { &mut self.of_tickets } else { &mut self.of_channels }
    }

    pub(crate) fn insert(&mut self, message: Message) {
        self.has_grown = true;
        let list = self.list_for(&message.source);
        list.insert(list.partition_point(|other| other.outcome.arrival < message.outcome.arrival), message);
    }

    pub(crate) fn drop_excess(&mut self, is_connected: impl Fn(Peer) -> bool) {
        if std::mem::take(&mut self.has_grown) {
            let has_left = |source: &Source| matches!(*source, Source::Peer(peer, _) if !is_connected(peer));
            drop_oldest(&mut self.of_channels, has_left, "a departed peer's");
            drop_oldest(&mut self.of_tickets, |_| true, "a ticket's");
        }
    }

    /// Whether [`serve`](Self::serve) would end this read.
    pub(crate) fn has_one_for(&self, read: &Read) -> bool {
        let list = if read.source.is_ticket() { &self.of_tickets } else { &self.of_channels };
        let suits = |message: &Message| read.sink == Sink::Discard || !matches!(message.content, Content::Discarded);
        list.iter().any(|message| message.source.overlaps(&read.source) && suits(message))
    }

    pub(crate) fn has_one_from(&self, source: &Source) -> bool {
        let list = if source.is_ticket() { &self.of_tickets } else { &self.of_channels };
        list.iter().any(|message| message.source.overlaps(source))
    }

    /// Ends the read with the first message that matches it, if there is one.
    pub(crate) fn serve(&mut self, lane: &mut Lane, read: &mut Read) -> Option<(Outcome, Option<Tensor>)> {
        let list = self.list_for(&read.source);
        let position = loop {
            let position = list.iter().position(|message| message.source.overlaps(&read.source))?;
            if read.sink == Sink::Discard || !matches!(list[position].content, Content::Discarded) {
                break position;
            }
            list.remove(position);
        };
        let message = &mut list[position];
        if let Some(fault) = message.refusal(read).or_else(|| message.copy_for(lane, read).err().map(Fault::from)) {
            return Some((Outcome { failure: Some(fault), ..message.outcome.clone() }, None));
        }
        // If this read is abandoned too, the message must go back as what it was.
        read.source = message.source.clone();
        Some(list.remove(position)?.into_result(read.sink))
    }

    /// Returns a message to the read that gave it back, unless another read has had it since. One read
    /// may have given back several, which differ in their arrival.
    pub(crate) fn reclaim(&mut self, serial: u64, arrival: u64, sink: Sink) -> Result<Option<Tensor>> {
        let is_wanted = |message: &Message| (message.taken_by, message.outcome.arrival) == (serial, arrival);
        for list in [&mut self.of_channels, &mut self.of_tickets] {
            let Some(position) = list.iter().position(is_wanted) else { continue };
            if sink == Sink::Borrow {
                list[position].move_to_device()?;
            }
            return match list.remove(position).map(|message| message.into_result(sink)).unwrap_or_default() {
                (Outcome { failure: Some(fault), .. }, _) => Err(fault.into()),
                (_, tensor) => Ok(tensor),
            };
        }
        Err(Fault::passed_on().into())
    }

    pub(crate) fn forget_endpoint(&mut self, endpoint: Endpoint) {
        for list in [&mut self.of_channels, &mut self.of_tickets] {
            list.retain(|message| message.source.endpoint() != Some(endpoint));
        }
    }
}

/// Keeps a list's orphans within the limits.
fn drop_oldest(list: &mut VecDeque<Message>, is_orphan: impl Fn(&Source) -> bool, whose: &str) {
    let lens = list.iter().filter(|message| is_orphan(&message.source)).map(|message| message.outcome.len);
    let (mut count, mut bytes) = lens.fold((0, 0), |(count, bytes), len| (count + 1, bytes + len));
    list.retain(|Message { source, outcome, .. }| {
        let is_dropped = is_orphan(source) && (count > MAX_ORPHANS || (count > 1 && bytes > MAX_ORPHAN_BYTES));
        if is_dropped {
            (count, bytes) = (count - 1, bytes - outcome.len);
            tracing::warn!(bytes = outcome.len, "dropped {whose} message that only a cancelled read asked for");
        }
        !is_dropped
    });
}
