//! Every byte that the disk tier stores. Version 1 is permanent, and its numbers are little-endian.
//!
//! A namespace has two files, which a random id names.
//!
//! ```text
//! ID.index    | header, 512 bytes | record of slot 0, 88 bytes | record of slot 1 | ...
//! ID.chunks   | chunk of slot 0, padded with zeros to a multiple of 4 KiB | chunk of slot 1 | ...
//! ```
//!
//! Nothing depends on the order in which writes reach the disk. A chunk's checksum covers the header, the key, the
//! parent and the bytes, so a record beside any other chunk is a miss.

use twox_hash::XxHash3_64;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::cache::wire::{ChunkFormat, Key};

const MAGIC: [u8; 8] = *b"SPLNDISK";
const VERSION: u32 = 1;
/// Direct I/O needs offsets and lengths that are multiples of this.
const ALIGNMENT_BYTES: usize = 4096;
/// The format's own limit, which is above the daemon's.
const MAX_CHUNK_BYTES: u64 = 1 << 31;

pub(super) const HEADER_BYTES: usize = size_of::<HeaderBytes>();
pub(super) const RECORD_BYTES: usize = size_of::<RecordBytes>();
/// A chunk's checksum is the wrapping sum of those of its pieces, so that threads can share a large chunk.
pub(super) const PIECE_BYTES: usize = 1 << 20;

/// Later versions keep the magic, the version and the checksum where they are. That tells their files from damage.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct HeaderBytes {
    magic: [u8; 8],
    version: U32,
    name_len: U32,
    file_id: U64,
    chunk_bytes: U64,
    format: [u8; 32],
    name: [u8; 440],
    checksum: U64,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RecordBytes {
    key: Key,
    /// The key itself, for the head of a chain.
    parent: Key,
    sequence: U64,
    chunk_checksum: U64,
    checksum: U64,
}

/// The checksum of a header or a record, which is its last word.
fn checksum_of(bytes: &[u8], seed: u64) -> u64 {
    XxHash3_64::oneshot_with_seed(seed, &bytes[..bytes.len() - 8])
}

/// Writes the last word of a header, or of a record of this file.
#[cfg(any(test, fuzzing))]
pub(super) fn mend_checksum(bytes: &mut [u8], seed: u64) {
    let checksum = checksum_of(bytes, seed).to_le_bytes();
    bytes.last_chunk_mut().into_iter().for_each(|word| *word = checksum);
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct FileHeader {
    pub(super) file_id: u64,
    pub(super) namespace: Box<str>,
    pub(super) format: ChunkFormat,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum BadHeader {
    Damaged,
    Newer { version: u32 },
}

impl FileHeader {
    pub(super) fn encode(&self) -> [u8; HEADER_BYTES] {
        let (mut header, name) = (HeaderBytes::new_zeroed(), self.namespace.as_bytes());
        (header.magic, header.version, header.file_id) = (MAGIC, VERSION.into(), self.file_id.into());
        (header.chunk_bytes, header.format) = ((self.format.chunk_bytes as u64).into(), self.format.digest);
        header.name_len = (name.len() as u32).into();
        header.name[..name.len()].copy_from_slice(name);
        header.checksum = checksum_of(header.as_bytes(), 0).into();
        zerocopy::transmute!(header)
    }

    /// Reads the start of the index file that has this id in its name.
    pub(super) fn decode(bytes: &[u8], file_id: u64) -> Result<Self, BadHeader> {
        let (header, _) = HeaderBytes::ref_from_prefix(bytes).map_err(|_| BadHeader::Damaged)?;
        if header.magic != MAGIC || header.checksum != checksum_of(header.as_bytes(), 0) {
            return Err(BadHeader::Damaged);
        }
        if header.version > VERSION {
            return Err(BadHeader::Newer { version: header.version.get() });
        }
        let name = header.name.get(..header.name_len.get() as usize).and_then(|name| str::from_utf8(name).ok());
        let name = name.filter(|name| (1..=255).contains(&name.len())).ok_or(BadHeader::Damaged)?;
        let chunk_bytes = header.chunk_bytes.get();
        if header.version != VERSION || header.file_id != file_id || !(1..=MAX_CHUNK_BYTES).contains(&chunk_bytes) {
            return Err(BadHeader::Damaged);
        }
        let format = ChunkFormat { chunk_bytes: chunk_bytes as usize, digest: header.format };
        Ok(Self { file_id, namespace: name.into(), format })
    }

    pub(super) fn stride(&self) -> u64 {
        self.format.chunk_bytes.next_multiple_of(ALIGNMENT_BYTES) as u64
    }

    pub(super) fn chunk_offset(&self, slot: u32) -> u64 {
        u64::from(slot) * self.stride()
    }

    /// What ties the checksums of a chunk's pieces to its entry.
    pub(super) fn chunk_seed(&self, record: &DiskRecord) -> u64 {
        XxHash3_64::oneshot(&[&self.encode()[..], &record.key, &record.parent.unwrap_or(record.key)].concat())
    }
}

pub(super) fn piece_checksum(chunk_seed: u64, offset_in_chunk: usize, piece: &[u8]) -> u64 {
    XxHash3_64::oneshot_with_seed(chunk_seed.wrapping_add(offset_in_chunk as u64), piece)
}

pub(super) fn record_offset(slot: u32) -> u64 {
    HEADER_BYTES as u64 + u64::from(slot) * RECORD_BYTES as u64
}

/// What a slot holds. A free slot's record is zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct DiskRecord {
    pub(super) key: Key,
    pub(super) parent: Option<Key>,
    /// It rises with each entry that is written to the folder, and orders eviction after a restart.
    pub(super) sequence: u64,
    pub(super) chunk_checksum: u64,
}

impl DiskRecord {
    pub(super) fn encode(&self, file_id: u64) -> [u8; RECORD_BYTES] {
        let mut record = RecordBytes {
            key: self.key,
            parent: self.parent.unwrap_or(self.key),
            sequence: self.sequence.into(),
            chunk_checksum: self.chunk_checksum.into(),
            checksum: U64::ZERO,
        };
        record.checksum = checksum_of(record.as_bytes(), file_id).into();
        zerocopy::transmute!(record)
    }

    /// None for a free slot, and for damage.
    pub(super) fn decode(bytes: &[u8; RECORD_BYTES], file_id: u64) -> Option<Self> {
        let record: &RecordBytes = zerocopy::transmute_ref!(bytes);
        (record.checksum == checksum_of(bytes, file_id)).then(|| Self {
            key: record.key,
            parent: (record.parent != record.key).then_some(record.parent),
            sequence: record.sequence.get(),
            chunk_checksum: record.chunk_checksum.get(),
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FileKind {
    Index,
    Chunks,
}

impl FileKind {
    pub(super) fn name(self, file_id: u64) -> String {
        match self {
            Self::Index => format!("{file_id:016x}.index"),
            Self::Chunks => format!("{file_id:016x}.chunks"),
        }
    }

    /// None for a name that we would not have given.
    pub(super) fn parse(name: &str) -> Option<(Self, u64)> {
        let file_id = u64::from_str_radix(name.split_once('.')?.0, 16).ok()?;
        [Self::Index, Self::Chunks].into_iter().find(|kind| kind.name(file_id) == name).map(|kind| (kind, file_id))
    }
}
