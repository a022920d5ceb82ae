//! The name of a put, for any control plane to carry. Integers are little-endian.
//!
//! ```text
//! 0      4         6      8       16           24      32    40      48      56
//! | SPLT | version | slot | owner | generation | nonce | len | place | check | address ...
//! ```
//!
//! `owner` is the incarnation of the endpoint at `address`. `check` covers every other byte, so a
//! damaged ticket is refused at once rather than waited for. `place` is 0, or where the whole
//! message lies in the owner's registered memory, which saves a reader on another host a question.

use std::fmt;

use spinlane_ring::parcel::ParcelId;
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Span;
use crate::ops::TicketFacts;
use crate::ops::limits::MAX_ADDRESS_BYTES;
use crate::sys::random::mix;

const MAGIC: [u8; 4] = *b"SPLT";
const VERSION: u16 = 1;
const HEAD_BYTES: usize = 56;

#[derive(Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct TicketFields {
    magic: [u8; 4],
    version: U16,
    slot: U16,
    owner: U64,
    generation: U64,
    nonce: U64,
    len: U64,
    place: U64,
    check: U64,
    /// Padded with zeros to whole words.
    address: [u8; MAX_ADDRESS_BYTES.next_multiple_of(8)],
}

/// Lets one reader, in any process that reaches its owner, get the message of one put.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ticket {
    fields: TicketFields,
    address_len: u8,
}

impl Ticket {
    /// No ticket is longer than this, in this release or a later one.
    pub const MAX_BYTES: usize = 512;

    /// A ticket for nothing yet, which `issue` fills in.
    pub(crate) fn blank(owner: u64, address: &Address) -> Self {
        let mut fields: TicketFields = zerocopy::FromZeros::new_zeroed();
        (fields.magic, fields.version, fields.owner) = (MAGIC, VERSION.into(), owner.into());
        let address = address.as_str().as_bytes();
        fields.address[..address.len()].copy_from_slice(address);
        Self { fields, address_len: address.len() as u8 }
    }

    #[inline]
    pub(crate) fn issue(&self, parcel: ParcelId, len: usize) -> Self {
        let mut ticket = *self;
        let fields = &mut ticket.fields;
        (fields.slot, fields.generation) = (parcel.slot.into(), parcel.generation.into());
        (fields.nonce, fields.len) = (parcel.nonce.into(), (len as u64).into());
        ticket.fields.check = ticket.checksum().into();
        ticket
    }

    pub(crate) fn set_place(&mut self, address: usize) {
        self.fields.place = (address as u64).into();
        self.fields.check = self.checksum().into();
    }

    /// Reads what [`as_bytes`](Self::as_bytes) gave.
    #[inline]
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        if bytes.len() <= HEAD_BYTES || bytes[..4] != MAGIC {
            return Err(Error::fixed(ErrorKind::InvalidArgument, "the bytes are not a ticket, or only part of one"));
        }
        if bytes[4..6] != VERSION.to_le_bytes() {
            return Err(Error::fixed(ErrorKind::Incompatible, "the ticket is from another version of spinlane"));
        }
        let damaged = || Error::fixed(ErrorKind::InvalidArgument, "the ticket is damaged");
        if bytes.len() > HEAD_BYTES + MAX_ADDRESS_BYTES {
            return Err(damaged());
        }
        let mut ticket =
            Self { fields: zerocopy::FromZeros::new_zeroed(), address_len: (bytes.len() - HEAD_BYTES) as u8 };
        ticket.fields.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
        let is_whole = ticket.fields.check == ticket.checksum() && (1..1 << 63).contains(&ticket.parcel().generation);
        if is_whole { Ok(ticket) } else { Err(damaged()) }
    }

    /// The bytes to send to a reader: 56, and the length of the owner's address.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.fields.as_bytes()[..HEAD_BYTES + usize::from(self.address_len)]
    }

    /// The length of the message, which is how much room a get needs.
    #[inline]
    pub fn message_len(&self) -> usize {
        self.fields.len.get() as usize
    }

    /// What a get needs to know.
    #[inline]
    pub(crate) fn facts(&self) -> TicketFacts {
        let whole_at = Span { address: self.fields.place.get() as usize, len: self.message_len(), on_gpu: false };
        TicketFacts {
            address: self.address().try_into().expect("the length of a ticket's address has been checked"),
            owner: self.owner(),
            parcel: self.parcel(),
            whole_at: (whole_at.address != 0).then_some(whole_at),
        }
    }

    #[inline]
    pub(crate) fn owner(&self) -> u64 {
        self.fields.owner.get()
    }

    #[inline]
    pub(crate) fn parcel(&self) -> ParcelId {
        ParcelId {
            slot: self.fields.slot.get(),
            generation: self.fields.generation.get(),
            nonce: self.fields.nonce.get(),
        }
    }

    /// Not yet checked: it is parsed only when there is no connection to the owner.
    #[inline]
    fn address(&self) -> &[u8] {
        &self.fields.address[..usize::from(self.address_len)]
    }

    #[inline]
    fn checksum(&self) -> u64 {
        let head = &self.fields.as_bytes()[..HEAD_BYTES - 8];
        let address = &self.fields.address[..usize::from(self.address_len).next_multiple_of(8)];
        // Each step is one to one, so a change within any one word changes the sum.
        let add = |sum: u64, word: &[u8; 8]| {
            (sum ^ u64::from_le_bytes(*word)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
        };
        mix(address.as_chunks().0.iter().fold(head.as_chunks().0.iter().fold(self.address_len.into(), add), add))
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Ticket")
            .field("address", &String::from_utf8_lossy(self.address()))
            .field("generation", &self.parcel().generation)
            .field("message_len", &self.message_len())
            .finish_non_exhaustive()
    }
}
