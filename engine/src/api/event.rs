//! What comes back from a lane.

use std::fmt;
use std::time::Duration;

use crate::error::{Cause, Error, ErrorKind};
use crate::memory::{Buffer, Loan, TensorInfo};
use crate::ops::{Endpoint, Path, Peer};
use crate::rpc::Reply;

/// An entry of a lane's queue.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// An operation has ended. Every accepted operation gives exactly one.
    Completed(Completion),
    /// Nothing touches a buffer any more: that of a `held` operation, or of a put that
    /// [releases early](crate::Options::release_early).
    #[non_exhaustive]
    Released {
        /// The operation's token.
        token: u64,
        /// Its buffer, if it had one.
        buffer: Option<Buffer>,
    },
    /// A peer has connected, or a get or an operation at an [address](crate::Lane::peer_at) has connected
    /// to it. `connect` has its completion instead.
    #[non_exhaustive]
    PeerJoined {
        /// Whose peer it is.
        endpoint: Endpoint,
        /// The new peer.
        peer: Peer,
    },
    /// A connection has ended. Its operations have failed, and its credits are back.
    #[non_exhaustive]
    PeerLeft {
        /// Whose peer it was.
        endpoint: Endpoint,
        /// A handle that now names nothing.
        peer: Peer,
        /// `PeerGone`, `Protocol`, or `Closed` after `disconnect`.
        reason: ErrorKind,
    },
    /// A process tried to connect and was turned away.
    #[non_exhaustive]
    PeerRefused {
        /// Where it tried.
        endpoint: Endpoint,
        /// Such as `Incompatible`, `PermissionDenied` or `Full`.
        reason: ErrorKind,
    },
}

/// The result of an operation.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The number that the caller gave it.
    pub token: u64,
    /// Success means that all the sender's bytes are in place at the receiver.
    pub status: Result<(), ErrorKind>,
    /// The message's length in bytes. With `TooSmall`, that is the room it needs.
    pub len: usize,
    /// How the message travelled, once that was decided.
    pub path: Option<Path>,
    /// It failed while a peer or the GPU may still touch its buffer, which [`Event::Released`]
    /// will bring back.
    pub held: bool,
    /// The other side, once known. For `connect`, the new peer. For an operation at an
    /// [address](crate::Lane::peer_at), the connection that carried it.
    pub peer: Option<Peer>,
    /// The tag of a channel's message.
    pub tag: u64,
    /// The dtype and shape that a received message came with.
    pub tensor: Option<TensorInfo>,
    /// The buffer that the operation was given, unless it is `held` or has been released. For
    /// `reserve`, the new one.
    pub buffer: Option<Buffer>,
    /// The message that a borrow got.
    pub loan: Option<Loan>,
    /// What the server answered to an rpc call.
    pub reply: Option<Reply>,
    pub(super) cause: Cause,
    /// Zero if it has none. Seven digits are enough, and a wider number would make every event larger.
    pub(super) duration_ns: f32,
}

// Events are moved for every message, and the C library copies more than this in a loop.
const _: () = assert!(size_of::<Event>() <= 256);

impl Completion {
    /// The time from the call until the lane completed the operation, well or not, however much later the
    /// caller looked. A caller-driven lane completes operations only inside calls.
    ///
    /// Offers, `offer_layers`, pulls, renewals, releases of leases, block copies, fences and connects have
    /// one. Messages and rpc calls do not, since reading the clock would slow the small ones down.
    #[inline]
    pub fn duration(&self) -> Option<Duration> {
        (self.duration_ns > 0.0).then(|| Duration::from_nanos(self.duration_ns as u64))
    }

    /// Why the operation failed, with all that is known of the cause. Its kind is that of `status`.
    #[inline]
    pub fn error(&self) -> Option<Error> {
        let kind = self.status.err()?;
        Some(match (self.cause.to_error(kind), self.reply) {
            (Some(cause), _) => cause,
            (None, Some(reply)) if kind == ErrorKind::Remote => Error::remote(reply.status),
            (None, _) => kind.into(),
        })
    }
}

/// Names an operation in flight, to [`cancel`](crate::Lane::cancel) it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Operation(u64);

impl Operation {
    #[inline]
    pub(super) fn new(op: u16, generation: u64) -> Self {
        Self(generation << 16 | u64::from(op))
    }

    #[inline]
    pub(super) fn op(self) -> u16 {
        self.0 as u16
    }

    #[inline]
    pub(super) fn generation(self) -> u64 {
        self.0 >> 16
    }

    /// The handle as a number.
    #[inline]
    pub fn to_raw(self) -> u64 {
        self.0
    }

    /// Undoes `to_raw`.
    pub fn from_raw(raw: u64) -> Self {
        Self(raw)
    }
}

/// A call that was not accepted. It changed nothing and has no completion.
#[derive(Debug)]
#[non_exhaustive]
pub struct Refused<T = Buffer> {
    /// Why.
    pub error: Error,
    /// What the call was given.
    pub returned: T,
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}

impl<T> fmt::Display for Refused<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(out)
    }
}

impl<T: fmt::Debug> std::error::Error for Refused<T> {}
