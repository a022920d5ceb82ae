//! The store's part: peers replace a small model and check it, and may die at any step.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use spinlane::store::{self, Client, ClientConfig, Lock, Manifest, Server, ServerConfig, State, StoreConfig};
use spinlane::{Device, ErrorKind};

use super::pattern;

const TENSORS: u64 = 3;
const TENSOR_BYTES: usize = 64 << 10;

pub(super) struct Daemon {
    pub(super) path: PathBuf,
    commits: Arc<AtomicU64>,
    running: Option<(UnixStream, JoinHandle<spinlane::Result<()>>)>,
}

impl Daemon {
    pub(super) fn start(name: &str, device: Device) -> Result<Self> {
        let path = std::env::temp_dir().join(name);
        let server =
            Server::bind(&path, &ServerConfig::new().store(StoreConfig::new().device(device)).keep_last_commit(true))?;
        let (commits, (stop, stopped)) = (Arc::<AtomicU64>::default(), UnixStream::pair()?);
        let counted = commits.clone();
        let count =
            move |event: &store::Event| _ = counted.fetch_add((event.kind == "committed").into(), Ordering::Relaxed);
        let daemon =
            Self { path, commits, running: Some((stop, std::thread::spawn(move || server.run(stopped, count)))) };
        replace(Client::connect(&daemon.path, &ClientConfig::new().lock(Lock::Write))?, 0)?;
        Ok(daemon)
    }

    pub(super) fn commits(&self) -> u64 {
        self.commits.load(Ordering::Relaxed)
    }

    /// What is left besides one committed model, if anything.
    pub(super) fn remains(&self) -> Result<Option<String>> {
        let status = store::status(&self.path)?;
        let is_settled = (status.state, status.allocation_count, status.waiting_writers) == (State::Committed, 1, 0);
        Ok((!is_settled).then(|| format!("the store has {status:?}")))
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            // Its socket goes with it. A failure has shown in its clients.
            let _ = thread.join();
        }
    }
}

fn replace(mut client: Client, seed: u64) -> Result<()> {
    let mut manifest = Manifest::new();
    manifest.set_metadata("seed", &seed.to_string());
    for index in 0..TENSORS {
        manifest.push(&index.to_string(), "U8", &[TENSOR_BYTES as u64], TENSOR_BYTES)?;
    }
    client.load(&manifest, |index, offset, part| {
        let mut whole = vec![0; TENSOR_BYTES];
        pattern::fill(&mut whole, seed ^ index as u64);
        part.copy_from_slice(&whole[offset..][..part.len()]);
        anyhow::Ok(())
    })?;
    Ok(client.commit()?)
}

fn check(mut client: Client) -> Result<()> {
    let (weights, mut bytes) = (client.attach()?, vec![0; TENSOR_BYTES]);
    let seed: u64 = weights.manifest().metadata().get("seed").context("the model has no seed")?.parse()?;
    // A later commit must not change what is mapped.
    drop(client);
    (0..TENSORS).try_for_each(|index| {
        weights.read(index as usize, 0, &mut bytes)?;
        pattern::check(&bytes, seed ^ index)
    })
}

/// Returns only with a failure.
pub(super) fn use_for_ever(path: &Path, seed: u64, expects_shortage: bool) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(seed);
    loop {
        std::thread::sleep(Duration::from_millis(rng.u64(..40)));
        let lock = if rng.u8(..3) == 0 { Lock::Write } else { Lock::Read };
        let result = match Client::connect(path, &ClientConfig::new().lock(lock).timeout(Duration::from_millis(100))) {
            // A stopped peer keeps its lock.
            Err(error) if error.kind() == ErrorKind::TimedOut => Ok(()),
            Err(error) => Err(error.into()),
            Ok(client) if lock == Lock::Write => replace(client, rng.u64(..)),
            Ok(client) => check(client),
        };
        match result {
            // A daemon that lacks descriptors may refuse any call. Wrong bytes are an error of another type.
            Err(error) if expects_shortage && error.is::<spinlane::Error>() => {}
            result => result?,
        }
    }
}
