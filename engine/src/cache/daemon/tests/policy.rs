//! What the index keeps when it is full, and its limits.

use std::ops::Range;

use super::key;
use crate::cache::arena::WriterId;
use crate::cache::daemon::index::CacheIndex;
use crate::cache::directory::KeyDigester;
use crate::cache::geometry::ArenaGeometry;
use crate::cache::limits::{MAX_ENTRIES, MAX_NAMESPACES};
use crate::cache::wire::{ChunkFormat, KeyList};
use crate::error::{ErrorKind, Result};
use crate::sys::random::mix;

const PAGE: usize = 4096;

/// A namespace and its chunks' size.
type Kind<'a> = (&'a str, usize);
const SMALL: Kind = ("small", PAGE);
const LARGE: Kind = ("large", 4 * PAGE);

/// An index alone, used as an engine uses it.
struct Engine(CacheIndex);

impl Engine {
    fn with_pages(pages: usize) -> Self {
        Self(CacheIndex::new(
            ArenaGeometry::for_capacity(pages * PAGE).unwrap(),
            KeyDigester::from_seed(1),
            MAX_ENTRIES,
            1,
        ))
    }

    fn try_store(&mut self, (namespace, chunk_bytes): Kind, numbers: Range<u64>, parent: Option<u64>) -> Result<()> {
        let (keys, format) = (Vec::from_iter(numbers.map(key)), ChunkFormat { chunk_bytes, digest: [0; 32] });
        let list = KeyList { namespace, format, keys: &keys };
        let reservation = self.0.reserve(list, parent.map(key), WriterId::DAEMON, usize::MAX)?;
        self.0.publish(reservation);
        self.0.changes.clear();
        Ok(())
    }

    /// Stores a chain in steps, as a long prompt is.
    fn store(&mut self, kind: Kind, chain: Range<u64>) {
        for start in chain.clone().step_by(8) {
            self.try_store(kind, start..chain.end.min(start + 8), (start > chain.start).then(|| start - 1)).unwrap();
        }
    }

    fn prefix_len(&self, (namespace, _): Kind, chain: Range<u64>) -> u64 {
        let number = self.0.namespaces.number(namespace);
        chain.take_while(|&at| number.is_some_and(|number| self.0.find(number, &key(at)).is_some())).count() as u64
    }

    /// Looks a chain up, loads what is there, and stores the rest. Gives the hits.
    fn request(&mut self, kind: Kind, chain: Range<u64>) -> u64 {
        let hits = self.prefix_len(kind, chain.clone());
        if hits > 0 {
            let (keys, format) = (
                Vec::from_iter((chain.start..chain.start + hits).map(key)),
                ChunkFormat { chunk_bytes: kind.1, digest: [0; 32] },
            );
            self.0.looked_up(kind.0, hits as u32, 0, keys.last().unwrap());
            let hold = self.0.hold(KeyList { namespace: kind.0, format, keys: &keys }).unwrap();
            self.0.release(hold);
        }
        self.store(kind, chain);
        hits
    }
}

#[test]
fn a_chain_goes_from_its_tail_to_its_head() {
    let mut engine = Engine::with_pages(64);
    engine.store(SMALL, 0..64);
    for evicted in 1..=64 {
        engine.store(SMALL, 100 + evicted..101 + evicted);
        assert_eq!(engine.prefix_len(SMALL, 0..64), 64 - evicted);
    }
}

#[test]
fn a_chain_that_is_longer_than_the_cache_keeps_its_head() {
    let mut engine = Engine::with_pages(64);
    engine.try_store(SMALL, 0..100, None).unwrap();
    assert_eq!((engine.prefix_len(SMALL, 0..100), engine.0.counts.errors), (64, 1));
    engine.store(SMALL, 1000..1200);
    assert_eq!(engine.prefix_len(SMALL, 1000..1200), 64);
}

