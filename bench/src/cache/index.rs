//! What depends on the number of entries: a look-up, and a daemon's start.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use spinlane::Device;
use spinlane::cache::Client;

use super::daemon::{Daemon, Folder};
use super::node::{Key, NAMESPACE, Node, chain};
use crate::harness::{Report, Row, Samples, alternate};

pub(super) const CHAIN_KEYS: usize = 512;
const CHUNK_BYTES: usize = 4096;
const RESTARTS: usize = 3;
/// A scheduler does other work between its look-ups, and the daemon needs time for what each tells it.
const PAUSE: Duration = Duration::from_micros(200);

pub(super) fn measure(entries: usize, folder: &Folder, time: Duration, report: &mut Report) -> Result<()> {
    let chains = entries.div_ceil(CHAIN_KEYS);
    let (entries, bytes) = (chains * CHAIN_KEYS, chains * CHAIN_KEYS * CHUNK_BYTES);
    let daemon = Daemon::start(folder, bytes, true)?;
    let (mut node, writer) = (Node::new(Device::Cpu, CHAIN_KEYS, CHUNK_BYTES)?, daemon.connect(Some(Device::Cpu))?);
    (0..chains).try_for_each(|number| node.store(&writer, &chain(number, CHAIN_KEYS)))?;
    drop(writer);
    daemon.await_disk(entries)?;

    let (scheduler, mut random) = (daemon.connect(None)?, fastrand::Rng::with_seed(1));
    let timings = alternate(time, 1, |_, count, samples| {
        (0..count).try_for_each(|_| {
            std::thread::sleep(PAUSE);
            let keys = chain(random.usize(..chains), CHAIN_KEYS);
            samples.time_each(1, |_| find_all(&scheduler, &keys))
        })
    })?;
    report.row(&Row::new("lookup", CHAIN_KEYS * size_of::<Key>(), timings[0]).with("entries", entries))?;
    drop(scheduler);
    daemon.stop()?;

    let (mut starts, last_keys) = (Samples::default(), chain(chains - 1, CHAIN_KEYS));
    for _ in 0..RESTARTS {
        let start = Instant::now();
        let daemon = Daemon::start(folder, bytes, true)?;
        find_all(&daemon.connect(None)?, &last_keys)?;
        starts.push(start.elapsed());
        daemon.stop()?;
    }
    report.row(&Row::new("ready", bytes, starts.timing()?).with("entries", entries))
}

fn find_all(client: &Client, keys: &[Key]) -> Result<()> {
    let hits = client.lookup(NAMESPACE, keys)?;
    ensure!(hits == keys.len(), "the cache has {hits} of {} keys that it was given", keys.len());
    Ok(())
}
