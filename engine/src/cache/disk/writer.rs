//! The thread that opens the folder and then makes every change to it, in the order of asking.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use crossbeam::channel::{Sender, unbounded};
use rustix::fs::{FallocateFlags, OFlags};

use super::folder::DiskFolder;
use super::format::{DiskRecord, FileHeader, FileKind, PIECE_BYTES, RECORD_BYTES, record_offset};
use super::index::{Compaction, DiskEntry, DiskIndex};
use super::transfer::{ChunkTransfer, FileRun, PieceBuffer};
use crate::error::{Error, Result};
use crate::sys::cpu::CpuMask;
use crate::threads::Mailbox;

/// This many threads share the chunks of a batch.
const WRITE_THREADS: usize = 4;

pub(super) enum WriterJob {
    /// The compactions come first, since they make the room.
    Batch(Vec<Compaction>, Option<WriteBatch>),
    Clear(Option<Box<str>>),
}

/// New entries of one namespace.
pub(super) struct WriteBatch {
    pub(super) header: Arc<FileHeader>,
    /// Their records lack the chunks' checksums.
    pub(super) entries: Vec<(DiskEntry, Arc<ChunkTransfer>)>,
}

/// The first report is `Opened`, and then there is one for each job.
pub(super) enum WriterReport {
    Opened(Result<(Arc<DiskFolder>, Box<DiskIndex>)>),
    /// For each new entry, its chunk's checksum.
    Batch(io::Result<Vec<io::Result<u64>>>),
    Cleared(Result<()>),
}

/// Dropping the sender ends the thread, once its jobs are done.
pub(super) fn start(
    path: PathBuf,
    empty_index: DiskIndex,
    reports: Arc<Mailbox<WriterReport>>,
) -> Result<Sender<WriterJob>> {
    let (jobs, queue) = unbounded();
    let mut buffers = (0..WRITE_THREADS).map(|_| PieceBuffer::new()).collect::<Result<Vec<_>>>()?;
    CpuMask::current().spawn("spinlane-disk", move || {
        let folder = DiskFolder::open(&path).map(Arc::new);
        let opened = folder.clone().map(|folder| (folder.clone(), Box::new(folder.load(empty_index))));
        reports.post(WriterReport::Opened(opened));
        for job in queue {
            reports.post(match (job, &folder) {
                (WriterJob::Batch(compactions, writes), Ok(folder)) => {
                    WriterReport::Batch(run_batch(folder, &compactions, writes.as_ref(), &mut buffers))
                }
                (WriterJob::Batch(..), Err(_)) => unreachable!("a batch needs the folder's index"),
                (WriterJob::Clear(namespace), Ok(folder)) => WriterReport::Cleared(folder.clear(namespace.as_deref())),
                (WriterJob::Clear(_), Err(error)) => {
                    let text = format!("{error}; mend the disk, and restart the daemon");
                    WriterReport::Cleared(Err(Error::new(error.kind(), text)))
                }
            });
        }
    })?;
    Ok(jobs)
}

fn run_batch(
    folder: &DiskFolder,
    compactions: &[Compaction],
    writes: Option<&WriteBatch>,
    buffers: &mut [PieceBuffer],
) -> io::Result<Vec<io::Result<u64>>> {
    for compaction in compactions {
        match compaction.slot_count {
            0 => folder.remove(compaction.header.file_id)?,
            _ => NamespaceFiles::open(folder, &compaction.header)?.compact(compaction, &mut buffers[0])?,
        }
    }
    let Some(writes) = writes else { return Ok(Vec::new()) };
    Ok(NamespaceFiles::open(folder, &writes.header)?.write(writes, buffers))
}

struct NamespaceFiles<'a> {
    header: &'a FileHeader,
    index: File,
    chunks: File,
}

