//! The small values by which callers name endpoints, peers and paths.

use std::fmt;
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering};

use super::limits::MAX_ADDRESSES;

/// In place of a link's index, an address's handle has this plus its place in the endpoint's table.
const FIRST_ADDRESS: u16 = 0xc000;

/// A number that no other handle in this process has had, so that an old handle, or one from
/// another lane, names nothing.
fn unique(low_bits: u32) -> NonZeroU64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NonZeroU64::new(NEXT.fetch_add(1, Ordering::Relaxed) << 24 | u64::from(low_bits)).unwrap_or(NonZeroU64::MAX)
}

macro_rules! handle {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(NonZeroU64);

        impl $name {
            /// The handle as a number, which is never zero.
            #[inline]
            pub fn to_raw(self) -> u64 {
                self.0.get()
            }

            /// Undoes `to_raw`. A made-up number gives a handle that names nothing.
            #[inline]
            pub fn from_raw(raw: u64) -> Option<Self> {
                NonZeroU64::new(raw).map(Self)
            }

            #[inline]
            pub(crate) fn endpoint_index(self) -> u8 {
                (self.0.get() >> 16) as u8
            }
        }
    };
}

handle! {
    /// A lane's listening address, with its pool and its peers.
    Endpoint
}

handle! {
    /// One connection of an endpoint. A peer that connects again gets a new handle.
    ///
    /// One from [`peer_at`](crate::Lane::peer_at) stands for an address instead, and outlasts its connections.
    Peer
}

impl Endpoint {
    pub(crate) fn new(endpoint_index: u8) -> Self {
        Self(unique(u32::from(endpoint_index) << 16))
    }
}

impl Peer {
    pub(crate) fn new(endpoint_index: u8, link: u16) -> Self {
        Self(unique(u32::from(endpoint_index) << 16 | u32::from(link)))
    }

    #[inline]
    pub(crate) fn link(self) -> u16 {
        self.0.get() as u16
    }

    pub(crate) fn for_address(endpoint_index: u8, address_index: u16) -> Self {
        Self::new(endpoint_index, FIRST_ADDRESS + address_index)
    }

    /// None if the handle is a connection's.
    #[inline]
    pub(crate) fn address_index(self) -> Option<u16> {
        self.link().checked_sub(FIRST_ADDRESS).filter(|&index| usize::from(index) < MAX_ADDRESSES)
    }
}

/// Whom a receive listens to. It converts from a [`Peer`] and from an [`Endpoint`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sender {
    /// This peer. The receive fails if the peer leaves.
    Peer(Peer),
    /// Whichever peer of this endpoint has a message, taking turns. The receive outlasts peers.
    Any(Endpoint),
}

impl From<Peer> for Sender {
    #[inline]
    fn from(peer: Peer) -> Self {
        Self::Peer(peer)
    }
}

impl From<Endpoint> for Sender {
    #[inline]
    fn from(endpoint: Endpoint) -> Self {
        Self::Any(endpoint)
    }
}

/// How a message travels. The numbers are the C API's and never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum Path {
    /// Inside the channel's ring.
    Inline = 1,
    /// Through the sender's pool of host memory, which is pinned when a GPU takes part.
    HostSlot = 2,
    /// Through the sender's pool of GPU memory.
    DeviceSlot = 3,
    /// Read where the sender's buffer lies.
    InPlace = 4,
    /// By the GPU's copy engines, which take no SM.
    CopyEngine = 5,
    /// By the gather kernel.
    Kernel = 6,
    /// By the CPU, within host memory.
    Cpu = 7,
    /// Between plain host memory and the GPU, through pinned buffers.
    Staged = 8,
    /// By NIXL, straight from or into this side's registered memory.
    Nixl = 9,
    /// By NIXL, with a copy on this side: through a pool or a staging buffer.
    NixlStaged = 10,
    /// A call over TCP. One over shared memory takes `HostSlot`.
    RpcTcp = 11,
    /// A call over RDMA whose reply is written straight into its ranges.
    RpcRdma = 12,
    /// A call over RDMA whose reply is copied to ranges that are not registered, or on a GPU.
    RpcRdmaStaged = 13,
    /// A pull in one copy, out of the owner's cache, which the reader has mapped.
    Direct = 14,
}

/// In the order of their numbers.
const PATHS: &[(Path, &str)] = &[
    (Path::Inline, "inline"),
    (Path::HostSlot, "host-slot"),
    (Path::DeviceSlot, "device-slot"),
    (Path::InPlace, "in-place"),
    (Path::CopyEngine, "copy-engine"),
    (Path::Kernel, "kernel"),
    (Path::Cpu, "cpu"),
    (Path::Staged, "staged"),
    (Path::Nixl, "nixl"),
    (Path::NixlStaged, "nixl-staged"),
    (Path::RpcTcp, "rpc-tcp"),
    (Path::RpcRdma, "rpc-rdma"),
    (Path::RpcRdmaStaged, "rpc-rdma-staged"),
    (Path::Direct, "direct"),
];

impl Path {
    /// The path that has this number.
    #[inline]
    pub fn from_code(code: u32) -> Option<Self> {
        PATHS.get((code as usize).wrapping_sub(1)).map(|&(path, _)| path)
    }

    /// The path's number, which is never zero.
    #[inline]
    pub fn code(self) -> u32 {
        self as u32
    }
}

impl fmt::Display for Path {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(PATHS[*self as usize - 1].1)
    }
}
