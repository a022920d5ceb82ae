//! What is known of one operation. Its Python objects and its lane's table share this.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use spinlane::rpc::Reply;
use spinlane::{Endpoint, Path, Peer, TensorInfo};

use crate::errors::Fault;
use crate::read::{Read, Sink};
use crate::tensor::Tensor;
use crate::view::KeepAlive;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Goal {
    Completed,
    /// Nothing touches its tensors any more.
    Released,
}

#[derive(Clone, Default)]
pub(crate) struct Outcome {
    pub(crate) failure: Option<Fault>,
    /// Its place among the lane's completions, which is the order of one peer's messages.
    pub(crate) arrival: u64,
    pub(crate) len: usize,
    pub(crate) path: Option<Path>,
    pub(crate) peer: Option<Peer>,
    pub(crate) tag: u64,
    pub(crate) info: Option<TensorInfo>,
    pub(crate) reply: Option<Reply>,
    pub(crate) duration: Option<Duration>,
}

impl Outcome {
    pub(crate) fn failed(failure: Fault) -> Self {
        Self { failure: Some(failure), ..Self::default() }
    }
}

/// A success that the caller has not seen yet, with all that is needed to give it to another call.
pub(crate) enum Undelivered {
    Message(Box<Read>),
    Peer(Endpoint),
    /// It has been given back by the read with this serial number and sink, which may still reclaim it.
    ReturnedMessage(u64, Sink),
    ReturnedPeer(Peer),
}

/// What an operation has brought. Its large parts are boxed, since every operation has one and moves it often.
#[derive(Default)]
pub(crate) struct Payload {
    /// A completion's `data`.
    pub(crate) tensor: Option<Box<Tensor>>,
    pub(crate) undelivered: Option<Undelivered>,
    /// The `out` of an undelivered message.
    pub(crate) keep: KeepAlive,
}

impl Payload {
    pub(crate) fn is_returned(&self) -> bool {
        matches!(self.undelivered, Some(Undelivered::ReturnedMessage(..) | Undelivered::ReturnedPeer(_)))
    }
}

/// It is read without the lane's lock. While it holds a Python object, it is not dropped under that lock.
#[derive(Default)]
pub(crate) struct Progress {
    pub(crate) outcome: OnceLock<Outcome>,
    /// It is filled before the outcome is set.
    payload: Mutex<Payload>,
    is_released: AtomicBool,
}

impl Progress {
    pub(crate) fn has_reached(&self, goal: Goal) -> bool {
        // Acquire: the writes to its tensors have been made.
        if goal == Goal::Released { self.is_released.load(Ordering::Acquire) } else { self.outcome.get().is_some() }
    }

    pub(crate) fn mark_released(&self) {
        self.is_released.store(true, Ordering::Release);
    }

    /// No Python code may run while the guard lives.
    pub(crate) fn payload(&self) -> MutexGuard<'_, Payload> {
        self.payload.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
