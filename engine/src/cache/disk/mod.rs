//! The disk tier: entries in a folder, which outlive every process.
//!
//! [`DiskTier`] runs on the daemon's loop and never waits. Threads do all I/O, and an event says when they have let go
//! of a chunk's memory. It comes within [`MAX_DISK_READ_NS`], whatever the disk does.
//!
//! | File | Has |
//! |---|---|
//! | `format.rs` | The bytes on disk |
//! | `index.rs` | What is where, and eviction |
//! | `folder.rs` | The lock, and the files' names and permissions |
//! | `writer.rs`, `readers.rs` | The threads |
//! | `transfer.rs` | The copies and checksums of both |

mod folder;
mod format;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod index;
mod readers;
#[cfg(test)]
mod tests;
mod transfer;
mod writer;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;

use crossbeam::channel::Sender;

use super::directory::{DirectoryWriter, KeyDigester};
use super::limits::{
    DISK_OPEN_WAIT_NS, DISK_TIMEOUT_NS, MAX_DISK_CAPACITY_BYTES, MAX_DISK_READ_NS, MIN_CAPACITY_BYTES,
};
use super::status::{NamespaceStatus, TierStatus};
use super::wire::{ChunkFormat, Key};
use crate::error::{ErrorKind, Result, check_range};
use crate::memory::ValidSpan;
use crate::sys::poll::{Waker, wait_readable};
use crate::sys::{NEVER, now_ns};
use crate::threads::Mailbox;
use folder::DiskFolder;
use index::{DiskEntry, DiskIndex};
use readers::DiskReaders;
use transfer::{ChunkTransfer, FileRun};
use writer::{WriteBatch, WriterJob, WriterReport};

/// After a failure, the next warning and the next try to grow a file on a full disk wait this long.
const RETRY_PERIOD_NS: u64 = 10_000_000_000;
/// The status page has room for this many names beside those of both tiers.
const MAX_UNDELETED_NAMES: usize = 1024;

/// An entry, and its chunk in memory.
#[derive(Clone, Copy)]
pub(super) struct DiskChunk {
    pub(super) key: Key,
    pub(super) parent: Option<Key>,
    /// The tier uses it until the event that ends the read or the write, or until it is dropped.
    pub(super) memory: ValidSpan,
}

#[derive(Debug, PartialEq)]
pub(super) enum DiskEvent {
    /// The folder has been read, and its entries are in the directory.
    Opened,
    /// Unless the read was whole, the memory has arbitrary bytes.
    Read { digest: u64, is_whole: bool },
    /// The last `write` needs its memory no more, whatever became of it.
    Written,
    /// One for each `clear`, in order. After a success, no crash brings the entries back.
    Cleared(Result<()>),
}

struct PendingRead {
    entry: DiskEntry,
    digest: u64,
    transfer: Arc<ChunkTransfer>,
    since_ns: u64,
    /// Its chunk may not have reached its slot yet.
    is_early: bool,
}

struct PendingBatch {
    /// The files and slots that chunks move into.
    moved_to: BTreeSet<(u64, u32)>,
    entries: Vec<(DiskEntry, Arc<ChunkTransfer>)>,
    /// Never, if it has no memory to give back.
    deadline_ns: u64,
    is_overdue: bool,
}

pub(super) struct DiskTier {
    digester: KeyDigester,
    /// Until the folder has been read, and for ever if it cannot be, there is none and the index is empty.
    folder: Option<Arc<DiskFolder>>,
    index: DiskIndex,
    waker: Arc<Waker>,
    events: Vec<DiskEvent>,

    jobs: Sender<WriterJob>,
    reports: Arc<Mailbox<WriterReport>>,
    /// There is one at a time, so that the index and the files take the same steps.
    batch: Option<PendingBatch>,
    clears: VecDeque<Option<Box<str>>>,
    /// Namespaces whose clear is pending or has failed, and whose files a restart may find.
    undeleted: BTreeSet<Box<str>>,

