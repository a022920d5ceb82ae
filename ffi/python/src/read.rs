//! One call that takes a message: `recv`, `borrow`, `skip`, `get` or `decline`.
//!
//! Unlike other operations, a read may go to the engine late, or more than once: to learn the
//! message's length or dtype first, or after it has made way for a message that was given back.
//! So this type keeps all of the call's arguments.

use std::time::Instant;

use spinlane::{Buffer, Endpoint, ErrorKind, Lane, Operation, Options, Peer, Sender, Stream, Ticket};

use crate::allocation::message_buffer;
use crate::element::Element;
use crate::errors::{Fault, Result};
use crate::options::Settings;
use crate::progress::Outcome;

/// Where a read's message comes from.
#[derive(Clone)]
pub(crate) enum Source {
    /// The peer's endpoint is unknown if the peer had left before the read began.
    Peer(Peer, Option<Endpoint>),
    AnyPeer(Endpoint),
    Ticket(Endpoint, Box<Ticket>),
}

impl Source {
    pub(crate) fn endpoint(&self) -> Option<Endpoint> {
        match *self {
            Self::Peer(_, endpoint) => endpoint,
            Self::AnyPeer(endpoint) | Self::Ticket(endpoint, _) => Some(endpoint),
        }
    }

    fn queue(&self) -> ReadQueue {
        match *self {
            Self::Peer(peer, _) => ReadQueue::Peer(peer),
            Self::AnyPeer(endpoint) => ReadQueue::AnyPeer(endpoint),
            Self::Ticket(..) => ReadQueue::Tickets,
        }
    }

    pub(crate) fn is_ticket(&self) -> bool {
        matches!(self, Self::Ticket(..))
    }

    /// Whether one message could come from both.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Ticket(_, mine), Self::Ticket(_, theirs)) => mine == theirs,
            (Self::Ticket(..), _) | (_, Self::Ticket(..)) => false,
            (Self::Peer(mine, _), Self::Peer(theirs, _)) => mine == theirs,
            _ => self.endpoint() == other.endpoint(),
        }
    }

    /// The source of a message that this one has yielded.
    pub(crate) fn narrowed_to(&self, sender: Option<Peer>) -> Self {
        match (self, sender) {
            (Self::AnyPeer(endpoint), Some(peer)) => Self::Peer(peer, Some(*endpoint)),
            _ => self.clone(),
        }
    }
}

/// The reads of one queue take their messages in order, except that tickets have none.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ReadQueue {
    Peer(Peer),
    AnyPeer(Endpoint),
    Tickets,
}

/// Why later reads may have to wait for a read.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Obstacle {
    /// It is recalled or abandoned, so a message that it takes will be given back.
    Withdrawn,
    TwoSteps(ReadQueue),
    Queued(ReadQueue),
}

/// What a read does with its message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sink {
    /// Copies it into the caller's tensor, whose elements are these if they have a name.
    Out(Option<Element>),
    /// Copies it into new host memory.
    New,
    Borrow,
    Discard,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    /// It is not in the engine: it waits for an earlier read to end.
    Queued,
    Submitted,
    /// It has been cancelled in the engine only to take a message that was given back.
    Recalled,
    /// It was recalled and has not ended, so it has begun on a message. Other reads go past it.
    RecallOverdue,
    /// `cancel` has been called. If it succeeds all the same, the message is its own.
    Cancelled,
    /// Its waiter has left. If it succeeds all the same, the message is given back.
    Abandoned,
}

/// A read's wait for its stream, before a message that was given back is copied into its `out`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fence {
    NotStarted,
    InFlight,
    Passed,
}

pub(crate) struct Read {
    pub(crate) source: Source,
    pub(crate) sink: Sink,
    pub(crate) settings: Settings,
    pub(crate) deadline: Option<Instant>,
    /// When its recall is overdue, if it is a receive from any peer.
    pub(crate) recall_deadline: Option<Instant>,
    pub(crate) stage: Stage,
    /// How many reads the lane had started before this one.
    pub(crate) serial: u64,
    /// The caller's tensor, unless the engine has it.
    pub(crate) out: Option<Buffer>,
    /// The engine has it with no room, so that `TooSmall` will describe the message and leave it.
    pub(crate) is_probing: bool,
    pub(crate) fence: Fence,
    /// Its handle, while the engine has it.
    pub(crate) operation: Option<Operation>,
}

impl Read {
    pub(crate) fn new(source: Source, sink: Sink, out: Option<Buffer>, settings: Settings) -> Box<Self> {
        let deadline = settings.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        Box::new(Self {
            source,
            sink,
            settings,
            deadline,
            recall_deadline: None,
            stage: Stage::Queued,
            serial: 0,
            out,
            is_probing: false,
            fence: Fence::NotStarted,
            operation: None,
        })
    }

    /// Whether it looks at the message before it takes it. The engine would let another read in between.
    pub(crate) fn has_two_steps(&self) -> bool {
        let checks_dtype = self.settings.is_strict && !self.settings.is_ordered();
        !self.source.is_ticket() && (self.sink == Sink::New || checks_dtype && matches!(self.sink, Sink::Out(Some(_))))
    }