#[test]
fn no_scan_flushes_what_is_used_often() {
    for (kind, chain_len) in [(SMALL, 1), (SMALL, 50), (SMALL, 10_000), (LARGE, 20), (LARGE, 10_000)] {
        let mut engine = Engine::with_pages(1024);
        let hot = || (0..20).map(|chain| chain * 20..chain * 20 + 20);
        for round in 0..3 {
            for chain in hot() {
                // Cold entries in between spread the hot ones over all extents.
                engine.store(SMALL, 1000 * (round + 1) + chain.start..1000 * (round + 1) + chain.end);
                engine.request(SMALL, chain);
            }
        }
        (10_000..20_000).step_by(chain_len).for_each(|start| _ = engine.request(kind, start..start + chain_len as u64));
        assert!(hot().all(|chain| engine.prefix_len(SMALL, chain) == 20), "{kind:?} in chains of {chain_len}");
    }
}

#[test]
fn what_was_used_often_gives_way_to_what_is_used_now() {
    for (kind, chain_len) in [(SMALL, 16), (SMALL, 768), (LARGE, 16)] {
        let mut engine = Engine::with_pages(1024);
        (0..4).for_each(|_| (0..64).for_each(|chain| _ = engine.request(SMALL, chain * 16..chain * 16 + 16)));
        let count = (768 * PAGE / kind.1) as u64;
        let mut pass = || {
            (5000..5000 + count)
                .step_by(chain_len)
                .map(|start| engine.request(kind, start..start + chain_len as u64))
                .sum::<u64>()
        };
        let hits = Vec::from_iter((0..6).map(|_| pass()));
        assert_eq!(hits[5], count, "{kind:?} in chains of {chain_len}: {hits:?}");
    }
}

/// Ended conversations were all used, and must not keep the newest turns of the others out.
#[test]
fn conversations_that_fit_hit_nearly_always() {
    let mut engine = Engine::with_pages(4096);
    // At 10 turns of 8 blocks, 48 conversations take half of the cache on average.
    let mut conversations = Vec::from_iter((0..48).map(|number| (number, 0)));
    let (mut hits, mut possible) = (0, 0);
    for step in 48..6000 {
        let (number, turns) = &mut conversations[mix(step) as usize % 48];
        hits += engine.request(SMALL, *number * 100..*number * 100 + (*turns + 1) * 8);
        possible += *turns * 8;
        (*number, *turns) = if *turns == 9 { (step, 0) } else { (*number, *turns + 1) };
    }
    println!("{hits} of {possible}");
    assert!(hits * 100 >= possible * 95, "{hits} of {possible}");
}

#[test]
fn only_namespaces_with_entries_count_against_their_limit() {
    let mut engine = Engine::with_pages(2 * MAX_NAMESPACES);
    engine.0.looked_up("only looked up", 0, 1, &key(0));
    (0..MAX_NAMESPACES).for_each(|number| engine.store((&number.to_string(), 1), 0..1));
    assert_eq!(engine.try_store(SMALL, 0..1, None).unwrap_err().kind(), ErrorKind::Full);
    engine.0.looked_up("only looked up", 0, 1, &key(0));
    engine.0.clear(Some("7"));
    engine.store(SMALL, 0..1);
    assert_eq!((engine.0.status().namespaces.len(), engine.0.status().misses), (MAX_NAMESPACES, 2));
}

#[test]
#[ignore = "takes 3 GB, and over a minute without --release"]
fn the_most_entries_fit_and_more_evict() {
    let mut engine = Engine::with_pages(2 * MAX_ENTRIES);
    (0..MAX_ENTRIES as u64 + 1024)
        .step_by(512)
        .for_each(|start| engine.try_store(SMALL, start..start + 512, None).unwrap());
    let memory = engine.0.status().memory;
    assert_eq!((memory.entries, memory.evictions, memory.errors), (MAX_ENTRIES as u64, 1024, 0));
}

#[test]
fn a_size_that_can_get_no_extent_evicts_nothing() {
    let mut engine = Engine::with_pages(64);
    engine.store(SMALL, 0..64);
    let (keys, format) = ([0, 16, 32, 48].map(key), ChunkFormat { chunk_bytes: PAGE, digest: [0; 32] });
    let one_in_each_extent = engine.0.hold(KeyList { namespace: SMALL.0, format, keys: &keys }).unwrap();
    engine.store(LARGE, 100..101);
    assert_eq!((engine.prefix_len(SMALL, 0..64), engine.prefix_len(LARGE, 100..101)), (64, 0));
    engine.0.release(one_in_each_extent);
    assert_eq!((engine.request(LARGE, 200..201), engine.prefix_len(LARGE, 200..201)), (0, 1));
}
