//! Loads of entries that are only on disk, beside a bare direct read of the same files.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::daemon::{Daemon, Folder};
use super::node::{Node, chain};
use crate::harness::{Report, Samples};

const ROUNDS: usize = 3;
const LOAD_PARTS: usize = 16;
/// The floor takes the best of these in each round.
const THREAD_COUNTS: [usize; 3] = [1, 4, 16];
const READ_BYTES: usize = 4 << 20;
const ALIGNMENT_BYTES: usize = 2 << 20;

pub(super) fn measure(folder: &Folder, mut node: Node, report: &mut Report) -> Result<()> {
    let daemon = Daemon::start(folder, node.bytes(), true)?;
    let client = daemon.connect(Some(node.memory.device()))?;
    // With one more than memory holds, each is evicted before its turn. The daemon has all its pages by then.
    let chain_count = (daemon.status()?.memory.capacity_bytes as usize).div_ceil(node.bytes()) + 1;
    let chains = Vec::from_iter((0..chain_count).map(|number| chain(number, node.blocks())));
    for (number, keys) in chains.iter().enumerate() {
        node.mark(number as u8)?;
        node.store(&client, keys)?;
        daemon.await_disk((number + 1) * keys.len())?;
    }

    let (mut loads, mut floor) = (Samples::default(), Samples::default());
    let read_count = || Ok::<_, anyhow::Error>(daemon.status()?.disk.map_or(0, |disk| disk.hits));
    for (number, keys) in chains.iter().enumerate().take(ROUNDS) {
        let read_before = read_count()?;
        loads.time_each(1, |_| node.load(&client, keys, LOAD_PARTS))?;
        node.check_mark(number as u8)?;
        ensure!(read_count()? - read_before == keys.len() as u64, "part of a load did not come from the disk");

        let times = THREAD_COUNTS.map(|threads| read_directly(&folder.files(), threads, node.bytes()));
        floor.push(times.into_iter().try_fold(Duration::MAX, |best, time| time.map(|time| best.min(time)))?);
    }
    report.row(&node.row("disk", loads.timing()?, floor.timing()?))
}

/// Reads the folder's files into buffers that are used over and over, and returns the time for `bytes` of them.
fn read_directly(folder: &Path, threads: usize, bytes: usize) -> Result<Duration> {
    let open = |path: &Path| {
        File::options()
            .read(true)
            .custom_flags(libc::O_DIRECT)
            .open(path)
            .with_context(|| format!("cannot open {} for direct reads; choose another --folder", path.display()))
    };
    let files = folder.read_dir()?.map(|entry| open(&entry?.path())).collect::<Result<Vec<_>>>()?;
    let mut reads = Vec::new();
    for file in &files {
        reads.extend((0..file.metadata()?.len()).step_by(READ_BYTES).map(|offset| (file, offset)));
    }
    // One of them may be of the short index.
    reads.truncate(bytes.div_ceil(READ_BYTES) + 1);
    let (mut buffers, next) = (Vec::from_iter((0..threads).map(|_| huge_page_buffer())), AtomicUsize::new(0));
    let read_in_turn = |buffer: &mut Vec<u8>| -> Result<usize> {
        let (start, mut read_bytes) = (buffer.as_ptr().align_offset(ALIGNMENT_BYTES), 0);
        while let Some((file, offset)) = reads.get(next.fetch_add(1, Ordering::Relaxed)) {
            read_bytes += file.read_at(&mut buffer[start..start + READ_BYTES], *offset)?;
        }
        Ok(read_bytes)
    };
    let start = Instant::now();
    let read_bytes = std::thread::scope(|scope| {
        let readers = Vec::from_iter(buffers.iter_mut().map(|buffer| scope.spawn(|| read_in_turn(buffer))));
        readers.into_iter().map(|reader| reader.join().expect("a reader does not panic")).sum::<Result<usize>>()
    })?;
    Ok(start.elapsed().mul_f64(bytes as f64 / read_bytes as f64))
}

/// Its aligned part asks for huge pages, as the daemon's buffers do, since a direct read into small ones is slower.
fn huge_page_buffer() -> Vec<u8> {
    let mut buffer = Vec::<u8>::with_capacity(READ_BYTES + ALIGNMENT_BYTES);
    let start = buffer.as_mut_ptr().wrapping_add(buffer.as_ptr().align_offset(ALIGNMENT_BYTES));
    // SAFETY: the range lies in the allocation, and the advice changes none of its contents.
    unsafe { libc::madvise(start.cast(), READ_BYTES, libc::MADV_HUGEPAGE) };
    buffer.resize(READ_BYTES + ALIGNMENT_BYTES, 1);
    buffer
}
