//! A build without verbs. No device opens, so no value of these types exists.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::{Arrival, MessageLimits, QueuePairAddress, RdmaOptions, RegisteredBytes, Verb, Writer};
use crate::error::{Error, ErrorKind, Result};

pub(crate) enum Domain {}

pub(crate) enum Registration {}

pub(crate) enum QueuePair {}

/// Declares methods that no call can reach.
macro_rules! unreachable_methods {
    ($type:ty { $([$($qualifier:tt)*] $name:ident($($argument:ty),*) -> $result:ty;)* }) => {
        impl $type {
            $(pub(crate) $($qualifier)* fn $name(&self, $(_: $argument),*) -> $result {
                match *self {}
            })*
        }
    };
}

impl Domain {
    pub(crate) fn open(_: &RdmaOptions, _: std::net::IpAddr) -> Result<Arc<Self>> {
        Err(Error::fixed(ErrorKind::Unavailable, "this build has no RDMA; build it with `--features rdma`"))
    }
}

unreachable_methods!(Domain {
    [unsafe] register(usize, usize, Writer) -> Result<Registration>;
    [] message_limits() -> MessageLimits;
    [] queue_pair(u32, u32) -> Result<QueuePair>;
});

unreachable_methods!(Registration {
    [] local_key() -> u32;
    [] remote_key() -> u32;
});

unreachable_methods!(QueuePair {
    [] address() -> QueuePairAddress;
    [] connect(&QueuePairAddress) -> Result<()>;
    [unsafe] post(&[(Verb, RegisteredBytes)], u64) -> Result<()>;
    [unsafe] post_receive(RegisteredBytes) -> Result<()>;
    [] expect_immediate() -> Result<()>;
    [] next_sent() -> Result<Option<u64>>;
    [] next_arrival() -> Result<Option<Arrival>>;
    [] arm() -> ();
    [] clear_wake_ups() -> ();
    [] fail() -> ();
});

impl AsFd for QueuePair {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match *self {}
    }
}
