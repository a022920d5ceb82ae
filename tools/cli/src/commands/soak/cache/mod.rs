//! `spinlane soak --cache`: a daemon and its clients, which are killed and stopped while both tiers evict.
//!
//! Three clients load and store chains of four sizes. These checks come after each 2,000 loads, and at the end.
//!
//! | After | What must hold |
//! |---|---|
//! | Every client has been killed | No slot stays reserved, the disk has had no error and is within its capacity, and after a `clear` new entries fill all of the memory |
//! | A `clear`, and a kill of the daemon | No entry comes back |
//! | A client is killed while it stores | All that it had published loads. It does so again after the daemon is killed, and from disk after every process has gone |

mod processes;
mod rounds;
mod user;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use spinlane::Device;

use super::Soak;
use super::jobs::PATIENCE;
use crate::terminal::{hint, print, warn};
use processes::ProcessStarter;
use rounds::{RoundCounts, Rounds};
use user::CacheUser;

const MEMORY_BYTES: u64 = 16 << 20;
const DISK_BYTES: u64 = 24 << 20;
/// The faults go on for this many loads between two checks of what they have left.
const ROUND_LOADS: u64 = 2000;

/// Files in the run's folder.
const SOCKET: &str = "socket";
const LOADED: &str = "loaded";
const PUBLISHED: &str = "published";

#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
enum ClientRole {
    Random,
    Publisher,
}

/// The life of a client, which ends by a signal or with a failure.
pub(super) fn join(arguments: &str, device: Device, seed: u64) -> Result<()> {
    let (folder, role): (PathBuf, ClientRole) = serde_json::from_str(arguments)?;
    let mut user = CacheUser::new(&folder, device)?;
    match role {
        ClientRole::Random => user.use_for_ever(&folder, seed),
        ClientRole::Publisher => user.publish(&folder),
    }
}

pub(super) fn lead(soak: &Soak, seed: u64) -> Result<()> {
    let (starter, start) = (ProcessStarter::new(soak.device)?, Instant::now());
    print(format_args!(
        "Soaking the KV cache on {} and in {:?}, with --seed {seed}.",
        soak.device,
        starter.folder.path()
    ))?;
    let counts = run(soak, &starter, seed).inspect_err(|_| starter.last_daemon_log().lines().for_each(warn))?;

    let RoundCounts { client_kills, daemon_kills, stops, memory_evictions, disk_evictions, disk_reads, survivals } =
        counts;
    print(format_args!(
        "{:.1} s, {client_kills} kills of clients, {daemon_kills} of the daemon, and {stops} stops.",
        start.elapsed().as_secs_f64()
    ))?;
    print(format_args!(
        "Checked {} loads. At least {memory_evictions} entries were evicted from memory, {disk_evictions} from the \
         disk, and {disk_reads} read back.",
        starter.count(LOADED)?
    ))?;
    print(format_args!("All {survivals} chains that were watched outlived their writer and the daemon."))?;
    print("No byte was wrong, and no capacity has leaked.")
}

fn run(soak: &Soak, starter: &ProcessStarter, seed: u64) -> Result<RoundCounts> {
    let (mut rounds, start) = (Rounds::new(starter, seed)?, Instant::now());
    let is_enough = |counts: RoundCounts| {
        let has_kills = counts.client_kills + counts.daemon_kills >= soak.kills;
        let has_loads = starter.count(LOADED)? >= soak.messages;
        let has_tiers =
            [counts.memory_evictions, counts.disk_evictions, counts.disk_reads].iter().all(|&count| count > 0);
        anyhow::Ok(start.elapsed() >= soak.seconds && has_kills && has_loads && has_tiers)
    };
    loop {
        let (mut loads, mut last_load) = (starter.count(LOADED)?, Instant::now());
        let end = loads + ROUND_LOADS;
        let is_round_over = |counts| {
            if std::mem::replace(&mut loads, starter.count(LOADED)?) < loads {
                last_load = Instant::now();
            }
            ensure!(last_load.elapsed() < PATIENCE, "no load has hit for {PATIENCE:?}");
            Ok(is_enough(counts)? || loads >= end)
        };
        rounds.disturb(is_round_over).context("among random faults")?;
        rounds.check_capacity().context("after the faults")?;
        rounds.check_survival().context("after a publisher was killed")?;
        if is_enough(rounds.counts)? {
            return Ok(rounds.counts);
        }
        let kills = rounds.counts.client_kills + rounds.counts.daemon_kills;
        hint(format_args!("{} loads and {kills} kills so far", starter.count(LOADED)?));
    }
}