impl<'a> NamespaceFiles<'a> {
    /// It creates the files and writes the header every time, which also mends a folder that someone has emptied.
    fn open(folder: &DiskFolder, header: &'a FileHeader) -> io::Result<Self> {
        let open = |kind| folder.open_file(kind, header.file_id, OFlags::RDWR | OFlags::CREATE);
        let index = open(FileKind::Index).map_err(|error| match error.kind() {
            // A folder that has the same path now may be on another disk, which no clear has reached.
            io::ErrorKind::NotFound => io::Error::other("its folder has been deleted; restart the daemon"),
            _ => error,
        })?;
        index.write_all_at(&header.encode(), 0)?;
        Ok(Self { header, index, chunks: open(FileKind::Chunks)? })
    }

    /// A record is erased before its slot is overwritten, and written after its chunk. A kill at any moment thus
    /// leaves no record that promises a chunk which is not there.
    fn compact(&self, compaction: &Compaction, buffer: &mut PieceBuffer) -> io::Result<()> {
        for &slot in &compaction.erased {
            self.index.write_all_at(&[0; RECORD_BYTES], record_offset(slot))?;
        }
        for &(from, to, record) in &compaction.moves {
            // A chunk that cannot be moved is lost, and its file must shrink all the same.
            let _ = self.copy_chunk(from, to, buffer).and_then(|()| self.write_record(to, &record));
        }
        shorten(&self.index, record_offset(compaction.slot_count))?;
        shorten(&self.chunks, self.header.chunk_offset(compaction.slot_count))
    }

    fn copy_chunk(&self, from: u32, to: u32, buffer: &mut PieceBuffer) -> io::Result<()> {
        for offset in (0..self.header.stride()).step_by(PIECE_BYTES) {
            let piece = &mut buffer.bytes()[..PIECE_BYTES.min((self.header.stride() - offset) as usize)];
            self.chunks.read_exact_at(piece, self.header.chunk_offset(from) + offset)?;
            self.chunks.write_all_at(piece, self.header.chunk_offset(to) + offset)?;
        }
        Ok(())
    }

    fn write(&self, writes: &WriteBatch, buffers: &mut [PieceBuffer]) -> Vec<io::Result<u64>> {
        // A direct write that extends a file locks its readers out. If this fails, the writes still do their best.
        let end = writes.entries.iter().map(|(entry, _)| self.header.chunk_offset(entry.slot + 1)).max().unwrap_or(0);
        let len = self.chunks.metadata().map_or(end, |metadata| metadata.len());
        if len < end {
            let _ = rustix::fs::fallocate(&self.chunks, FallocateFlags::empty(), len, end - len);
        }

        let runs = FileRun::split(self.header, writes.entries.iter().map(|(entry, transfer)| (entry.slot, transfer)));
        let queue = Mutex::new(runs.iter());
        let next_run = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        let write_runs = |buffer: &mut _| std::iter::from_fn(next_run).for_each(|run| run.write(&self.chunks, buffer));
        let (own_buffer, other_buffers) = buffers.split_first_mut().expect("there is a buffer for each thread");
        std::thread::scope(|scope| {
            for buffer in other_buffers.iter_mut().take(runs.len().saturating_sub(1)) {
                // A thread that cannot start leaves its share to the others.
                let _ = CpuMask::current().spawn_scoped(scope, "spinlane-disk", || write_runs(buffer));
            }
            write_runs(own_buffer);
        });

        let recorded = writes.entries.iter().map(|(entry, transfer)| {
            let chunk_checksum = transfer.checksum()?;
            self.write_record(entry.slot, &DiskRecord { chunk_checksum, ..entry.record }).map(|()| chunk_checksum)
        });
        recorded.collect()
    }

    fn write_record(&self, slot: u32, record: &DiskRecord) -> io::Result<()> {
        self.index.write_all_at(&record.encode(self.header.file_id), record_offset(slot))
    }
}

fn shorten(file: &File, len: u64) -> io::Result<()> {
    if file.metadata()?.len() > len { file.set_len(len) } else { Ok(()) }
}
