//! The headers of an arena that a client hands back, for [`crate::fuzzing`].
//!
//! They are mostly zeros, so the input lists the other words: each one's index in 4 bytes, and its value in 8. They are
//! laid over the headers of a new arena.

use std::os::fd::AsFd;

use super::memory::MemoryTier;
use super::ownership::OwnedArena;
use crate::cache::arena::{Arena, WriterId};
use crate::cache::directory::KeyDigester;
use crate::cache::geometry::ArenaGeometry;
use crate::cache::limits::{MAX_ENTRIES, MIN_CAPACITY_BYTES};
use crate::cache::wire::{ChunkFormat, Key, KeyList};

const KEYS: [Key; 3] = [[1; 32], [2; 32], [3; 32]];
/// The words of the arena's id, its file and its daemon, which differ each time.
const RANDOM_WORDS: [usize; 3] = [1, 4, 5];

fn new_arena() -> OwnedArena {
    OwnedArena::create(ArenaGeometry::for_capacity(MIN_CAPACITY_BYTES).unwrap(), None).unwrap()
}

fn new_tier(owned: OwnedArena) -> MemoryTier {
    MemoryTier::new(owned, KeyDigester::from_seed(1), MAX_ENTRIES).unwrap()
}

fn headers_bytes(owned: &OwnedArena) -> usize {
    rustix::fs::fstat(&owned.files.headers).unwrap().st_size as usize
}

fn list<'a>(namespace: &'a str, chunk_bytes: usize, keys: &'a [Key]) -> KeyList<'a> {
    KeyList { namespace, format: ChunkFormat { chunk_bytes, digest: [9; 32] }, keys }
}

/// Two entries, and a reservation.
pub(in crate::cache) fn arenas() -> Vec<Vec<u8>> {
    let (mut tier, writer) = (new_tier(new_arena()), WriterId { number: 5, process: 6 });
    let stored = tier.index.reserve(list("model", 5000, &KEYS[..2]), None, writer, usize::MAX).unwrap();
    tier.index.publish(stored);
    let _reserved = tier.index.reserve(list("model", 5000, &KEYS[2..]), None, writer, usize::MAX).unwrap();
    tier.apply();
    let mut bytes = vec![0; headers_bytes(&tier.owned)];
    rustix::io::pread(&tier.owned.files.headers, &mut bytes, 0).unwrap();
    let words = bytes.as_chunks::<8>().0.iter().enumerate();
    let listed = words.filter(|(index, word)| **word != [0; 8] && !RANDOM_WORDS.contains(index));
    vec![listed.flat_map(|(index, word)| [&(index as u32).to_le_bytes()[..], word].concat()).collect()]
}

/// Says whether the sample's entries are adopted. Whatever is, the tier must go on working.
pub(in crate::cache) fn parse_arena(bytes: &[u8]) -> bool {
    let owned = new_arena();
    let word_count = headers_bytes(&owned) / 8;
    for [a, b, c, d, word @ ..] in bytes.as_chunks::<12>().0 {
        let index = u32::from_le_bytes([*a, *b, *c, *d]) as usize % word_count;
        rustix::io::pwrite(owned.files.headers.as_fd(), word, index as u64 * 8).unwrap();
    }
    if !Arena::join(&owned.files).is_ok_and(|joined| joined.geometry() == owned.arena.geometry()) {
        return false;
    }
    let mut tier = new_tier(owned);
    let is_adopted = tier.index.hold(list("model", 5000, &KEYS[..2])).map(|hold| tier.index.release(hold)).is_ok();
    for (number, chunk_bytes) in (10..30).zip([1, 5000].into_iter().cycle()) {
        let (name, keys) = (chunk_bytes.to_string(), [[number; 32]]);
        let reserved = tier.index.reserve(list(&name, chunk_bytes, &keys), None, WriterId::DAEMON, usize::MAX);
        reserved.into_iter().for_each(|reservation| _ = tier.index.publish(reservation));
        tier.apply();
    }
    tier.clear(None);
    assert_eq!(tier.status().memory.used_bytes, 0);
    is_adopted
}
