//! `spinlane soak`: every service at once, between this process and peers that it kills and stops.
//!
//! The faults come at the start, and again every few seconds.
//!
//! | Fault | What must hold |
//! |---|---|
//! | Five of six peers are stopped, and each is sent more than its quota | A long message still reaches the sixth |
//! | At most three descriptors are free while new peers connect | Standing connections last, and afterwards the new peers get through |
//! | Two peers are killed, stopped and replaced at random | Only their own operations fail |
//! | An offer expires or is cancelled, and its owner overwrites the blocks at once | A pull that succeeds has the offer's bytes |
//! | A single-use key is used again | A late pull fails with `Stale`, and a second offer with `KeyInUse` |
//! | A cache replaces one that was dropped | Pulls are direct again, and the old mapping goes |
//!
//! At the end all credit must be back, the descriptors and shared mappings as many as after the first peers, and
//! private memory within 32 MiB of what it was then.

mod actor;
mod cache;
mod caches;
mod deliveries;
mod faults;
mod jobs;
mod leases;
mod peers;
mod side_jobs;
mod weights;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use spinlane::Device;

use super::parse_seconds;
use crate::pattern;
use crate::terminal::{count, hint, print, size};
use actor::Actor;
use faults::{FaultCounts, Faults};
use peers::{PeerArguments, PeerStarter};

/// The allocator and NIXL keep some of what they have once needed.
const MAX_GROWTH_BYTES: u64 = 32 << 20;

/// Run every service together, check every byte, and kill, stop and restart peers at random
#[derive(clap::Args)]
pub struct Soak {
    /// Soak the KV cache instead: its daemon, its disk and its clients
    #[arg(long)]
    cache: bool,
    /// Run for at least this long
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = parse_seconds)]
    seconds: Duration,
    /// Run until at least this many messages, or loads of the cache, have been checked
    #[arg(long, value_name = "N", default_value_t = 0)]
    messages: u64,
    /// Run until at least this many peers have been killed
    #[arg(long, value_name = "N", default_value_t = 0)]
    kills: u64,
    /// Chooses the traffic and the moments of the faults [default: a random one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Also use this GPU: cuda:N
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// Makes this process a peer of another's run.
    #[arg(long, hide = true)]
    join: Option<String>,
}

/// What must end where it began.
#[derive(Debug, PartialEq)]
struct ResourceUse {
    descriptors: usize,
    shared_mappings: usize,
}

fn measure() -> Result<(ResourceUse, u64)> {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only gives free memory back.
    unsafe {
        libc::malloc_trim(0)
    };
    let status = std::fs::read_to_string("/proc/self/status")?;
    let kib =
        status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse::<u64>().ok());
    let shared_mappings = std::fs::read_to_string("/proc/self/maps")?.matches("/memfd:").count();
    let holdings = ResourceUse { descriptors: std::fs::read_dir("/proc/self/fd")?.count(), shared_mappings };
    Ok((holdings, kib.context("cannot read this process's memory use")? << 10))
}

impl Soak {
    pub fn run(self) -> Result<()> {
        let seed = self.seed.unwrap_or_else(|| fastrand::u64(..));
        match &self.join {
            Some(arguments) if self.cache => cache::join(arguments, self.device, seed).context("a client failed"),
            None if self.cache => {
                cache::lead(&self, seed).with_context(|| format!("the soak with --seed {seed} failed"))
            }
            Some(arguments) => {
                peers::join(&serde_json::from_str(arguments)?, self.device, seed).context("a peer failed")
            }
            None => self.lead(seed).with_context(|| format!("the soak with --seed {seed} failed")),
        }
    }

