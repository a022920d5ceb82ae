//! A seeded model test of the index, over a real arena and directory.
//!
//! Writers and readers of several chunk sizes reserve, publish, hold, release and die, and namespaces are cleared. The
//! daemon dies too, between any two of its changes, and its successor adopts the arena. After each step, all that the
//! arena's headers say is checked against the chunks, the index, the directory and the model.
//!
//! `SPINLANE_SEEDS=0..100000` runs more seeds.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::AsFd;

use super::{key, number_of};
use crate::cache::arena::{ArenaFiles, SlotContents, WriterId};
use crate::cache::daemon::index::{IndexChange, SlotHold, SlotReservation};
use crate::cache::daemon::memory::MemoryTier;
use crate::cache::daemon::ownership::OwnedArena;
use crate::cache::daemon::writers::WriterProcess;
use crate::cache::directory::{Directory, KeyDigester};
use crate::cache::geometry::{ALIGNMENT_BYTES, ArenaGeometry, SlotId};
use crate::cache::wire::{ChunkFormat, Key, KeyList, NO_ROOM, PRESENT};
use crate::error::ErrorKind;
use crate::memory::reopen;
use crate::sys::random::mix;

const NAMESPACES: [(&str, usize); 4] = [("small", 100), ("odd", 9000), ("large", 20 << 10), ("tangled", 4096)];
/// Its chains take keys in any order, so that parents form circles. The others' keys form a tree.
const TANGLED: usize = 3;
const KEYS: u64 = 64;

/// A namespace's place in [`NAMESPACES`], and a key's number.
type Name = (usize, u64);

struct Writing {
    reservation: SlotReservation,
    writer: u64,
    namespace: usize,
    keys: Vec<Key>,
    was_cleared: bool,
}

struct Reading {
    hold: SlotHold,
    namespace: usize,
    was_cleared: bool,
}

struct Model {
    random: u64,
    max_entries: usize,
    /// None only while the daemon is dead.
    tier: Option<(MemoryTier, Directory)>,
    writing: Vec<Writing>,
    reading: Vec<Reading>,
    /// The slots of writers that have lost their connection, and still write.
    departed: BTreeMap<u64, Vec<SlotId>>,
    last_writer: u64,
    /// What has been published and not cleared since.
    stored: BTreeSet<Name>,
    /// What the last check found.
    entries: BTreeSet<Name>,
    events: BTreeMap<&'static str, u64>,
}

fn list(namespace: usize, keys: &[Key]) -> KeyList<'_> {
    let (namespace, chunk_bytes) = NAMESPACES[namespace];
    KeyList { namespace, format: ChunkFormat { chunk_bytes, digest: [1; 32] }, keys }
}

fn stamp((namespace, number): Name) -> u64 {
    mix(number << 8 | namespace as u64) | 1
}

fn parent_in_tree(number: u64) -> Option<u64> {
    (number >= 4).then(|| number - 4 - number % 2 * u64::from(number.is_multiple_of(3)))
}

impl Model {
    fn new(seed: u64) -> Self {
        let capacity_bytes = [256 << 10, 400 << 10, 640 << 10][seed as usize % 3];
        let mut model = Self {
            random: mix(seed),
            max_entries: if seed % 5 == 4 { 24 } else { usize::MAX },
            tier: None,
            writing: Vec::new(),
            reading: Vec::new(),
            departed: BTreeMap::new(),
            last_writer: 0,
            stored: BTreeSet::new(),
            entries: BTreeSet::new(),
            events: BTreeMap::new(),
        };
        model.start(OwnedArena::create(ArenaGeometry::for_capacity(capacity_bytes).unwrap(), None).unwrap());
        model
    }

    fn start(&mut self, owned: OwnedArena) {
        let tier = MemoryTier::new(owned, KeyDigester::from_seed(self.below(u64::MAX)), self.max_entries).unwrap();
        let directory = Directory::join(tier.directory.file()).unwrap();
        self.tier = Some((tier, directory));
    }

    fn tier(&mut self) -> &mut MemoryTier {
        &mut self.tier.as_mut().unwrap().0
    }

    fn below(&mut self, bound: u64) -> u64 {
        self.random += 1;
        mix(self.random) % bound
    }

    fn count(&mut self, event: &'static str, count: usize) {
        *self.events.entry(event).or_default() += count as u64;
    }

    /// The first word of each of the chunk's pages.
    fn words(&mut self, slot: SlotId) -> impl Iterator<Item = *mut u64> + use<> {
        let start = self.tier().owned.arena.chunks().wrapping_add(slot.offset());
        (0..slot.stride as usize).step_by(ALIGNMENT_BYTES).map(move |offset| start.wrapping_add(offset).cast())
    }