    readers: DiskReaders,
    ended_reads: Arc<Mailbox<Vec<u64>>>,
    /// By number, which is also the order of their deadlines.
    reads: BTreeMap<u64, PendingRead>,
    /// Reads that were given up and have not returned. The disk hangs or lags while there are any, and gets no more.
    overdue_reads: BTreeSet<u64>,
    next_read: u64,
    last_read_end_ns: u64,

    counts: TierStatus,
    next_warning_ns: u64,
    full_until_ns: u64,
}

impl DiskTier {
    /// Starts to read the folder.
    pub(super) fn start(path: &Path, capacity_bytes: usize, digester: KeyDigester) -> Result<Self> {
        check_range("the disk's capacity in bytes", capacity_bytes, MIN_CAPACITY_BYTES..=MAX_DISK_CAPACITY_BYTES)?;
        let waker = Arc::new(Waker::new()?);
        let (reports, ended_reads) = (Arc::new(Mailbox::new(waker.clone())), Arc::new(Mailbox::new(waker.clone())));
        let empty_index = || DiskIndex::new(capacity_bytes as u64, digester);
        Ok(Self {
            digester,
            folder: None,
            index: empty_index(),
            waker,
            events: Vec::new(),
            jobs: writer::start(path.into(), empty_index(), reports.clone())?,
            reports,
            batch: None,
            clears: VecDeque::new(),
            undeleted: BTreeSet::new(),
            readers: DiskReaders::start(&ended_reads)?,
            ended_reads,
            reads: BTreeMap::new(),
            overdue_reads: BTreeSet::new(),
            next_read: 0,
            last_read_end_ns: 0,
            counts: TierStatus { capacity_bytes: capacity_bytes as u64, ..TierStatus::default() },
            next_warning_ns: 0,
            full_until_ns: 0,
        })
    }

    /// Waits briefly until the folder has been read, and fails if it is the wrong one. A disk that is at fault, or
    /// slow, is no reason to fail. The entries of a slow one appear in a later `poll`.
    pub(super) fn wait_until_open(&mut self, directory: &mut DirectoryWriter) -> Result<()> {
        let deadline_ns = now_ns() + DISK_OPEN_WAIT_NS;
        while self.reports.is_empty() && now_ns() < deadline_ns {
            wait_readable(self.waker.as_fd(), deadline_ns);
        }
        match self.reports.take() {
            Some(WriterReport::Opened(Err(error))) if error.kind() != ErrorKind::Unavailable => return Err(error),
            Some(report) => self.take_report(report, now_ns(), directory),
            None => tracing::warn!("the disk is slow, so the cache starts without its entries and adds them later"),
        }
        Ok(())
    }

    pub(super) fn format(&self, namespace: &str) -> Option<ChunkFormat> {
        self.index.header(namespace).map(|header| header.format)
    }

    pub(super) fn is_open(&self) -> bool {
        self.folder.is_some()
    }

    pub(super) fn namespaces(&self) -> impl Iterator<Item = NamespaceStatus> {
        self.index.namespaces().map(|(header, count)| NamespaceStatus {
            name: header.namespace.to_string(),
            chunk_bytes: header.format.chunk_bytes as u64,
            disk_entries: count as u64,
            disk_bytes: count as u64 * header.stride(),
            ..NamespaceStatus::default()
        })
    }

    /// The namespaces that have no entries, but may still have files after a clear.
    pub(super) fn undeleted(&self) -> impl Iterator<Item = NamespaceStatus> {
        let names = self.undeleted.iter().filter(|name| self.index.header(name).is_none());
        names.map(|name| NamespaceStatus { name: name.to_string(), ..NamespaceStatus::default() })
    }

    /// Its capacity, and its counts of events.
    pub(super) fn status(&self) -> TierStatus {
        TierStatus { evictions: self.index.evictions, ..self.counts.clone() }
    }

