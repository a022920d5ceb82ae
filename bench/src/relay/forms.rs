//! The relay's three forms, through its public calls and with its default settings.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use spinlane::{Completion, Device, Endpoint, EndpointConfig, Event, Lane, LaneConfig, Options, Peer, Ticket};

use super::floor::{Flag, Slot};
use super::pair::{Carrier, Pair};
use super::payload::Payload;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
pub(crate) const PLAIN: Options = Options::new();

/// A lane that is connected to its like in the other process. As a carrier, it is the channel.
pub(crate) struct Link {
    pub(crate) lane: Lane,
    pub(crate) peer: Peer,
    pub(crate) endpoint: Endpoint,
}

impl Link {
    pub(crate) fn new(pair: &Pair<'_>, config: &LaneConfig) -> Result<Self> {
        let mut lane = pair.engine.lane(config)?;
        let endpoint = lane.open(&EndpointConfig::new())?;
        let address: String = pair.control_socket.swap(&lane.endpoint_info(endpoint)?.address)?;
        let peer = if pair.is_sender {
            lane.accept_blocking(endpoint, Some(CONNECT_TIMEOUT))?
        } else {
            lane.connect_blocking(endpoint, &address, &PLAIN.timeout(CONNECT_TIMEOUT))?
        };
        Ok(Self { lane, peer, endpoint })
    }

    /// Waits for the next operation to succeed, and takes what is wanted of its completion.
    #[inline(always)]
    pub(crate) fn complete_with<T>(&mut self, take: impl FnOnce(&mut Completion) -> T) -> Result<T> {
        match &mut self.lane.wait(None) {
            Ok(Some(Event::Completed(completion))) if completion.status.is_ok() => Ok(take(completion)),
            other => Err(unexpected(other)),
        }
    }

    #[inline(always)]
    pub(crate) fn complete(&mut self) -> Result<()> {
        self.complete_with(|_| ())
    }
}

#[cold]
fn unexpected(event: &spinlane::Result<Option<Event>>) -> anyhow::Error {
    match event {
        Ok(Some(Event::Completed(failed @ Completion { status: Err(reason), .. }))) => {
            failed.error().unwrap_or((*reason).into()).into()
        }
        Ok(Some(Event::PeerLeft { reason, .. })) => (*reason).into(),
        Ok(other) => anyhow!("the lane gave {other:?} instead of a completion"),
        Err(error) => error.clone().into(),
    }
}

// Every case makes its payload before its carriers, so the payload outlives their lanes.
impl Carrier for Link {
    fn send(&mut self, source: &mut Payload) -> Result<()> {
        // SAFETY: we wait for the completion, and after an error the lane is dropped first.
        self.lane.send(0, self.peer, unsafe { source.lend(0, source.len()) }, 0, &PLAIN)?;
        self.complete()
    }

    fn recv(&mut self, destination: &mut Payload) -> Result<()> {
        // SAFETY: as in `send`.
        self.lane.recv(0, self.peer, unsafe { destination.lend(0, destination.len()) }, &PLAIN)?;
        self.complete()
    }
}

/// `put` and `get`. The ticket's bytes cross in shared memory as soon as `put` returns, and that
/// is part of the time.
pub(crate) struct Tickets {
    link: Link,
    /// A word with the ticket's number and length, then the ticket.
    mailbox: Slot,
    count: u64,
}

impl Tickets {
    pub(crate) fn new(pair: &Pair<'_>, config: &LaneConfig) -> Result<Self> {
        Ok(Self { link: Link::new(pair, config)?, mailbox: Slot::new(pair, 8 + Ticket::MAX_BYTES)?, count: 0 })
    }

    #[inline(always)]
    fn heading_and_ticket(&self) -> (Flag<'_>, *mut u8) {
        let start = self.mailbox.data(8 + Ticket::MAX_BYTES);
        // SAFETY: the word is aligned and mapped, and is only used as an atomic.
        (Flag(unsafe { AtomicU64::from_ptr(start.cast()) }), start.wrapping_add(8))
    }
}

impl Carrier for Tickets {
    fn send(&mut self, source: &mut Payload) -> Result<()> {
        self.count += 1;
        // SAFETY: as for `Link`.
        let (_, ticket) = self.link.lane.put(0, self.link.endpoint, unsafe { source.lend(0, source.len()) }, &PLAIN)?;
        let (bytes, (heading, place)) = (ticket.as_bytes(), self.heading_and_ticket());
        // SAFETY: any ticket fits, and the last one has been read since its put has completed.
        unsafe { place.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        heading.set(self.count << 16 | bytes.len() as u64);
        self.link.complete()
    }

    fn recv(&mut self, destination: &mut Payload) -> Result<()> {
        self.count += 1;
        let (heading, place) = self.heading_and_ticket();
        let len = usize::from(heading.reach(self.count << 16)? as u16).min(Ticket::MAX_BYTES);
        // SAFETY: the sender leaves the mailbox alone until our get has ended.
        let ticket = Ticket::from_bytes(unsafe { std::slice::from_raw_parts(place, len) })?;
        // SAFETY: as for `Link`.
        let destination = unsafe { destination.lend(0, destination.len()) };
        self.link.lane.get(0, self.link.endpoint, &ticket, destination, &PLAIN)?;
        self.link.complete()
    }
}

/// `reserve` and `publish`, `borrow` and `release`, of a message that starts with the payload. The
/// rest of it is not touched.
pub(crate) struct InPlace {
    link: Link,
    message_bytes: usize,
}

impl InPlace {
    pub(crate) fn new(pair: &Pair<'_>, message_bytes: usize) -> Result<Self> {
        Ok(Self { link: Link::new(pair, &LaneConfig::new())?, message_bytes })
    }
}

impl Carrier for InPlace {
    fn send(&mut self, source: &mut Payload) -> Result<()> {
        let link = &mut self.link;
        link.lane.reserve(0, link.endpoint, Device::Cpu, self.message_bytes, &PLAIN)?;
        let message =
            link.complete_with(|done| done.buffer.take())?.context("a reservation came without its buffer")?;
        ensure!(source.len() <= message.len(), "the reservation is too short");
        // SAFETY: both are our host memory, and long enough.
        unsafe { message.as_ptr().copy_from_nonoverlapping(source.host_ptr(), source.len()) };
        link.lane.publish(0, link.peer, message, 0, &PLAIN)?;
        link.complete()
    }

    fn recv(&mut self, destination: &mut Payload) -> Result<()> {
        let link = &mut self.link;
        link.lane.borrow(0, link.peer, &PLAIN)?;
        let loan = link.complete_with(|done| done.loan.take())?.context("a borrow came without its loan")?;
        ensure!(loan.len() == self.message_bytes && destination.len() <= loan.len(), "the loan has the wrong length");
        // SAFETY: both are host memory and long enough, and the sender waits for the release.
        unsafe { destination.host_ptr().copy_from_nonoverlapping(loan.as_ptr(), destination.len()) };
        link.lane.release(0, loan, &PLAIN)?;
        link.complete()
    }
}
