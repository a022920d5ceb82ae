//! The relay's forms as contenders, through its public calls.

use std::sync::atomic::AtomicU64;

use anyhow::{Context, Result, ensure};
use spinlane::{Buffer, Device, EndpointConfig, LaneConfig, Loan, Ticket};

use super::link::{Api, Link};
use super::pair::{Carrier, Pair};
use super::payload::Payload;
use super::ping_pong::Duplex;
use super::slot::{Flag, Slot};

/// `send` and `recv`.
pub(super) struct Channel<L> {
    link: L,
    is_sending: bool,
}

impl<L: Api> Channel<L> {
    pub(super) fn new(link: L) -> Self {
        Self { link, is_sending: false }
    }
}

impl<L: Api> Carrier for Channel<L> {
    fn send(&mut self, source: &mut Payload) -> Result<()> {
        // SAFETY: we wait for the completion.
        unsafe { self.link.send(source, 0..source.len()) }?;
        self.link.complete()
    }

    fn recv(&mut self, destination: &mut Payload) -> Result<()> {
        // SAFETY: we wait for the completion.
        unsafe { self.link.recv(destination, 0..destination.len()) }?;
        self.link.complete()
    }
}

impl<L: Api> Duplex for Channel<L> {
    fn post(&mut self, source: &mut Payload) -> Result<()> {
        self.is_sending = true;
        // SAFETY: the source is left alone until `take` or `flush` has waited for the completion.
        unsafe { self.link.send(source, 0..source.len()) }
    }

    fn take(&mut self, destination: &mut Payload) -> Result<()> {
        // SAFETY: we wait for this completion and the send's, in whichever order they come.
        unsafe { self.link.recv(destination, 0..destination.len()) }?;
        self.flush()?;
        self.link.complete()
    }

    #[inline(always)]
    fn flush(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_sending) { self.link.complete() } else { Ok(()) }
    }
}

/// `put` and `get`. The ticket's bytes cross in shared memory as soon as `put` returns, and that
/// is part of the time.
pub(super) struct Tickets<L> {
    link: L,
    /// A word with the ticket's number and length, then the ticket.
    mailbox: Slot,
    count: u64,
}

impl<L: Api> Tickets<L> {
    pub(super) fn new(pair: &Pair<'_>, link: L) -> Result<Self> {
        Ok(Self { link, mailbox: Slot::new(pair, 8 + Ticket::MAX_BYTES)?, count: 0 })
    }
}

#[inline(always)]
fn heading_and_ticket(mailbox: &Slot) -> (Flag<'_>, *mut u8) {
    let start = mailbox.data(8 + Ticket::MAX_BYTES);
    // SAFETY: the word is aligned and mapped, and is only used as an atomic.
    (Flag(unsafe { AtomicU64::from_ptr(start.cast()) }), start.wrapping_add(8))
}

impl<L: Api> Carrier for Tickets<L> {
    fn send(&mut self, source: &mut Payload) -> Result<()> {
        self.count += 1;
        let hand_over = |ticket: &[u8]| {
            let (heading, place) = heading_and_ticket(&self.mailbox);
            // SAFETY: any ticket fits, and the last one has been read since its put has completed.
            unsafe { place.copy_from_nonoverlapping(ticket.as_ptr(), ticket.len()) };
            heading.set(self.count << 16 | ticket.len() as u64);
        };
        // SAFETY: we wait for the completion.
        unsafe { self.link.put(source, hand_over) }?;
        self.link.complete()
    }

    fn recv(&mut self, destination: &mut Payload) -> Result<()> {
        self.count += 1;
        let (heading, place) = heading_and_ticket(&self.mailbox);
        let len = usize::from(heading.reach_eagerly(self.count << 16)? as u16).min(Ticket::MAX_BYTES);
        // SAFETY: the sender leaves the mailbox alone until our get has read it, and we wait for the completion.
        unsafe { self.link.get(std::slice::from_raw_parts(place, len), destination) }?;
        self.link.complete()
    }
}

/// `reserve` and `publish`, `borrow` and `release`, of a message that starts with the payload. The
/// rest of it is not touched.
pub(super) struct InPlace {
    link: Link,
    message_bytes: usize,
}

