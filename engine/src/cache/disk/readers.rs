//! The threads that read chunks. Each waits in one system call, so their number is the disk's queue depth.

use std::fs::File;
use std::io;
use std::sync::{Arc, OnceLock};

use crossbeam::channel::{Receiver, Sender, unbounded};
use rustix::fs::OFlags;

use super::folder::DiskFolder;
use super::format::FileKind;
use super::transfer::{FileRun, PieceBuffer};
use crate::error::Result;
use crate::sys::cpu::CpuMask;
use crate::threads::Mailbox;

const READ_THREADS: usize = 16;

/// What the runs of one request share.
struct DiskRead {
    folder: Arc<DiskFolder>,
    file_id: u64,
    /// Opened for each request, so that the count of namespaces costs no descriptors.
    file: OnceLock<io::Result<File>>,
    /// The number of the request's first transfer. The others follow.
    first_number: u64,
}

/// Dropping it ends the threads, once their system calls return.
pub(super) struct DiskReaders {
    runs: Sender<(Arc<DiskRead>, FileRun)>,
}

impl DiskReaders {
    /// `ended` gets the number of each transfer that has ended.
    pub(super) fn start(ended: &Arc<Mailbox<Vec<u64>>>) -> Result<Self> {
        let (runs, queue) = unbounded();
        for _ in 0..READ_THREADS {
            let (queue, ended, buffer) = (queue.clone(), ended.clone(), PieceBuffer::new()?);
            CpuMask::current().spawn("spinlane-fetch", move || read_all(&queue, &ended, buffer))?;
        }
        Ok(Self { runs })
    }

    pub(super) fn submit(&self, folder: &Arc<DiskFolder>, file_id: u64, first_number: u64, runs: Vec<FileRun>) {
        let request = Arc::new(DiskRead { folder: folder.clone(), file_id, file: OnceLock::new(), first_number });
        // With no thread left, the reads time out.
        runs.into_iter().for_each(|run| _ = self.runs.send((request.clone(), run)));
    }
}

fn read_all(queue: &Receiver<(Arc<DiskRead>, FileRun)>, ended: &Mailbox<Vec<u64>>, mut buffer: PieceBuffer) {
    for (request, run) in queue {
        let file =
            request.file.get_or_init(|| request.folder.open_file(FileKind::Chunks, request.file_id, OFlags::RDONLY));
        let positions = run.read(file, &mut buffer);
        if !positions.is_empty() {
            ended.post(positions.into_iter().map(|position| request.first_number + position as u64).collect());
        }
    }
}