    /// The entry's parent, if the entry is on disk.
    pub(super) fn find(&self, namespace: &str, key: &Key) -> Option<Option<Key>> {
        self.index.find(self.index.header(namespace)?.file_id, key).map(|(_, entry)| entry.record.parent)
    }

    /// Notes that the entry has been used, and says whether it is on disk.
    pub(super) fn touch(&mut self, namespace: &str, key: &Key) -> bool {
        let found = self.index.header(namespace).and_then(|header| self.index.find(header.file_id, key));
        found.map(|(id, _)| id).map(|id| self.index.touch(id)).is_some()
    }

    /// Whether [`read`](Self::read) is worth calling.
    pub(super) fn can_read(&self) -> bool {
        self.overdue_reads.is_empty()
    }

    /// Reads entries that [`find`](Self::find) has just found. Each ends in a `Read`.
    pub(super) fn read(&mut self, namespace: &str, chunks: &[DiskChunk], now_ns: u64) {
        let (Some(folder), Some(header)) = (&self.folder, self.index.header(namespace)) else { return };
        let (digester, first_number) = (self.digester.namespace(namespace), self.next_read);
        for chunk in chunks {
            let (_, &entry) = self.index.find(header.file_id, &chunk.key).expect("the entry was found");
            let transfer = ChunkTransfer::new(header, &entry.record, chunk.memory);
            let is_early =
                self.batch.as_ref().is_some_and(|batch| batch.moved_to.contains(&(entry.file_id, entry.slot)));
            let read = PendingRead { entry, digest: digester.digest(&chunk.key), transfer, since_ns: now_ns, is_early };
            self.reads.insert(self.next_read, read);
            self.next_read += 1;
        }
        let reads = self.reads.range(first_number..).map(|(_, read)| (read.entry.slot, &read.transfer));
        self.readers.submit(folder, header.file_id, first_number, FileRun::split(header, reads));
    }

    /// Whether [`write`](Self::write) may be called.
    pub(super) fn can_write(&self) -> bool {
        self.is_open() && self.batch.is_none()
    }

    /// Whether a write is under way, and has not timed out.
    pub(super) fn is_writing(&self) -> bool {
        self.batch.as_ref().is_some_and(|batch| !batch.is_overdue)
    }

    /// Writes those of the entries that are new and find room. It ends in a `Written`. The disk's entries of this
    /// namespace, if it has any, must have this format.
    pub(super) fn write(
        &mut self,
        (namespace, format): (&str, ChunkFormat),
        chunks: &[DiskChunk],
        now_ns: u64,
        directory: &mut DirectoryWriter,
    ) {
        assert!(self.can_write() && self.format(namespace).is_none_or(|known| known == format));
        if now_ns >= self.full_until_ns {
            self.index.set_full(false);
        }
        let header = self.index.header(namespace).cloned().or_else(|| self.index.create(namespace, format));
        let batch = header.map(|header| {
            let wanted = chunks.iter().map(|chunk| (chunk.key, chunk.parent));
            let reserved = self.index.reserve(header.file_id, wanted, directory).into_iter().zip(chunks);
            let entries = reserved.filter_map(|(entry, chunk)| {
                entry.map(|entry| (entry, ChunkTransfer::new(&header, &entry.record, chunk.memory)))
            });
            WriteBatch { entries: entries.collect(), header }
        });
        self.start_batch(batch.filter(|batch| !batch.entries.is_empty()), now_ns + DISK_TIMEOUT_NS);
    }

    /// Removes the entries of one namespace or of all. It ends in a `Cleared`, and their reads fail before that.
    pub(super) fn clear(&mut self, namespace: Option<&str>, directory: &mut DirectoryWriter) {
        let file_id = namespace.map(|name| self.index.header(name).map(|header| header.file_id));
        self.reads.retain(|_, read| {
            let is_kept = file_id.is_some_and(|file_id| file_id != Some(read.entry.file_id));
            if !is_kept {
                read.transfer.revoke();
                self.events.push(DiskEvent::Read { digest: read.digest, is_whole: false });
            }
            is_kept
        });
        self.forget(namespace, directory);
        self.clears.push_back(namespace.map(Box::from));
        self.send(WriterJob::Clear(namespace.map(Box::from)));
        self.waker.wake();
    }

