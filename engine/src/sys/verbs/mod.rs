//! Reliable-connected queue pairs over RoCE v2. Without the feature `rdma`, `absent` stands in.

#[cfg(not(feature = "rdma"))]
mod absent;
#[cfg(feature = "rdma")]
mod device;
#[cfg(feature = "rdma")]
mod domain;
mod gids;
#[cfg(feature = "rdma")]
mod library;
#[cfg(feature = "rdma")]
mod object;
#[cfg(feature = "rdma")]
mod queue_pair;

pub use gids::{RdmaGid, rdma_gids};

#[cfg(not(feature = "rdma"))]
pub(crate) use absent::{Domain, QueuePair, Registration};
#[cfg(feature = "rdma")]
pub(crate) use domain::{Domain, Registration};
pub(crate) use gids::RdmaOptions;
#[cfg(feature = "rdma")]
pub(crate) use queue_pair::QueuePair;

/// The most work requests that are posted at once.
pub(crate) const MAX_CHAIN: usize = 100;

/// What the other end needs to know of a queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct QueuePairAddress {
    pub(crate) number: u32,
    pub(crate) first_sequence_number: u32,
    pub(crate) gid: [u8; 16],
    /// As `enum ibv_mtu`.
    pub(crate) mtu: u32,
}

/// The longest send and the longest write of a port. A longer one would break its queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MessageLimits {
    pub(crate) send_bytes: u32,
    pub(crate) write_bytes: u32,
}

impl MessageLimits {
    pub(crate) const NONE: Self = Self { send_bytes: u32::MAX, write_bytes: u32::MAX };

    /// Older kernels' Soft-RoCE reports 8 MiB, and carries any length. A write can be split and a send
    /// cannot, so there only writes keep to the report.
    #[cfg_attr(not(any(test, feature = "rdma")), expect(dead_code, reason = "no device is opened"))]
    pub(crate) fn new(max_msg_sz: u32, is_soft_roce: bool) -> Self {
        match max_msg_sz {
            0 => Self::NONE,
            _ if is_soft_roce => Self { write_bytes: max_msg_sz, ..Self::NONE },
            _ => Self { send_bytes: max_msg_sz, write_bytes: max_msg_sz },
        }
    }
}

/// Who may write registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Writer {
    /// Our own NIC, for the receives that we post.
    Nic,
    /// A peer that has its key.
    Peer,
}

/// Registered bytes of ours.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(not(feature = "rdma"), expect(dead_code, reason = "only a NIC reads it"))]
pub(crate) struct RegisteredBytes {
    pub(crate) address: usize,
    pub(crate) len: u32,
    pub(crate) key: u32,
}

/// What to do with local bytes.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "rdma"), expect(dead_code, reason = "only a NIC reads it"))]
pub(crate) enum Verb {
    Send,
    /// The immediate, which is in host byte order here, uses up one of the peer's receives.
    Write {
        address: u64,
        key: u32,
        immediate: Option<u32>,
    },
}

/// A receive that has completed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Arrival {
    pub(crate) len: u32,
    /// In host byte order, if it came by a write.
    pub(crate) immediate: Option<u32>,
}
