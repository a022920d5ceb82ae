//! Messages to an endpoint's NIXL thread.

use std::sync::Arc;

use crate::error::{Error, ErrorKind};
use crate::relay::to_endpoint::DialPurpose;
use crate::relay::wire::address::Address;
use crate::relay::wire::metadata::Metadata;

#[derive(Clone)]
pub(crate) enum DialTarget {
    Listener(Address),
    Metadata(Arc<Metadata>),
}

pub(crate) enum ToNixlControl {
    Dial {
        purpose: DialPurpose,
        target: DialTarget,
        may_use_shm: bool,
    },
    StopDialing(DialPurpose),
    Fetched(DialPurpose, Arc<Metadata>),
    Failed(DialPurpose, Error),
    /// A peer that knows our secret wants the link with this id.
    Hello {
        id: u64,
        metadata: Vec<u8>,
    },
    /// The listener has a caller, whose `Hello` may follow.
    Called,
    /// The listener turned a process away.
    Refused(ErrorKind),
    Stop,
}