    fn write(&mut self, slot: SlotId, stamp: u64) {
        // SAFETY: the words are in the mapping.
        self.words(slot).for_each(|word| unsafe { word.write(stamp) });
    }

    /// A namespace, a chain of it, and the key before that.
    fn chain(&mut self) -> (usize, Vec<Key>, Option<Key>) {
        let (namespace, len, last) = (self.below(4) as usize, 1 + self.below(6) as usize, self.below(KEYS));
        let mut numbers = match namespace {
            TANGLED => Vec::from_iter((0..=len).map(|_| self.below(KEYS / 4))),
            _ => std::iter::successors(Some(last), |&number| parent_in_tree(number)).take(len + 1).collect(),
        };
        let parent = (numbers.len() > len).then(|| key(numbers.remove(len)));
        (namespace, numbers.into_iter().rev().map(key).collect(), parent)
    }

    fn step(&mut self) {
        let (choice, pick) = (self.below(100), self.below(1 << 20) as usize);
        let (before, mut may_lose) = (self.entries.clone(), false);
        // The daemon may die before it has carried out all of this step's changes.
        let dies = self.below(40) == 0;
        match choice {
            0..30 if self.writing.len() < 4 => {
                self.reserve();
                may_lose = true;
            }
            0..55 if !self.writing.is_empty() => self.publish(pick % self.writing.len(), dies),
            55..58 if !self.writing.is_empty() => {
                let Writing { reservation, .. } = self.writing.swap_remove(pick % self.writing.len());
                self.tier().index.abandon(reservation);
            }
            58..60 if !self.writing.is_empty() => {
                let Writing { reservation, writer, .. } = self.writing.swap_remove(pick % self.writing.len());
                let slots = self.tier().index.withdraw(reservation);
                self.tier().departed.add(writer, WriterProcess::default, &slots);
                self.departed.insert(writer, slots);
            }
            60..65 => self.end_departed_writer(),
            65..82 => self.hold(),
            82..94 if !self.reading.is_empty() => {
                let Reading { hold, .. } = self.reading.swap_remove(pick % self.reading.len());
                self.tier().index.release(hold);
            }
            99 if pick % 2 == 0 => {
                self.clear([None, Some(0), Some(1), Some(2), Some(TANGLED)][pick % 5], dies);
                may_lose = true;
            }
            _ => {
                let (namespace, keys, _) = self.chain();
                self.tier().index.looked_up(NAMESPACES[namespace].0, keys.len() as u32, 0, keys.last().unwrap());
            }
        }
        let moves =
            self.tier().index.changes.iter().filter(|change| matches!(change, IndexChange::Move { .. })).count();
        self.count("moves", moves);
        if dies {
            self.restart()
        } else {
            self.tier().apply()
        }

        // Whoever may write, does.
        let reserved = self.writing.iter().flat_map(|writing| writing.reservation.slots.iter().map(|&(slot, _)| slot));
        Vec::from_iter(reserved.chain(self.departed.values().flatten().copied()))
            .into_iter()
            .for_each(|slot| self.write(slot, 0));
        self.check();
        let lost = Vec::from_iter(before.difference(&self.entries).copied());
        assert!(may_lose || lost.is_empty(), "{lost:?} went for no reason");
        if choice != 99 {
            self.count("evictions", lost.len());
            let is_orphan = |&&(namespace, number): &&Name| {
                namespace != TANGLED && parent_in_tree(number).is_some_and(|parent| lost.contains(&(namespace, parent)))
            };
            assert_eq!(self.entries.iter().find(is_orphan), None, "its parent went first");
        }
    }

    fn reserve(&mut self) {
        let (namespace, keys, parent) = self.chain();
        self.last_writer += 1;
        let (writer, max_bytes) =
            (WriterId { number: self.last_writer, process: 0 }, 20_000 + self.below(200_000) as usize);
        let reservation = self.tier().index.reserve(list(namespace, &keys), parent, writer, max_bytes).unwrap();
        assert!(reservation.bytes() <= max_bytes);
        for (key, &answer) in keys.iter().zip(&reservation.answers) {
            assert_eq!(answer == PRESENT, self.entries.contains(&(namespace, number_of(key))));
        }
        self.count("refusals", usize::from(reservation.answers.contains(&NO_ROOM)));
        self.writing.push(Writing { reservation, writer: writer.number, namespace, keys, was_cleared: false });
    }