    /// When [`poll`](Self::poll) is due, even if the descriptor is not readable.
    pub(super) fn deadline_ns(&self) -> u64 {
        self.read_deadline_ns().min(self.batch.as_ref().map_or(NEVER, |batch| batch.deadline_ns))
    }

    pub(super) fn poll(&mut self, now_ns: u64, directory: &mut DirectoryWriter) -> Vec<DiskEvent> {
        self.waker.clear();
        while let Some(report) = self.reports.take() {
            self.take_report(report, now_ns, directory);
        }
        while let Some(numbers) = self.ended_reads.take() {
            self.last_read_end_ns = now_ns;
            for number in numbers {
                self.overdue_reads.remove(&number);
                self.end_read(number, now_ns, directory);
            }
        }
        while let Some((&number, _)) = self.reads.first_key_value().filter(|_| self.read_deadline_ns() <= now_ns) {
            self.overdue_reads.insert(number);
            self.end_read(number, now_ns, directory);
        }
        if let Some(batch) = self.batch.as_mut().filter(|batch| batch.deadline_ns <= now_ns) {
            batch.entries.iter().for_each(|(_, transfer)| transfer.revoke());
            (batch.deadline_ns, batch.is_overdue) = (NEVER, true);
            self.events.push(DiskEvent::Written);
            self.note_error("write to", &io::ErrorKind::TimedOut.into(), now_ns);
        }
        if self.can_write() && self.index.has_changed() {
            self.start_batch(None, NEVER);
        }
        std::mem::take(&mut self.events)
    }

    /// Takes what a clear covers out of the index, and lists it as undeleted.
    fn forget(&mut self, namespace: Option<&str>, directory: &mut DirectoryWriter) {
        let names = match namespace {
            Some(name) => vec![name.into()],
            None => self.index.namespaces().map(|(header, _)| header.namespace.clone()).collect(),
        };
        self.undeleted.extend(names.into_iter().take(MAX_UNDELETED_NAMES - self.undeleted.len()));
        self.index.clear(namespace, directory);
    }

    /// Of the oldest read.
    fn read_deadline_ns(&self) -> u64 {
        self.reads.first_key_value().map_or(NEVER, |(_, read)| {
            (read.since_ns.max(self.last_read_end_ns) + DISK_TIMEOUT_NS).min(read.since_ns + MAX_DISK_READ_NS)
        })
    }

    fn start_batch(&mut self, writes: Option<WriteBatch>, deadline_ns: u64) {
        let compactions = self.index.take_compactions();
        let moved_to =
            compactions.iter().flat_map(|each| each.moves.iter().map(|&(_, to, _)| (each.header.file_id, to)));
        let entries = writes.as_ref().map(|writes| writes.entries.clone()).unwrap_or_default();
        self.batch = Some(PendingBatch { moved_to: moved_to.collect(), entries, deadline_ns, is_overdue: false });
        self.send(WriterJob::Batch(compactions, writes));
    }

    fn send(&self, job: WriterJob) {
        // If the thread has gone, the job times out like one on a disk that hangs.
        let _ = self.jobs.send(job);
    }

