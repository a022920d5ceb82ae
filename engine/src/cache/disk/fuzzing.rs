//! The disk tier's index file, for [`crate::fuzzing`].

use super::format::{DiskRecord, FileHeader, HEADER_BYTES, RECORD_BYTES, mend_checksum, piece_checksum};
use super::index::{DiskIndex, IndexLoader};
use crate::cache::directory::{DirectoryWriter, KeyDigester};
use crate::cache::wire::ChunkFormat;
use crate::fuzzing::Target;

pub(crate) const TARGETS: &[Target] = &[Target { name: "cache-disk", samples: index_files, parse: load }];

const FILE_ID: u64 = 7;
const CAPACITY_BYTES: u64 = 1 << 16;

/// The chunks' checksums are real, so that the sample pins how they are made too.
fn index_files() -> Vec<Vec<u8>> {
    let format = ChunkFormat { chunk_bytes: 5000, digest: [9; 32] };
    let header = FileHeader { file_id: FILE_ID, namespace: "model".into(), format };
    let record = |key, parent: Option<u8>| {
        let record = DiskRecord { key: [key; 32], parent: parent.map(|key| [key; 32]), sequence: 3, chunk_checksum: 0 };
        let chunk_checksum = piece_checksum(header.chunk_seed(&record), usize::from(key) << 20, &[key; 5000]);
        DiskRecord { chunk_checksum, ..record }.encode(FILE_ID)
    };
    vec![[&header.encode()[..], &record(1, None), &[0; RECORD_BYTES], &record(2, Some(1))].concat()]
}

/// Loads the bytes as they are, and again with their checksums mended, since a fuzzer would never get past those.
fn load(bytes: &[u8]) -> bool {
    let mut mended = bytes.to_vec();
    if let Some((header, records)) = mended.split_at_mut_checked(HEADER_BYTES) {
        mend_checksum(header, 0);
        records.chunks_exact_mut(RECORD_BYTES).for_each(|record| mend_checksum(record, FILE_ID));
    }
    load_and_evict(&mended);
    load_and_evict(bytes)
}

/// Whatever was loaded, and however its parents are tangled, a new namespace can take the whole capacity.
fn load_and_evict(bytes: &[u8]) -> bool {
    let Ok(header) = FileHeader::decode(bytes, FILE_ID) else { return false };
    assert_eq!(FileHeader::decode(&header.encode(), FILE_ID).as_ref(), Ok(&header));
    let (digester, records) = (KeyDigester::from_seed(1), &bytes[HEADER_BYTES..]);
    let other_name = if &*header.namespace == "a" { "b" } else { "a" };
    let chunks_len = (records.len() as u64 * header.stride()) / RECORD_BYTES as u64;
    let mut loader = IndexLoader::new(DiskIndex::new(CAPACITY_BYTES, digester));
    assert!(loader.add(header, chunks_len, records));
    let (mut index, mut directory) = (loader.finish(), DirectoryWriter::new(digester).unwrap());
    index.list_all(&mut directory);

    let other = index.create(other_name, ChunkFormat { chunk_bytes: 1, digest: [0; 32] }).unwrap();
    let wanted = (0..CAPACITY_BYTES / (other.stride() + RECORD_BYTES as u64)).map(|key| ([key as u8; 32], None));
    for entry in index.reserve(other.file_id, wanted, &mut directory) {
        index.commit(entry.unwrap(), &mut directory);
    }
    index.take_compactions();
    assert_eq!(index.namespaces().count(), 1);
    true
}
