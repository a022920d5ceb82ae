//! The table in which clients look keys up without asking the daemon.
//!
//! It holds a 64-bit digest of (namespace, key) for each entry of each tier, with open addressing and linear probing.
//! Only the daemon can write it. It is a hint, since it may change at any time: a hold compares whole keys.
//!
//! ```text
//! word:  0       1 to 4   5     512       1024      2048
//!        | magic | seeds | len | a table | a table | ...
//! ```
//!
//! The table of `len` words starts at word `len`. To grow, the daemon fills a longer table and then changes `len`, so
//! nobody maps anything again, and a reader in the old table gets a slightly old answer.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use spinlane_ring::fork::Fd;
use spinlane_ring::segment::Access;

use super::huge_pages::collapse;
use super::limits::{MAX_DISK_ENTRIES, MAX_ENTRIES};
use super::wire::Key;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{AtomicMemory, create_segment, join_segment};
use crate::sys::random;

/// Its last byte is the version, which covers the digests too.
const MAGIC: u64 = u64::from_le_bytes(*b"SPLCDIR\x01");
const SEEDS_WORD: usize = 1;
const LEN_WORD: usize = 5;
const MIN_LEN: usize = 512;
/// A table is at most half full.
const MAX_LEN: usize = (2 * (MAX_ENTRIES + MAX_DISK_ENTRIES)).next_power_of_two();
/// The file takes memory only where tables have been used.
const FILE_WORDS: usize = 2 * MAX_LEN;
/// No digest has this value.
const EMPTY: u64 = 0;
/// How many keys ahead of its probe a look-up fetches words from memory.
const LOOKAHEAD: usize = 32;
/// Most probes end within this many words, which may reach into the next cache line.
const USUAL_PROBES: usize = 4;

/// Makes digests. Its seeds are random, so that whoever chooses keys cannot make them collide.
#[derive(Clone, Copy, Debug)]
pub(super) struct KeyDigester([u64; 4]);

impl KeyDigester {
    pub(super) fn from_seed(seed: u64) -> Self {
        Self([1, 2, 3, 4].map(|index| random::mix(random::mix(seed).wrapping_add(index))))
    }

    /// The digester for the keys of one namespace.
    pub(super) fn namespace(self, name: &str) -> Self {
        Self::from_seed(name.as_bytes().chunks(32).fold(name.len() as u64, |state, part| {
            let mut padded = Key::default();
            padded[..part.len()].copy_from_slice(part);
            random::mix(state) ^ self.digest(&padded)
        }))
    }

    #[inline]
    pub(super) fn digest(&self, key: &Key) -> u64 {
        let fold = |a: u64, b: u64| {
            let product = u128::from(a) * u128::from(b);
            product as u64 ^ (product >> 64) as u64
        };
        let word = |index: usize| u64::from_le_bytes(key.as_chunks().0[index]) ^ self.0[index];
        random::mix(fold(word(0), word(1)).wrapping_add(fold(word(2), word(3)))).max(1)
    }
}

/// A client's view of the directory.
pub(super) struct Directory {
    memory: AtomicMemory,
    digester: KeyDigester,
}

impl Directory {
    pub(super) fn join(file: BorrowedFd<'_>) -> Result<Self> {
        let memory = AtomicMemory::shared(join_segment(file, FILE_WORDS * 8, Access::Read)?);
        let words = memory.view::<AtomicU64>(0, FILE_WORDS);
        // Relaxed: these never change, and the socket that brought the file ordered them.
        if words[0].load(Relaxed) != MAGIC {
            return Err(Error::fixed(ErrorKind::Incompatible, "the cache's directory is of another version"));
        }
        let digester = KeyDigester(std::array::from_fn(|index| words[SEEDS_WORD + index].load(Relaxed)));
        Ok(Self { memory, digester })
    }

    /// How many of the keys, from the first, are listed.
    pub(super) fn prefix_len(&self, namespace: &str, keys: &[Key]) -> usize {
        let (digester, table) = (self.digester.namespace(namespace), self.table());
        let fetch = |key: &Key| {
            let digest = digester.digest(key);
            for step in [0, USUAL_PROBES - 1] {
                prefetch(&table[(digest as usize).wrapping_add(step) & (table.len() - 1)]);
            }
            digest
        };
        let mut digests: [u64; LOOKAHEAD] = std::array::from_fn(|index| keys.get(index).map_or(EMPTY, fetch));
        for index in 0..keys.len() {
            let next = keys.get(index + LOOKAHEAD).map_or(EMPTY, fetch);
            let digest = std::mem::replace(&mut digests[index % LOOKAHEAD], next);
            // A removal may move a digest back past a probe, so a miss is looked for twice.
            if position(table, digest).is_none() && position(self.table(), digest).is_none() {
                return index;
            }
        }
        keys.len()
    }

    fn words(&self) -> &[AtomicU64] {
        self.memory.view(0, FILE_WORDS)
    }

    /// Its length is a power of two, whatever the daemon wrote.
    fn table(&self) -> &[AtomicU64] {
        // Only a relaxed load is sure to work on read-only memory. The fence pairs with the length's store.
        let len = (self.words()[LEN_WORD].load(Relaxed) as usize).clamp(MIN_LEN, MAX_LEN).next_power_of_two();
        fence(Acquire);
        &self.words()[len..2 * len]
    }
}

#[inline]
fn prefetch(word: &AtomicU64) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it changes nothing.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(word.as_ptr().cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    std::hint::black_box(word.load(Relaxed));
}

