//! What `send` and `recv` say over a channel. Integers are little-endian.
//!
//! | From | Tag | Bytes |
//! |---|---|---|
//! | sender | [`OFFER`] | [`TransferHeader`] |
//! | receiver | [`ACCEPT`] | the same terms, with a piece size that suits both |
//! | sender | [`HEADER`] | the file's JSON header |
//! | sender | its offset in the file | each piece of each tensor, in the file's order |
//! | sender | [`COMMIT`] | none: the file did not change while it was read |
//! | receiver | [`DONE`] | none: the file is in place |
//! | either, at any point | [`FAILURE`] | the reason, as text |
//!
//! Every version keeps `OFFER`, `FAILURE` and the first eight bytes of the terms, so any two can
//! tell that they differ.

use anyhow::{Result, bail, ensure};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::file::MAX_HEADER_BYTES;

pub const FAILURE: u64 = u64::MAX;
pub const OFFER: u64 = u64::MAX - 1;
pub const ACCEPT: u64 = u64::MAX - 2;
pub const HEADER: u64 = u64::MAX - 3;
pub const COMMIT: u64 = u64::MAX - 4;
pub const DONE: u64 = u64::MAX - 5;

/// The limit of any message but the header and the pieces.
pub const MAX_CONTROL_BYTES: usize = 4096;

const MAGIC: [u8; 4] = *b"SPLF";
const VERSION: u32 = 1;

/// The sizes of one transfer.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct TransferHeader {
    magic: [u8; 4],
    version: U32,
    file_bytes: U64,
    header_bytes: U64,
    piece_bytes: U64,
}

impl TransferHeader {
    pub fn new(file_bytes: u64, header_bytes: usize, piece_bytes: usize) -> Self {
        Self {
            magic: MAGIC,
            version: VERSION.into(),
            file_bytes: file_bytes.into(),
            header_bytes: (header_bytes as u64).into(),
            piece_bytes: (piece_bytes as u64).into(),
        }
    }

    /// Checks a peer's terms, and lowers their piece size to this side's limit.
    pub fn decode(bytes: &[u8], max_piece_bytes: usize) -> Result<Self> {
        let Some((version, _)) = bytes.strip_prefix(&MAGIC).and_then(<[u8]>::split_first_chunk) else {
            bail!("the peer is not `spinlane send` or `spinlane recv`");
        };
        let version = u32::from_le_bytes(*version);
        ensure!(
            version == VERSION,
            "versions {version} and {VERSION} of the file-transfer protocol do not match; \
             run the same release of spinlane on both sides"
        );
        let Ok(terms) = Self::read_from_bytes(bytes) else { bail!("the peer's terms have the wrong length") };
        let header_bytes = terms.header_bytes.get();
        ensure!(
            header_bytes <= MAX_HEADER_BYTES,
            "the peer's header has {header_bytes} bytes, and the limit is {MAX_HEADER_BYTES}"
        );
        ensure!(terms.piece_bytes() > 0, "the peer asks for pieces of no bytes");
        Ok(Self::new(terms.file_bytes(), terms.header_bytes(), terms.piece_bytes().min(max_piece_bytes)))
    }

    pub fn file_bytes(&self) -> u64 {
        self.file_bytes.get()
    }

    pub fn header_bytes(&self) -> usize {
        self.header_bytes.get() as usize
    }

    /// A longer tensor is cut into pieces of this size.
    pub fn piece_bytes(&self) -> usize {
        self.piece_bytes.get() as usize
    }
}