    fn take_report(&mut self, report: WriterReport, now_ns: u64, directory: &mut DirectoryWriter) {
        match report {
            WriterReport::Opened(Ok((folder, index))) => {
                (self.folder, self.index) = (Some(folder), *index);
                self.index.list_all(directory);
                self.events.push(DiskEvent::Opened);
                self.clears.clone().iter().for_each(|namespace| self.forget(namespace.as_deref(), directory));
            }
            WriterReport::Opened(Err(error)) => {
                self.counts.errors += 1;
                tracing::warn!(%error, "the cache goes without its disk until it is restarted");
            }
            WriterReport::Batch(outcome) => self.end_batch(outcome, now_ns, directory),
            WriterReport::Cleared(outcome) => {
                let covers = |clear: &Option<Box<str>>, name: &str| clear.as_deref().is_none_or(|own| own == name);
                if let Some(done) = self.clears.pop_front().filter(|_| outcome.is_ok()) {
                    let is_pending = |name: &str| self.clears.iter().any(|clear| covers(clear, name));
                    self.undeleted.retain(|name| !covers(&done, name) || is_pending(name));
                }
                self.counts.errors += u64::from(outcome.is_err());
                self.events.push(DiskEvent::Cleared(outcome));
            }
        }
    }

    fn end_batch(&mut self, outcome: io::Result<Vec<io::Result<u64>>>, now_ns: u64, directory: &mut DirectoryWriter) {
        let batch = self.batch.take().expect("each report is of a job");
        let (checksums, mut failure) = outcome.map_or_else(|error| (Vec::new(), Some(error)), |all| (all, None));
        let mut checksums = checksums.into_iter();
        for (mut entry, _) in batch.entries {
            match checksums.next() {
                Some(Ok(checksum)) => {
                    entry.record.chunk_checksum = checksum;
                    self.index.commit(entry, directory);
                    self.counts.stores += 1;
                }
                unwritten => {
                    failure = failure.or(unwritten.and_then(io::Result::err));
                    self.index.abandon(&entry);
                }
            }
        }
        if let Some(error) = failure {
            use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
            if matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge) {
                self.index.set_full(true);
                self.full_until_ns = now_ns + RETRY_PERIOD_NS;
            }
            self.note_error("write to", &error, now_ns);
        }
        if batch.deadline_ns != NEVER {
            self.events.push(DiskEvent::Written);
        }
    }

    /// An entry that is damaged goes, so that look-ups stop promising it. One that had no fair try stays.
    fn end_read(&mut self, number: u64, now_ns: u64, directory: &mut DirectoryWriter) {
        let Some(PendingRead { entry, digest, transfer, is_early, .. }) = self.reads.remove(&number) else { return };
        transfer.revoke();
        let outcome = transfer.checksum().and_then(|checksum| match checksum == entry.record.chunk_checksum {
            true => Ok(()),
            false => Err(io::Error::other("a chunk does not match its checksum")),
        });
        self.events.push(DiskEvent::Read { digest, is_whole: outcome.is_ok() });
        let Err(error) = outcome else { return self.counts.hits += 1 };
        // An entry that was evicted or moved under its read is no fault of the disk's.
        let found = self.index.find(entry.file_id, &entry.record.key);
        if let Some((id, _)) =
            found.filter(|(_, now)| !is_early && (now.slot, now.record) == (entry.slot, entry.record))
        {
            let is_short = matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM));
            if !is_short && error.kind() != io::ErrorKind::TimedOut {
                self.index.remove(id, directory);
            }
            self.note_error("read from", &error, now_ns);
        }
    }

    fn note_error(&mut self, action: &str, error: &io::Error, now_ns: u64) {
        self.counts.errors += 1;
        if now_ns >= self.next_warning_ns {
            self.next_warning_ns = now_ns + RETRY_PERIOD_NS;
            tracing::warn!(%error, "the cache could not {action} its disk, which costs hits");
        }
    }
}

impl AsFd for DiskTier {
    /// It is readable when [`poll`](Self::poll) has work.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.waker.as_fd()
    }
}

impl Drop for DiskTier {
    /// The threads may outlive it in a system call, but touch no chunk's memory again.
    fn drop(&mut self) {
        self.reads.values().for_each(|read| read.transfer.revoke());
        self.batch.iter().flat_map(|batch| &batch.entries).for_each(|(_, transfer)| transfer.revoke());
    }
}