    fn publish(&mut self, index: usize, dies: bool) {
        let Writing { reservation, namespace, keys, was_cleared, writer } = self.writing.swap_remove(index);
        for &(slot, name) in &reservation.slots {
            self.write(slot, stamp((namespace, number_of(&name.key))));
        }
        let (answers, reserved) = (reservation.answers.clone(), reservation.slots.len());
        let published = self.tier().index.publish(reservation).len();
        self.count("lost races", if was_cleared { 0 } else { reserved - published });
        for (key, _) in keys.iter().zip(answers).filter(|&(_, answer)| answer != NO_ROOM && !was_cleared) {
            self.stored.insert((namespace, number_of(key)));
            let index = &self.tier().index;
            assert!(index.find(index.namespaces.number(NAMESPACES[namespace].0).unwrap(), key).is_some());
        }
        if dies {
            self.departed.insert(writer, Vec::new());
        }
    }

    fn end_departed_writer(&mut self) {
        if let Some((writer, _)) = self.departed.pop_first() {
            let slots = self.tier().departed.take(writer);
            slots.into_iter().for_each(|slot| self.tier().index.free_reserved(slot));
        }
    }

    fn hold(&mut self) {
        let (namespace, mut keys, _) = self.chain();
        let present = Vec::from_iter(self.entries.iter().filter(|name| name.0 == namespace).map(|name| key(name.1)));
        if !present.is_empty() && self.below(4) > 0 {
            keys.fill_with(|| present[self.below(present.len() as u64) as usize]);
        }
        let has_all = keys.iter().all(|key| self.entries.contains(&(namespace, number_of(key))));
        match self.tier().index.hold(list(namespace, &keys)) {
            Ok(hold) => {
                for (slot, key) in hold.slots().zip(&keys) {
                    self.assert_holds(slot, (namespace, number_of(key)));
                }
                self.count("holds", 1);
                self.reading.push(Reading { hold, namespace, was_cleared: false });
            }
            Err(error) => assert_eq!((error.kind(), has_all), (ErrorKind::Stale, false)),
        }
    }

    /// A clear that was not acknowledged may have left entries.
    fn clear(&mut self, only: Option<usize>, dies: bool) {
        let is_cleared = |namespace| only.is_none_or(|only| only == namespace);
        self.tier().index.clear(only.map(|namespace| NAMESPACES[namespace].0));
        self.stored.retain(|&(namespace, _)| dies || !is_cleared(namespace));
        self.writing.iter_mut().for_each(|writing| writing.was_cleared |= is_cleared(writing.namespace));
        self.reading.iter_mut().for_each(|reading| reading.was_cleared |= is_cleared(reading.namespace));
    }

    fn restart(&mut self) {
        let count = self.tier().index.changes.len() as u64;
        let done = self.below(count + 1) as usize;
        self.tier().index.changes.truncate(done);
        self.tier().apply();
        let (tier, _) = self.tier.take().unwrap();
        let chunks = tier.owned.files.chunks.as_fd().try_clone_to_owned().unwrap().into();
        let files =
            ArenaFiles { chunks, headers: reopen(&tier.owned.files.headers, rustix::fs::OFlags::RDWR).unwrap() };
        assert_eq!(OwnedArena::claim(&files).err().map(|error| error.kind()), Some(ErrorKind::AddressInUse));
        drop(tier);
        // A child that another test is starting has our descriptors until it executes its program.
        let owned = std::iter::repeat_with(|| OwnedArena::claim(&files))
            .find(|claim| !claim.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddressInUse));
        self.start(owned.unwrap().unwrap());
        self.count("restarts", 1);