impl InPlace {
    pub(super) fn new(pair: &Pair<'_>, message_bytes: usize) -> Result<Self> {
        Ok(Self { link: Link::new(pair, &LaneConfig::new())?, message_bytes })
    }

    #[inline(always)]
    fn reserve(&mut self) -> Result<Buffer> {
        let link = &mut self.link;
        link.lane.reserve(0, link.endpoint, Device::Cpu, self.message_bytes, &link.options)?;
        link.complete_with(|done| done.buffer.take())?.context("a reservation came without its buffer")
    }

    #[inline(always)]
    fn write_and_publish(&mut self, source: &Payload, message: Buffer) -> Result<()> {
        ensure!(source.len() <= message.len(), "the reservation is too short");
        // SAFETY: both are our host memory, and long enough.
        unsafe { message.as_ptr().copy_from_nonoverlapping(source.host_ptr(), source.len()) };
        self.link.lane.publish(0, self.link.peer, message, 0, &self.link.options)?;
        Ok(())
    }

    #[inline(always)]
    fn read(&self, loan: &Loan, destination: &mut Payload) -> Result<()> {
        ensure!(loan.len() == self.message_bytes && destination.len() <= loan.len(), "the loan has the wrong length");
        // SAFETY: both are host memory and long enough, and the sender waits for the release.
        unsafe { destination.host_ptr().copy_from_nonoverlapping(loan.as_ptr(), destination.len()) };
        Ok(())
    }
}

impl Carrier for InPlace {
    fn send(&mut self, source: &mut Payload) -> Result<()> {
        let message = self.reserve()?;
        self.write_and_publish(source, message)?;
        self.link.complete()
    }

    fn recv(&mut self, destination: &mut Payload) -> Result<()> {
        self.link.lane.borrow(0, self.link.peer, &self.link.options)?;
        let loan = self.link.complete_with(|done| done.loan.take())?.context("a borrow came without its loan")?;
        self.read(&loan, destination)?;
        self.link.lane.release(0, loan, &self.link.options)?;
        self.link.complete()
    }
}

/// The same both ways. Each side publishes two reservations in turn, and releases a loan once it has answered, so
/// neither a reservation nor a release lies between a message and its answer.
pub(super) struct InPlaceDuplex {
    /// These two go before the lane.
    loan: Option<Loan>,
    spare: Vec<Buffer>,
    in_place: InPlace,
}

impl InPlaceDuplex {
    pub(super) fn new(pair: &Pair<'_>, message_bytes: usize) -> Result<Self> {
        // Both must fit in the peer's quarter of the pool. A publish that waited for credit would need more polls than
        // the last answer of a round gets.
        let endpoint = EndpointConfig::new().pool_bytes((8 * message_bytes).max(64 << 20));
        let mut in_place = InPlace { link: Link::with_endpoint(pair, &LaneConfig::new(), &endpoint)?, message_bytes };
        Ok(Self { loan: None, spare: vec![in_place.reserve()?, in_place.reserve()?], in_place })
    }

    /// Waits for a publish, a borrow or a release to complete, and keeps what it brings.
    #[inline(always)]
    fn complete(&mut self) -> Result<()> {
        self.in_place.link.complete_with(|done| {
            self.spare.extend(done.buffer.take());
            if done.loan.is_some() {
                self.loan = done.loan.take();
            }
        })
    }
}

impl Duplex for InPlaceDuplex {
    fn post(&mut self, source: &mut Payload) -> Result<()> {
        let message = loop {
            match self.spare.pop() {
                Some(message) => break message,
                None => self.complete()?,
            }
        };
        self.in_place.write_and_publish(source, message)?;
        if let Some(loan) = self.loan.take() {
            self.in_place.link.lane.release(0, loan, &self.in_place.link.options)?;
        }
        Ok(())
    }

    fn take(&mut self, destination: &mut Payload) -> Result<()> {
        let link = &mut self.in_place.link;
        link.lane.borrow(0, link.peer, &link.options)?;
        loop {
            match &self.loan {
                Some(loan) => return self.in_place.read(loan, destination),
                None => self.complete()?,
            }
        }
    }
}