    fn lead(&self, seed: u64) -> Result<()> {
        let (name, lacks_nixl) = (crate::unique_name(), spinlane::nixl_library().err());
        let token = lacks_nixl.is_none().then(|| format!("{:032x}", fastrand::u128(..)));
        let mut actor = Actor::new(self.device, seed, &name, token.as_deref())?;
        let store = weights::Daemon::start(&name, self.device)?;
        let arguments =
            PeerArguments { name, addresses: actor.addresses()?, store: store.path.clone(), expects_shortage: false };
        let mut faults = Faults::new(PeerStarter::new(arguments, token, self.device, seed), self.device, seed);
        print(format_args!(
            "Soaking the relay, leases, block copies, rpc and the store on {}, with --seed {seed}.",
            self.device
        ))?;
        if let Some(error) = lacks_nixl {
            print(format_args!("Without NIXL: {error}"))?;
        }

        // Libraries open what they keep on first use, so the first peers do not count.
        faults.warm_up(&mut actor)?;
        let (before, memory_before) = settle(&mut actor, &store, None)?;

        let (start, mut next_hint) = (Instant::now(), Duration::from_secs(10));
        faults.run(&mut actor, |actor, FaultCounts { kills, .. }| {
            if start.elapsed() > next_hint {
                next_hint += Duration::from_secs(10);
                hint(format_args!("{} messages and {kills} kills so far", actor.counts.messages));
            }
            start.elapsed() >= self.seconds && actor.counts.messages >= self.messages && kills >= self.kills
        })?;
        let elapsed = start.elapsed().as_secs_f64();
        let (after, memory) = settle(&mut actor, &store, Some(&before))?;
        ensure!(after == before, "the run began with {before:?}, and ended with {after:?}");
        let memory = format!("{} before and {} after", size(memory_before), size(memory.max(1)));
        ensure!(measure()?.1 < memory_before + MAX_GROWTH_BYTES, "private memory grew: {memory}");

        let jobs::SoakCounts { messages, bytes, gets, pulls, copies, calls, failures, missed, .. } = actor.counts;
        let jobs::SoakCounts { direct_pulls, orphaned_pulls, replaced_caches, .. } = actor.counts;
        let jobs::SoakCounts { interrupted_pulls, overwritten_pulls, .. } = actor.counts;
        let FaultCounts { kills, stops, group_stops, shortages } = faults.counts;
        print(format_args!(
            "{elapsed:.1} s, {kills} kills and {stops} stops, {} of several peers at once, and {} of descriptors.",
            count(group_stops as usize, "stop"),
            count(shortages as usize, "shortage"),
        ))?;
        print(format_args!(
            "Checked {messages} messages, {gets} tickets, {pulls} pulls, {copies} block copies and {calls} calls: {}.",
            size(bytes)
        ))?;
        print(format_args!(
            "{direct_pulls} of the pulls were direct, and {replaced_caches} caches were dropped and registered again."
        ))?;
        print(format_args!(
            "{orphaned_pulls} other pulls lost their owner, and {interrupted_pulls} their offer in mid-pull, of which \
             {overwritten_pulls} had read overwritten blocks. All of these failed."
        ))?;
        print(format_args!(
            "The store took {} commits. {failures} operations failed as their faults allow.",
            store.commits()
        ))?;
        print(format_args!("Peers missed {}, and no such send succeeded.", count(missed as usize, "message")))?;
        print("No byte was wrong, and every operation completed once.")?;
        print(format_args!(
            "All credit is back, and there are {} descriptors as before. Private memory: {memory}.",
            after.descriptors
        ))
    }
}

/// Waits until the peers have left no trace: until the use is as `expected`, or without that, the same twice in a row.
fn settle(actor: &mut Actor, store: &weights::Daemon, expected: Option<&ResourceUse>) -> Result<(ResourceUse, u64)> {
    let (start, mut last) = (Instant::now(), None);
    loop {
        while let Some(remains) = actor.remains()?.or(store.remains()?) {
            if start.elapsed() > jobs::PATIENCE {
                bail!("with every peer gone, {remains}");
            }
            actor.step()?;
        }
        // Peers' memory and sockets are let go by other threads, within a few heartbeats.
        let pause = Instant::now();
        while pause.elapsed() < Duration::from_millis(700) {
            actor.step()?;
        }
        // A connection that a shortage has held up may arrive only now, and take buffers.
        if actor.remains()?.is_some() {
            continue;
        }
        actor.drop_spare_buffers();
        let measured = measure()?;
        if expected.or(last.as_ref()) == Some(&measured.0) || start.elapsed() > jobs::PATIENCE {
            return Ok(measured);
        }
        last = Some(measured.0);
    }
}