    pub(crate) fn obstacle(&self) -> Option<Obstacle> {
        match self.stage {
            Stage::Recalled | Stage::Abandoned => Some(Obstacle::Withdrawn),
            Stage::RecallOverdue => None,
            Stage::Queued => Some(Obstacle::Queued(self.source.queue())),
            Stage::Submitted | Stage::Cancelled => {
                self.has_two_steps().then(|| Obstacle::TwoSteps(self.source.queue()))
            }
        }
    }

    /// The end of a wait that the engine does not time.
    pub(crate) fn wait_deadline(&self) -> Option<Instant> {
        if self.stage == Stage::Queued {
            self.deadline
        } else {
            self.recall_deadline.filter(|_| self.stage == Stage::Recalled)
        }
    }

    /// What it could overtake if it went to the engine now, among the earlier reads of its source.
    pub(crate) fn waits_for(&self) -> impl Iterator<Item = Obstacle> + use<> {
        let queue = self.source.queue();
        let count = match queue {
            ReadQueue::Tickets => 1,
            // An endpoint's receives have no order among its peers, so many may take two steps at once.
            ReadQueue::AnyPeer(_) if self.has_two_steps() => 2,
            _ => 3,
        };
        [Obstacle::Withdrawn, Obstacle::Queued(queue), Obstacle::TwoSteps(queue)].into_iter().take(count)
    }

    /// Hands it to the engine. `len` is the message's length, if a probe has found that out.
    pub(crate) fn submit(&mut self, lane: &mut Lane, token: u64, len: Option<usize>) -> Result<()> {
        self.operation = Some(self.call_engine(lane, token, len)?);
        Ok(())
    }

    /// The stream that may still use `out`. An ordered read cannot come back to it later.
    pub(crate) fn stream_to_fence(&self) -> Option<Stream> {
        self.settings
            .stream()
            .filter(|_| self.out.is_some() && self.fence != Fence::Passed && !self.settings.is_ordered())
    }

    /// Later reads wait for it meanwhile, as for one that is recalled.
    pub(crate) fn start_fence(&mut self, lane: &mut Lane, token: u64, stream: Stream) -> Result<()> {
        self.operation = Some(lane.fence(token, stream, &self.with_time_left(Options::new()))?);
        (self.stage, self.fence) = (Stage::Recalled, Fence::InFlight);
        Ok(())
    }

    pub(crate) fn with_time_left(&self, options: Options) -> Options {
        self.deadline.map_or(options, |deadline| options.timeout(deadline.saturating_duration_since(Instant::now())))
    }

    fn call_engine(&mut self, lane: &mut Lane, token: u64, len: Option<usize>) -> Result<Operation> {
        let options = self.with_time_left(self.settings.options());
        self.is_probing = len.is_none() && self.has_two_steps();
        let mut buffer = |len| match self.out.take_if(|_| !self.is_probing) {
            Some(out) => Ok(out),
            None => message_buffer(len),
        };
        let from = match (&self.source, self.sink) {
            (Source::Peer(peer, _), _) => Sender::Peer(*peer),
            (Source::AnyPeer(endpoint), _) => Sender::Any(*endpoint),
            (Source::Ticket(at, ticket), Sink::Borrow) => return Ok(lane.borrow_ticket(token, *at, ticket, &options)?),
            (Source::Ticket(at, ticket), Sink::Discard) => return Ok(lane.decline(token, *at, ticket, &options)?),
            (Source::Ticket(at, ticket), _) => {
                return Ok(lane.get(token, *at, ticket, buffer(ticket.message_len())?, &options)?);
            }
        };
        Ok(match self.sink {
            Sink::Borrow => lane.borrow(token, from, &options)?,
            Sink::Discard => lane.skip(token, from, &options)?,
            Sink::Out(_) | Sink::New => lane.recv(token, from, buffer(len.unwrap_or(0))?, &options)?,
        })
    }

    /// The engine is done with it. The buffer is passed on unless it is the caller's `out`.
    pub(crate) fn on_returned(&mut self, buffer: Option<Buffer>) -> Option<Buffer> {
        (self.operation, self.recall_deadline) = (None, None);
        if matches!(self.sink, Sink::Out(_)) && self.out.is_none() {
            self.out = buffer;
            return None;
        }
        buffer
    }

    /// Says how `out` would misread the message, if it would.
    pub(crate) fn mismatch(&self, message: &Outcome) -> Option<String> {
        let (Sink::Out(Some(mine)), Some(info)) = (self.sink, message.info) else { return None };
        let sent = Element::from_label(info.dtype());
        (message.len > 0 && !mine.can_hold(sent)).then(|| format!("the message is {sent}, but `out` is {mine}"))
    }

    /// The error for a mismatch, if the caller has asked for one.
    pub(crate) fn refusal(&self, message: &Outcome) -> Option<Fault> {
        let mismatch = self.settings.is_strict.then(|| self.mismatch(message))??;
        Some(Fault::new(ErrorKind::Mismatch, format_args!("{mismatch}; it stays for the next read")))
    }
}
