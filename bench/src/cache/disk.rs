//! Loads of entries that are only on disk, beside a bare direct read of the same files.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::daemon::{Daemon, Folder};
use super::node::{Node, chain};
use crate::harness::{Report, Samples};

const ROUNDS: usize = 3;
const LOAD_PARTS: usize = 16;
/// The floor takes the best of these in each round.
const THREAD_COUNTS: [usize; 3] = [1, 4, 16];
const READ_BYTES: usize = 4 << 20;
const ALIGNMENT_BYTES: usize = 4096;

pub(super) fn measure(folder: &Folder, mut node: Node, report: &mut Report) -> Result<()> {
    let (device, keys) = (Some(node.memory.device()), chain(0, node.blocks()));
    let daemon = Daemon::start(folder, node.bytes(), true)?;
    node.mark(7)?;
    node.store(&daemon.connect(device)?, &keys)?;
    daemon.await_disk(keys.len())?;
    daemon.stop()?;

    let (mut loads, mut floor) = (Samples::default(), Samples::default());
    for _ in 0..ROUNDS {
        // No client is left to hand the last daemon's memory back, so this one starts with none.
        let daemon = Daemon::start(folder, node.bytes(), true)?;
        let client = daemon.connect(device)?;
        node.mark(8)?;
        loads.time_each(1, |_| node.load(&client, &keys, LOAD_PARTS))?;
        node.check_mark(7)?;
        drop(client);
        daemon.stop()?;

        let times = THREAD_COUNTS.map(|threads| read_directly(&folder.files(), threads, node.bytes()));
        floor.push(times.into_iter().try_fold(Duration::MAX, |best, time| time.map(|time| best.min(time)))?);
    }
    report.row(&node.row("disk", loads.timing()?, floor.timing()?))
}

/// Reads all the folder's files into buffers that are used over and over, and returns the time for `bytes` of them.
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
    let (mut buffers, next) = (vec![vec![1u8; READ_BYTES + ALIGNMENT_BYTES]; threads], AtomicUsize::new(0));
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
