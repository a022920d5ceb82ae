//! What the control threads of two endpoints say over their socket. Integers are little-endian.
//!
//! ```text
//! 0      4         6      8                          56         72
//! | SPLN | version | kind | six 64-bit words, or zero | GPU UUID |
//! ```
//!
//! An `ExportPart` that has an IPC handle goes on with its 64 bytes.
//!
//! The connector says `Hello`, the listener answers `Hello` or `Refusal`, and then each says
//! `Ready`. Every version keeps the first six bytes, so any two can tell that they differ.

use arrayvec::ArrayVec;
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::features::Features;
use crate::error::{Error, ErrorKind, Result};
use crate::ops::limits::{INTERNAL_OPERATIONS, MAX_OPERATIONS};
use crate::relay::limits::{MAX_POOL_BYTES, MIN_POOL_BYTES};
use crate::sys::cuda::{IpcHandle, Uuid};

const MAGIC: [u8; 4] = *b"SPLN";
/// Covers the layouts of shared memory too.
const VERSION: u16 = 1;
pub(crate) const MAX_PACKET_BYTES: usize = size_of::<PacketFields>() + size_of::<IpcHandle>();

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct PacketFields {
    magic: [u8; 4],
    version: U16,
    kind: U16,
    words: [U64; 6],
    gpu: Uuid,
}

/// What an endpoint tells a peer about itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct EndpointProfile {
    /// Random, and new each time that the endpoint is opened.
    pub(crate) incarnation: u64,
    /// How many descriptors and claims it has.
    pub(crate) slots: usize,
    pub(crate) pool_bytes: usize,
    /// Zero without a device pool.
    pub(crate) device_pool_bytes: usize,
    pub(crate) quota_percent: usize,
    pub(crate) gpu: Uuid,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Packet {
    /// With the descriptors, the claims, the pool and any device pool, and from the connector the
    /// wake socket. `claimant` is the number under which the receiver claims the sender's parcels.
    Hello {
        profile: EndpointProfile,
        claimant: u16,
    },
    /// With the sender's link segment.
    Ready {
        reads_device_pool: bool,
        features: Features,
    },
    Refusal(ErrorKind),
    /// Asks for a region that a parcel lies in.
    WantRegion {
        id: u64,
    },
    /// With the region, unless its length is zero: then it is gone.
    Region {
        id: u64,
        len: usize,
        gpu: Option<Uuid>,
    },
    /// The owner has freed the region, so the reader should unmap it.
    ForgetRegion {
        id: u64,
    },
    /// Answers `WantRegion` for a cache on a GPU. Only a peer with the feature `LEASE_STREAM` hears of those.
    ExportPart(ExportPart),
}

/// The next part of an export. It has either an IPC handle, and is the whole, or comes with a descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ExportPart {
    pub(crate) id: u64,
    pub(crate) total_len: usize,
    pub(crate) len: usize,
    pub(crate) is_last: bool,
    pub(crate) gpu: Uuid,
    pub(crate) ipc_handle: Option<IpcHandle>,
}

pub(crate) fn malformed(what: &'static str) -> Error {
    Error::new(ErrorKind::Protocol, format!("{}: {what}", ErrorKind::Protocol))
}

impl Packet {
    pub(crate) fn encode(&self) -> ArrayVec<u8, MAX_PACKET_BYTES> {
        let (kind, words, gpu): (u16, &[u64], _) = match *self {
            Self::Hello { profile, claimant } => (
                1,
                &[
                    profile.incarnation,
                    profile.slots as u64,
                    profile.pool_bytes as u64,
                    profile.device_pool_bytes as u64,
                    profile.quota_percent as u64,
                    claimant.into(),
                ],
                Some(profile.gpu),
            ),
            Self::Ready { reads_device_pool, features } => (2, &[reads_device_pool.into(), features.0], None),
            Self::Refusal(reason) => (3, &[reason.code() as u64], None),
            Self::WantRegion { id } => (4, &[id], None),
            Self::Region { id, len, gpu } => (5, &[id, len as u64, gpu.is_some().into()], gpu),
            Self::ForgetRegion { id } => (6, &[id], None),
            Self::ExportPart(part) => {
                (7, &[part.id, part.total_len as u64, part.len as u64, part.is_last.into()], Some(part.gpu))
            }
        };
        let words = std::array::from_fn(|index| words.get(index).copied().unwrap_or(0).into());
        let (version, kind, gpu) = (VERSION.into(), kind.into(), gpu.unwrap_or_default());
        let handle = if let Self::ExportPart(part) = self { part.ipc_handle } else { None };
        let fields = PacketFields { magic: MAGIC, version, kind, words, gpu };
        fields.as_bytes().iter().copied().chain(handle.into_iter().flatten()).collect()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let Some((&[low, high], _)) = bytes.strip_prefix(&MAGIC).and_then(<[u8]>::split_first_chunk) else {
            return Err(malformed("it is not a spinlane endpoint"));
        };
        let version = u16::from_le_bytes([low, high]);
        if version != VERSION {
            let text = format!("the peer speaks version {version} of the protocol, and this side version {VERSION}");
            return Err(Error::new(ErrorKind::Incompatible, text + "; run the same release of spinlane on both"));
        }
        let (fields, tail) = PacketFields::read_from_prefix(bytes)
            .ok()
            .filter(|(fields, tail)| tail.is_empty() || (fields.kind == 7 && tail.len() == size_of::<IpcHandle>()))
            .ok_or_else(|| malformed("a packet has the wrong length"))?;
        let words = fields.words.map(U64::get);
        let within = |index: usize, low: usize, high: usize| {
            let value = usize::try_from(words[index]).ok().filter(|value| (low..=high).contains(value));
            value.ok_or_else(|| malformed("a number in a packet is out of range"))
        };
        Ok(match fields.kind.get() {
            1 => Self::Hello {
                profile: EndpointProfile {
                    incarnation: words[0],
                    slots: within(1, 1, MAX_OPERATIONS + INTERNAL_OPERATIONS)?,
                    pool_bytes: within(2, MIN_POOL_BYTES, MAX_POOL_BYTES)?,
                    device_pool_bytes: within(3, 0, MAX_POOL_BYTES)?,
                    quota_percent: within(4, 1, 100)?,
                    gpu: fields.gpu,
                },
                claimant: within(5, 1, u16::MAX.into())? as u16,
            },
            2 => Self::Ready { reads_device_pool: within(0, 0, 1)? == 1, features: Features(words[1]) },
            3 => Self::Refusal(ErrorKind::from_code(within(0, 1, 255)? as i32).unwrap_or(ErrorKind::Unreachable)),
            4 => Self::WantRegion { id: words[0] },
            5 => Self::Region {
                id: words[0],
                len: within(1, 0, MAX_POOL_BYTES)?,
                gpu: (within(2, 0, 1)? == 1).then_some(fields.gpu),
            },
            6 => Self::ForgetRegion { id: words[0] },
            7 => Self::ExportPart(ExportPart {
                id: words[0],
                total_len: within(1, 1, MAX_POOL_BYTES)?,
                len: within(2, 1, MAX_POOL_BYTES)?,
                is_last: within(3, 0, 1)? == 1,
                gpu: fields.gpu,
                ipc_handle: tail.try_into().ok(),
            }),
            _ => return Err(malformed("a packet is of no known kind")),
        })
    }
}