/// The places where a digest may lie, in order. They end even in a table with no empty word.
#[inline]
fn probes(table: &[AtomicU64], digest: u64) -> impl Iterator<Item = usize> {
    let mask = table.len() - 1;
    (0..table.len()).map(move |step| (digest as usize).wrapping_add(step) & mask)
}

#[inline]
fn position(table: &[AtomicU64], digest: u64) -> Option<usize> {
    for place in probes(table, digest) {
        match table[place].load(Relaxed) {
            EMPTY => break,
            found if found == digest => return Some(place),
            _ => {}
        }
    }
    None
}

fn place(table: &[AtomicU64], digest: u64) {
    let empty = probes(table, digest).find(|&place| table[place].load(Relaxed) == EMPTY);
    table[empty.expect("the tiers' limits keep the table half empty")].store(digest, Relaxed);
}

/// The daemon's side. A digest is listed as often as it was inserted, so that the tiers need not know of each other.
pub(super) struct DirectoryWriter {
    directory: Directory,
    file: Fd,
    count: usize,
}

impl DirectoryWriter {
    pub(super) fn new(digester: KeyDigester) -> Result<Self> {
        let (segment, file) = create_segment("spinlane-cache-directory", FILE_WORDS * 8, Access::Read)?;
        let directory = Directory { memory: AtomicMemory::shared(segment), digester };
        let words = directory.words();
        words[SEEDS_WORD..].iter().zip(digester.0).for_each(|(word, seed)| word.store(seed, Relaxed));
        words[LEN_WORD].store(MIN_LEN as u64, Relaxed);
        words[0].store(MAGIC, Release);
        Ok(Self { directory, file, count: 0 })
    }

    pub(super) fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// Makes room for this many more digests in one step.
    pub(super) fn reserve(&mut self, additional: usize) {
        let (old, len) = (self.directory.table(), (2 * (self.count + additional)).next_power_of_two().min(MAX_LEN));
        if len > old.len() {
            let new = &self.directory.words()[len..2 * len];
            // SAFETY: the table is inside the mapping. In small pages, most probes of a large one would miss the TLB.
            unsafe { collapse(new.as_ptr().cast_mut().cast(), size_of_val(new)) };
            let digests = old.iter().map(|word| word.load(Relaxed)).filter(|&digest| digest != EMPTY);
            digests.for_each(|digest| place(new, digest));
            self.directory.words()[LEN_WORD].store(len as u64, Release);
        }
    }

    pub(super) fn insert(&mut self, digest: u64) {
        self.reserve(1);
        place(self.directory.table(), digest);
        self.count += 1;
    }

    /// Moves later digests back into the gap, so that probes stay short however many entries have come and gone.
    pub(super) fn remove(&mut self, digest: u64) {
        let table = self.directory.table();
        let (Some(mut gap), mask) = (position(table, digest), table.len() - 1) else { return };
        for next in probes(table, gap as u64).skip(1) {
            let later = table[next].load(Relaxed);
            if later == EMPTY {
                break;
            }
            if next.wrapping_sub(later as usize) & mask >= next.wrapping_sub(gap) & mask {
                // Release: a reader that sees a digest's old place overwritten finds it in its new one.
                table[gap].store(later, Release);
                gap = next;
            }
        }
        table[gap].store(EMPTY, Release);
        self.count -= 1;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn key(number: u64, at: usize) -> Key {
        let mut key = Key::default();
        key[at..at + 8].copy_from_slice(&number.to_le_bytes());
        key
    }

    #[test]
    fn a_reader_sees_what_was_inserted_more_often_than_removed() {
        let digester = KeyDigester::from_seed(1);
        let mut writer = DirectoryWriter::new(digester).unwrap();
        let reader = Directory::join(writer.file()).unwrap();
        let keys = Vec::from_iter((0..3000).map(|number| key(number, 0)));
        let mut counts = vec![0; keys.len()];
        for random in (0..20_000).map(random::mix) {
            let index = random as usize % keys.len();
            let digest = digester.namespace("a").digest(&keys[index]);
            if random >> 63 == 0 && counts[index] < 2 {
                counts[index] += 1;
                writer.insert(digest);
            } else if counts[index] > 0 {
                counts[index] -= 1;
                writer.remove(digest);
            }
            let start = (random >> 20) as usize % keys.len();
            let listed = counts[start..].iter().take_while(|&&count| count > 0).count();
            assert_eq!((reader.prefix_len("a", &keys[start..]), reader.prefix_len("b", &keys[start..])), (listed, 0));
        }
        keys.iter().for_each(|key| writer.insert(digester.namespace("b").digest(key)));
        assert_eq!(reader.prefix_len("b", &keys), keys.len());
    }

    #[test]
    fn keys_and_names_that_are_much_alike_have_different_digests() {
        let names = [
            "a",
            "a\0",
            "b",
            &"a".repeat(64),
            &("a".repeat(32) + &"b".repeat(32)),
            &("b".repeat(32) + &"a".repeat(32)),
        ];
        let digesters = names.map(|name| KeyDigester::from_seed(2).namespace(name));
        let keys =
            Vec::from_iter([0, 8, 16, 24].into_iter().flat_map(|at| (1..5000).map(move |number| key(number, at))));
        let digests = digesters.iter().flat_map(|digester| keys.iter().map(|key| digester.digest(key)));
        assert_eq!(HashSet::<u64>::from_iter(digests).len(), names.len() * keys.len());
    }
}
