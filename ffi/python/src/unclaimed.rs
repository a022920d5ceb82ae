//! Messages that a read took from the engine, and whose waiter had left.
//!
//! The sender has been told of success by then, and the engine cannot take a message back. So the
//! bytes wait here, in host memory, and the next read that matches takes them before any other.

use std::collections::VecDeque;

use spinlane::{Buffer, Device, Endpoint, ErrorKind, Lane, Options, Path};

use crate::errors::{Fault, Result};
use crate::progress::Outcome;
use crate::read::{Read, Sink, Source};
use crate::tensor::{Owner, Tensor, info_or_bytes};

/// A channel's messages go with its next reads, but nobody may ever ask for a ticket again. Past
/// either limit the oldest ticket's message is dropped, though never the only one.
const MAX_TICKETS: usize = 1024;
const MAX_TICKET_BYTES: usize = 256 << 20;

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
    /// The serial number and the sink of the read that gave it back.
    taken_by: (u64, Sink),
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
        is_intact.then_some(Self { source, outcome, content, device, taken_by: (read.serial, read.sink) })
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
        if let Some(out) = &mut read.out {
            if let Some(stream) = read.settings.stream() {
                lane.fence_blocking(stream, &Options::new())?;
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
}

impl Unclaimed {
    fn list_for(&mut self, source: &Source) -> &mut VecDeque<Message> {
        if source.is_ticket() { &mut self.of_tickets } else { &mut self.of_channels }
    }

    pub(crate) fn insert(&mut self, message: Message) {
        let (is_ticket, list) = (message.source.is_ticket(), self.list_for(&message.source));
        list.insert(list.partition_point(|other| other.outcome.arrival < message.outcome.arrival), message);
        while is_ticket && self.has_too_many_tickets() {
            if let Some(Message { outcome, .. }) = self.of_tickets.pop_front() {
                tracing::warn!(bytes = outcome.len, "dropped a ticket's message that only a cancelled read asked for");
            }
        }
    }

    fn has_too_many_tickets(&self) -> bool {
        let (count, bytes) = (self.of_tickets.len(), self.of_tickets.iter().map(|message| message.outcome.len));
        count > MAX_TICKETS || (count > 1 && bytes.sum::<usize>() > MAX_TICKET_BYTES)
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

    /// Returns a message to the read that gave it back, as that read's `data`, unless another read
    /// has had it since.
    pub(crate) fn reclaim(&mut self, serial: u64) -> Result<Option<Tensor>> {
        for list in [&mut self.of_channels, &mut self.of_tickets] {
            let Some(position) = list.iter().position(|message| message.taken_by.0 == serial) else { continue };
            let (_, sink) = list[position].taken_by;
            list[position].move_to_device()?;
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
