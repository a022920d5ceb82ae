//! What a lane's caller says to its core, and what the core answers. Both are `Copy`, so they are
//! passed as arguments or through a ring alike.

use super::{Endpoint, Path, Peer, Sender};
use crate::copy::Route;
use crate::error::ErrorKind;

/// Defines a set of bits with named members.
macro_rules! bit_set {
    ($(#[$doc:meta])* $set:ident { $($(#[$member_doc:meta])* $member:ident = $bits:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub(crate) struct $set(u8);

        impl $set {
            $($(#[$member_doc])* pub(crate) const $member: Self = Self($bits);)*

            #[inline]
            pub(crate) fn has(self, members: Self) -> bool {
                self.0 & members.0 == members.0
            }

            #[inline]
            #[allow(dead_code, reason = "not every set needs it")]
            pub(crate) fn has_any(self, members: Self) -> bool {
                self.0 & members.0 != 0
            }

            #[inline]
            pub(crate) fn with(self, members: Self, wanted: bool) -> Self {
                Self(if wanted { self.0 | members.0 } else { self.0 & !members.0 })
            }
        }
    };
}

bit_set! {
    /// How to run an operation.
    Flags {
        NONE = 0,
        ON_GPU = 1,
        /// It starts after the event in its arguments.
        GATED = 2,
        /// The stream in its arguments waits for it, so it queues its whole copy at once or fails.
        ORDERED = 4,
        /// Those three.
        USES_GPU = 7,
        /// The caller wants to hear when the source has been copied.
        REPORTS_COPY = 8,
        /// Its arguments have a dtype and shape to send.
        HAS_TENSOR = 16,
        /// It gives way to other copies.
        BACKGROUND = 32,
        /// A call waits for it, and cannot return while its buffer is held.
        BLOCKING = 64,
    }
}

bit_set! {
    /// How far an operation has come. Each step is taken once, in any order, but retiring is last.
    Steps {
        COMPLETED = 1,
        /// Nothing will touch the caller's buffer any more.
        BUFFER_FREE = 2,
        /// The core has forgotten the operation, so its slot may be reused.
        RETIRED = 4,
        ALL = 7,
        /// An ordered operation's stream waits for it.
        QUEUED = 8,
    }
}

/// What a reader does with a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Sink {
    #[default]
    Copy,
    Borrow,
    Discard,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Action {
    /// To the address in the arguments.
    Connect(Endpoint),
    Send {
        peer: Peer,
        tag: u64,
    },
    Recv(Sender, Sink),
    /// As the parcel that the arguments name.
    Put(Endpoint),
    /// The ticket in the arguments.
    Get(Endpoint, Sink),
    Reserve(Endpoint),
    /// Ends the loan that this slot holds.
    Release,
    /// The blocks of its plan, under the key in its arguments.
    Offer {
        endpoint: Endpoint,
        readers: u32,
        layers_ready: u32,
    },
    OfferLayers {
        offer: u16,
        generation: u64,
        layers_ready: u32,
    },
    /// These three have their key in the arguments, and a pull has a plan.
    Pull(Peer),
    Renew {
        peer: Peer,
        duration_ns: u64,
    },
    EndLease(Peer),
    /// As the operation's plan says.
    Copy(Route),
    Fence,
    /// A load or a store, which has its request in the arguments, and a plan.
    Cache,
    /// These two name an rpc client by its index. A call's plan is in that slot of the client.
    RpcConnect {
        client: u8,
    },
    Call {
        client: u8,
        slot: u8,
    },
    Cancel,
    /// Cancels a read, unless it has begun on a message.
    Recall,
}

/// Who runs an operation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Service {
    #[default]
    Relay,
    Blocks,
    Cache,
    Rpc,
}

impl Action {
    #[inline]
    pub(crate) fn service(&self) -> Service {
        match self {
            Self::Copy(_) | Self::Fence => Service::Blocks,
            Self::Cache => Service::Cache,
            Self::RpcConnect { .. } | Self::Call { .. } => Service::Rpc,
            _ => Service::Relay,
        }
    }

    /// Whom a pull, a renewal or a release asks.
    #[inline]
    pub(crate) fn lease_owner(&self) -> Option<Peer> {
        if let Self::Pull(peer) | Self::Renew { peer, .. } | Self::EndLease(peer) = *self { Some(peer) } else { None }
    }

    /// Whether it is a step of a message or a call, of any length. Block copies should not keep those waiting.
    #[inline]
    pub(crate) fn is_message_or_call(&self) -> bool {
        matches!(
            self,
            Self::Send { .. }
                | Self::Recv(..)
                | Self::Put(_)
                | Self::Get(..)
                | Self::Reserve(_)
                | Self::Release
                | Self::Call { .. }
        )
    }

    /// Whether its completion says how long it took. Reading the clock would slow messages and calls down.
    #[inline]
    pub(crate) fn has_duration(&self) -> bool {
        matches!(
            self,
            Self::Connect(_)
                | Self::Offer { .. }
                | Self::OfferLayers { .. }
                | Self::Pull(_)
                | Self::Renew { .. }
                | Self::EndLease(_)
                | Self::Copy(_)
                | Self::Fence
                | Self::Cache
        )
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Command {
    pub(crate) action: Action,
    pub(crate) op: u16,
    pub(crate) flags: Flags,
    /// The path that the caller insists on.
    pub(crate) path: Option<Path>,
    /// Rises with each operation of the lane.
    pub(crate) generation: u64,
    pub(crate) timeout_ns: u64,
    pub(crate) address: usize,
    pub(crate) len: usize,
}

/// A command with no padding, so that it shares one cache line with its stamp in a worker's ring.
#[derive(Clone, Copy)]
#[repr(Rust, packed(4))]
pub(crate) struct PackedCommand(Action, u16, Flags, Option<Path>, u64, u64, usize, usize);

const _: () = assert!(size_of::<PackedCommand>() <= 60 && size_of::<Notice>() <= 56);

impl From<Command> for PackedCommand {
    #[inline]
    fn from(Command { action, op, flags, path, generation, timeout_ns, address, len }: Command) -> Self {
        Self(action, op, flags, path, generation, timeout_ns, address, len)
    }
}

impl From<PackedCommand> for Command {
    #[inline]
    fn from(PackedCommand(action, op, flags, path, generation, timeout_ns, address, len): PackedCommand) -> Self {
        Self { action, op, flags, path, generation, timeout_ns, address, len }
    }
}

/// What an operation hands to its caller, besides a status.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Delivery {
    Nothing,
    /// Where a reservation or a loan lies.
    Memory {
        address: usize,
        on_gpu: bool,
    },
    /// What an rpc server has answered, and how long that took it.
    Reply {
        status: i32,
        server_ns: u64,
    },
    /// When an operation that has a duration completed.
    Time {
        completed_ns: u64,
    },
}

/// What is known of an operation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Outcome {
    pub(crate) op: u16,
    /// Every step taken so far.
    pub(crate) steps: Steps,
    pub(crate) status: Result<(), ErrorKind>,
    pub(crate) path: Option<Path>,
    /// The arguments have the dtype and shape that came with the message.
    pub(crate) has_tensor: bool,
    /// Its arguments say why it failed.
    pub(crate) has_cause: bool,
    pub(crate) len: usize,
    pub(crate) peer: Option<Peer>,
    pub(crate) tag: u64,
    pub(crate) delivery: Delivery,
}

impl Outcome {
    #[inline]
    pub(crate) fn new(op: u16) -> Self {
        Self {
            op,
            steps: Steps::default(),
            status: Ok(()),
            path: None,
            has_tensor: false,
            has_cause: false,
            len: 0,
            peer: None,
            tag: 0,
            delivery: Delivery::Nothing,
        }
    }
}

/// The usual outcome: a success that takes all its steps at once, and brings back only the operation's buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Done {
    pub(crate) op: u16,
    pub(crate) path: Option<Path>,
    pub(crate) len: usize,
    pub(crate) peer: Option<Peer>,
    pub(crate) tag: u64,
}

impl From<Done> for Outcome {
    #[inline]
    fn from(Done { op, path, len, peer, tag }: Done) -> Self {
        Self { steps: Steps::ALL, path, len, peer, tag, ..Self::new(op) }
    }
}

/// The usual outcome of an rpc call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Replied {
    pub(crate) done: Done,
    pub(crate) status: i32,
    pub(crate) server_ns: u64,
}