        let mut found = BTreeMap::<u64, Vec<SlotId>>::new();
        for (slot, contents) in self.tier().owned.taken_slots() {
            if let SlotContents::Reserved(writer) = contents {
                found.entry(writer.number).or_default().push(slot);
            }
        }
        // The newest writer may not have been told of its slots. All others must still have theirs.
        let told = self.writing.drain(..).filter(|writing| writing.writer != self.last_writer || done as u64 == count);
        let told =
            told.map(|writing| (writing.writer, writing.reservation.slots.iter().map(|&(slot, _)| slot).collect()));
        for (writer, slots) in told.chain(std::mem::take(&mut self.departed)) {
            let slots: Vec<SlotId> = slots;
            assert!(slots.iter().all(|slot| found[&writer].contains(slot)));
        }
        (self.departed, self.reading) = (found, Vec::new());
    }

    #[track_caller]
    fn assert_holds(&mut self, slot: SlotId, name: Name) {
        // SAFETY: the words are in the mapping.
        assert!(self.words(slot).all(|word| unsafe { word.read() } == stamp(name)), "{name:?} has wrong bytes");
    }

    fn check(&mut self) {
        let (mut entries, mut entry_slots, mut reserved) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        for (slot, contents) in Vec::from_iter(self.tier().owned.taken_slots()) {
            let SlotContents::Entry { name, .. } = contents else {
                reserved.insert(slot);
                continue;
            };
            let (namespace, _) = self.tier().owned.arena.namespace(name.namespace).unwrap();
            let name = (NAMESPACES.iter().position(|&(name, _)| name == namespace).unwrap(), number_of(&name.key));
            self.assert_holds(slot, name);
            assert!(self.stored.contains(&name) && entries.insert(name) && entry_slots.insert(slot), "{name:?}");
        }
        let (tier, directory) = self.tier.as_ref().unwrap();
        for (namespace, (name, _)) in NAMESPACES.into_iter().enumerate() {
            for number in (self.random % 4..KEYS).step_by(4) {
                let in_index = tier.index.namespaces.number(name).and_then(|own| tier.index.find(own, &key(number)));
                let found = [in_index.is_some(), directory.prefix_len(name, &[key(number)]) == 1];
                assert_eq!(found, [entries.contains(&(namespace, number)); 2]);
            }
        }
        let mut pending = BTreeSet::from_iter(self.departed.values().flatten().copied());
        pending.extend(self.writing.iter().flat_map(|writing| writing.reservation.slots.iter().map(|&(slot, _)| slot)));
        assert_eq!(reserved, pending);
        for Reading { hold, was_cleared, .. } in &self.reading {
            for (slot, held) in hold.slots().zip(&hold.answers) {
                assert_eq!(tier.owned.arena.is_unchanged(slot, held.generation.get()), !was_cleared);
                assert!(!was_cleared || !(entry_slots.contains(&slot) || reserved.contains(&slot)));
                pending.extend(was_cleared.then_some(slot));
            }
        }
        let bytes = |slots: &BTreeSet<SlotId>| slots.iter().map(|slot| u64::from(slot.stride)).sum::<u64>();
        let (status, count) = (tier.status(), entries.len() as u64);
        let by_namespace =
            status.namespaces.iter().fold((0, 0), |sum, one| (sum.0 + one.memory_entries, sum.1 + one.memory_bytes));
        assert_eq!(
            [(status.memory.entries, status.memory.used_bytes), by_namespace],
            [(count, bytes(&entry_slots)); 2]
        );
        assert_eq!(status.memory.pending_bytes, bytes(&pending));
        assert!(entries.len() + pending.len() <= self.max_entries);
        self.entries = entries;
    }

    /// Once everybody has let go, any one size can have the whole capacity.
    fn finish(&mut self) {
        std::mem::take(&mut self.reading).into_iter().for_each(|reading| self.tier().index.release(reading.hold));
        std::mem::take(&mut self.writing)
            .into_iter()
            .for_each(|writing| self.tier().index.abandon(writing.reservation));
        while !self.departed.is_empty() {
            self.end_departed_writer();
        }
        let (namespace, geometry) = (self.below(4) as usize, self.tier().owned.arena.geometry());
        let stride = geometry.stride(NAMESPACES[namespace].1).unwrap();
        let room: usize = (0..geometry.extent_count()).map(|extent| geometry.slots_in(extent, stride).len()).sum();
        let index = &mut self.tier().index;
        let reserve =
            |number| index.reserve(list(namespace, &[key(number)]), None, WriterId::DAEMON, usize::MAX).unwrap();
        let taken = (KEYS..).map(reserve).take_while(|reservation| !reservation.slots.is_empty()).count();
        assert_eq!((taken, self.tier().status().memory.entries), (room.min(self.max_entries), 0));
    }
}

#[test]
fn every_invariant_holds_after_every_step() {
    let seeds = std::env::var("SPINLANE_SEEDS").unwrap_or("0..5".into());
    let (first, end) = seeds.split_once("..").expect("SPINLANE_SEEDS is a range such as 0..1000");
    let mut events = BTreeMap::<_, u64>::new();
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        println!("seed {seed}");
        let mut model = Model::new(seed);
        (0..1000).for_each(|_| model.step());
        model.finish();
        model.events.into_iter().for_each(|(event, count)| *events.entry(event).or_default() += count);
    }
    println!("{events:?}");
    assert!(events.len() == 6 && events.values().all(|&count| count > 0), "{events:?}");
}
