//! What a daemon tells of itself, and the page of shared memory in which it does.
//!
//! ```text
//! word:  0       1     2          3, 4      8
//!        | magic | pid | sequence | lengths | an even sequence's report | an odd one's
//! ```
//!
//! A report is a [`Status`] as a MessagePack map, so that later releases can add fields. The daemon writes the one that
//! is not current, and so a stopped daemon leaves a whole report.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use serde::{Deserialize, Serialize};
use spinlane_ring::fork::Fd;
use spinlane_ring::segment::Access;

use super::limits::MAX_NAMESPACES;
use crate::error::Result;
use crate::memory::{AtomicMemory, create_segment, join_segment, load_bytes, store_bytes};

pub(super) const PAGE_NAME: &str = "spinlane-cache-status";
/// Its last byte is the version.
const MAGIC: u64 = u64::from_le_bytes(*b"SPLCSTA\x01");
const HEAD_WORDS: usize = 8;
/// A namespace takes less than half of its 1 KiB. Only the part in use takes memory.
const REPORT_WORDS: usize = MAX_NAMESPACES * 128;
const PAGE_BYTES: usize = (HEAD_WORDS + 2 * REPORT_WORDS) * 8;

/// A daemon's state. What it counts, it counts from its own start.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Status {
    /// Its process: as the reader numbers it for [`on_host`](super::on_host), and else as it does itself.
    pub pid: u32,
    /// Where it listens, as it sees the file system.
    pub socket: PathBuf,
    /// How many clients it has.
    pub clients: u64,
    /// Whether most of its memory so far lies in huge pages, reserved or transparent.
    pub huge_pages: bool,
    /// Keys that look-ups found, in either tier.
    pub hits: u64,
    /// The other keys of look-ups.
    pub misses: u64,
    /// Its memory.
    pub memory: TierStatus,
    /// Its disk, if it has one.
    pub disk: Option<TierStatus>,
    /// In the order of their names.
    pub namespaces: Vec<NamespaceStatus>,
}

impl Status {
    /// Its tiers, each with its name: `memory`, and `disk` if it has one.
    pub fn tiers(&self) -> impl Iterator<Item = (&'static str, &TierStatus)> {
        [("memory", &self.memory)].into_iter().chain(self.disk.iter().map(|disk| ("disk", disk)))
    }
}

/// The state of a daemon's memory, or of its disk.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TierStatus {
    /// The most that it may take.
    pub capacity_bytes: u64,
    /// What its entries take, after rounding.
    pub used_bytes: u64,
    /// What is neither an entry nor free: reservations, also of dead writers, and cleared entries that are still held.
    pub pending_bytes: u64,
    /// How many entries it has.
    pub entries: u64,
    /// Keys that loads found in memory, or entries that were read from the disk, also ahead of a load.
    pub hits: u64,
    /// Keys that loads asked it for in vain.
    pub misses: u64,
    /// Entries that it took in.
    pub stores: u64,
    /// Entries that it gave up for lack of room.
    pub evictions: u64,
    /// In memory, stores that found no room and requests that were refused. On disk, failed reads and writes.
    pub errors: u64,
    /// Entries that wait to enter it: from memory for the disk, and from an earlier daemon's memory for the memory.
    pub unwritten: u64,
}

/// The state of a namespace. Clearing it ends its counts too.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct NamespaceStatus {
    /// It is a client's choice, and may hold any character.
    pub name: String,
    /// The size of each entry. It is zero while the namespace has only been looked up, or its clear is unfinished.
    pub chunk_bytes: u64,
    /// Keys that look-ups found, in either tier.
    pub hits: u64,
    /// The other keys of look-ups.
    pub misses: u64,
    /// How many entries it has in memory.
    pub memory_entries: u64,
    /// What they take, after rounding.
    pub memory_bytes: u64,
    /// How many entries it has on disk.
    pub disk_entries: u64,
    /// What they take, after rounding.
    pub disk_bytes: u64,
}

pub(super) fn encode(status: &Status) -> Vec<u8> {
    rmp_serde::to_vec_named(status).expect("a status has only numbers and valid text")
}

pub(super) fn decode(report: &[u8]) -> Option<Status> {
    let mut reader = rmp_serde::Deserializer::from_read_ref(report);
    reader.set_max_depth(16);
    Status::deserialize(&mut reader).ok()
}

pub(super) struct StatusPage(AtomicMemory);

impl StatusPage {
    /// The daemon's page, and the file that others may read.
    pub(super) fn create() -> Result<(Self, Fd)> {
        let (segment, file) = create_segment(PAGE_NAME, PAGE_BYTES, Access::Read)?;
        let page = Self(AtomicMemory::shared(segment));
        page.head()[1].store(std::process::id().into(), Relaxed);
        page.head()[0].store(MAGIC, Release);
        Ok((page, file))
    }

    pub(super) fn write(&self, status: &Status) {
        let (sequence, report) = (self.head()[2].load(Relaxed) + 1, encode(status));
        // A reader that sees any of these words then sees that the sequence has left theirs.
        fence(Release);
        let (len, words) = self.report(sequence);
        store_bytes(words, &report);
        len.store(report.len() as u64, Relaxed);
        self.head()[2].store(sequence, Release);
    }

    /// The daemon's process as it numbers it, and its last report. None for anything but a page with a report.
    pub(super) fn read(file: BorrowedFd<'_>) -> Option<(u64, Status)> {
        let page = Self(AtomicMemory::shared(join_segment(file.as_fd(), PAGE_BYTES, Access::Read).ok()?));
        // Only a relaxed load is sure to work on read-only memory, so fences give the order.
        let try_once = |_| {
            let sequence = page.head()[2].load(Relaxed);
            fence(Acquire);
            let (len, words) = page.report(sequence);
            let mut report = vec![0; (len.load(Relaxed) as usize).min(REPORT_WORDS * 8)];
            load_bytes(words, &mut report);
            fence(Acquire);
            (page.head()[2].load(Relaxed) == sequence).then_some(report)
        };
        let report = (0..100).find_map(try_once).filter(|_| page.head()[0].load(Relaxed) == MAGIC)?;
        Some((page.head()[1].load(Relaxed), decode(&report)?))
    }

    fn head(&self) -> &[AtomicU64] {
        self.0.view(0, HEAD_WORDS)
    }

    fn report(&self, sequence: u64) -> (&AtomicU64, &[AtomicU64]) {
        let half = sequence as usize % 2;
        (&self.head()[3 + half], self.0.view((HEAD_WORDS + half * REPORT_WORDS) * 8, REPORT_WORDS))
    }
}