impl From<Replied> for Outcome {
    #[inline]
    fn from(Replied { done, status, server_ns }: Replied) -> Self {
        Self { delivery: Delivery::Reply { status, server_ns }, ..done.into() }
    }
}

impl From<Outcome> for Notice {
    #[inline]
    fn from(outcome: Outcome) -> Self {
        let Outcome { op, steps, status, path, has_tensor, len, peer, tag, delivery, .. } = outcome;
        if steps == Steps::ALL && status.is_ok() && !has_tensor && matches!(delivery, Delivery::Nothing) {
            Self::Done(Done { op, path, len, peer, tag })
        } else {
            Self::Op(outcome)
        }
    }
}

/// A 64-bit discriminant keeps its copies aligned, which avoids stalls in store forwarding.
#[derive(Clone, Copy, Debug)]
#[repr(u64)]
pub(crate) enum Notice {
    Done(Done),
    Replied(Replied),
    Op(Outcome),
    PeerJoined(Endpoint, Peer),
    PeerLeft(Endpoint, Peer, ErrorKind),
    PeerRefused(Endpoint, ErrorKind),
    /// Whether the address that has this handle now has a link or a dial.
    AddressInUse(Peer, bool),
    /// A closed endpoint's place in the table may be reused.
    EndpointRetired(Endpoint),
}
