//! A round of random faults, and the checks of what they have left.

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::Signal;
use spinlane::Device;
use spinlane::cache::{self, Status};

use super::super::jobs::PATIENCE;
use super::super::peers::PeerProcess;
use super::processes::ProcessStarter;
use super::user::{CacheUser, ChainPart, NAMESPACES};
use super::{ClientRole, LOADED, MEMORY_BYTES, PUBLISHED};

const CLIENTS: usize = 3;
/// The most loads between two faults of a client, and of the daemon, whose faults hold up every client.
const CLIENT_LOADS: u64 = 100;
const DAEMON_LOADS: u64 = 200;
const TICK: Duration = Duration::from_millis(2);
const STATUS_PERIOD: Duration = Duration::from_millis(30);

/// A count of loads or a time, whichever comes first.
#[derive(Clone, Copy)]
struct Moment {
    loads: u64,
    time: Instant,
}

impl Moment {
    fn after_ms(ms: u64) -> Self {
        Self { loads: u64::MAX, time: Instant::now() + Duration::from_millis(ms) }
    }

    fn has_come(self, loads: u64) -> bool {
        loads >= self.loads || Instant::now() >= self.time
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct RoundCounts {
    pub(super) client_kills: u64,
    pub(super) daemon_kills: u64,
    pub(super) stops: u64,
    /// A daemon that is killed takes its latest figures along, so these are low.
    pub(super) memory_evictions: u64,
    pub(super) disk_evictions: u64,
    pub(super) disk_reads: u64,
    pub(super) survivals: u64,
}

pub(super) struct Rounds<'a> {
    starter: &'a ProcessStarter,
    /// None only while it is being replaced.
    daemon: Option<PeerProcess>,
    /// What this daemon has been counted with.
    last_figures: [u64; 3],
    /// How many loads had hit at the last look.
    loads: u64,
    rng: fastrand::Rng,
    pub(super) counts: RoundCounts,
}

impl<'a> Rounds<'a> {
    pub(super) fn new(starter: &'a ProcessStarter, seed: u64) -> Result<Self> {
        let (daemon, rng) = (Some(starter.start_daemon()?), fastrand::Rng::with_seed(seed));
        Ok(Self { starter, daemon, last_figures: [0; 3], loads: 0, rng, counts: RoundCounts::default() })
    }

    /// Kills and stops the clients and the daemon until `is_enough`, and at last kills every client.
    pub(super) fn disturb(&mut self, mut is_enough: impl FnMut(RoundCounts) -> Result<bool>) -> Result<()> {
        let mut clients = (0..CLIENTS).map(|_| self.start_client()).collect::<Result<Vec<_>>>()?;
        let (mut daemon_due, mut status_due) = (self.next_moment(DAEMON_LOADS), Instant::now());
        while !is_enough(self.counts)? {
            std::thread::sleep(TICK);
            self.loads = self.starter.count(LOADED)?;
            for (client, due) in &mut clients {
                client.check_alive()?;
                if !due.has_come(self.loads) {
                    continue;
                }
                if let Some((signal, next_due)) = self.choose_signal(client.is_stopped(), CLIENT_LOADS) {
                    *due = client.signal(signal).map(|()| next_due)?;
                } else {
                    let (next, next_due) = self.start_client()?;
                    *due = std::mem::replace(client, next).kill().map(|()| next_due)?;
                    self.counts.client_kills += 1;
                }
            }
            self.daemon().check_alive().context("the daemon")?;
            let is_stopped = self.daemon().is_stopped();
            if daemon_due.has_come(self.loads) {
                daemon_due = match self.choose_signal(is_stopped, DAEMON_LOADS) {
                    Some((signal, next_due)) => self.daemon().signal(signal).map(|()| next_due)?,
                    None => self.kill_daemon().map(|()| self.next_moment(DAEMON_LOADS))?,
                };
            } else if Instant::now() >= status_due {
                status_due = Instant::now() + STATUS_PERIOD;
                self.status(5 * TICK)?;
            }
        }
        self.daemon().signal(Signal::CONT)?;
        self.counts.client_kills += CLIENTS as u64;
        clients.into_iter().try_for_each(|(client, _)| client.kill())
    }

    /// With every client dead, each slot must be an entry or free, and `clear` must give back all of both tiers.
    pub(super) fn check_capacity(&mut self) -> Result<()> {
        let mut user = self.start_user()?;
        self.wait_until("capacity has LEAKED", |status| status.memory.pending_bytes == 0 && is_written(status))?;
        // Whatever the kills have left is read once more. A load may evict what a later one wants.
        for mut part in ChainPart::all() {
            part.positions.end = user.lookup(&part)?;
            if !part.positions.is_empty() {
                let _hit_or_miss = user.load(part)?;
            }
        }
        cache::clear(self.starter.socket(), None, PATIENCE)?;
        ensure!(self.starter.disk_bytes()? == 0, "the disk has files after a clear");
        self.wait_until("capacity has LEAKED", |status| status.memory.pending_bytes + status.memory.used_bytes == 0)?;

        let count = MEMORY_BYTES / NAMESPACES[0].chunk_bytes as u64;
        (0..count).try_for_each(|chain| user.store(ChainPart { namespace: 0, chain, positions: 0..1 }))?;
        self.wait_until("capacity has LEAKED", |status| status.memory.used_bytes == MEMORY_BYTES)?;

        cache::clear(self.starter.socket(), None, PATIENCE)?;
        self.kill_daemon()?;
        let status = self.wait_until("no daemon took over", |status| status.clients > 0 && is_written(status))?;
        let entries = status.memory.entries + status.disk.map_or(0, |disk| disk.entries);
        ensure!(entries == 0, "{entries} entries have come back after a clear");
        Ok(())
    }

    /// What a client has published outlives it, then the daemon, and then every process. The cache is empty at first.
    pub(super) fn check_survival(&mut self) -> Result<()> {
        let mut user = self.start_user()?;
        File::create(self.starter.folder.path().join(PUBLISHED))?;
        let mut publisher = self.starter.start_client(ClientRole::Publisher, 0)?;
        let (wanted, start) = (self.rng.u64(1..ChainPart::published().count() as u64), Instant::now());
        while self.starter.count(PUBLISHED)? < wanted {
            ensure!(start.elapsed() < PATIENCE, "a client does not get its chains published");
            publisher.check_alive()?;
            std::thread::sleep(TICK / 8);
        }
        publisher.kill()?;
        self.counts.client_kills += 1;
        let count = self.starter.count(PUBLISHED)?;
        let check = |user: &mut CacheUser, what: &str| {
            for part in ChainPart::published().take(count as usize) {
                let (hits, loaded) = (user.lookup(&part)?, user.load(part.clone())?);
                ensure!(
                    (hits, loaded) == (part.positions.end, Ok(())),
                    "{part:?} was LOST {what}: {hits} hits, {loaded:?}"
                );
            }
            Ok(())
        };

        // The faults come at once in some rounds, while entries are still on their way to the disk.
        if self.rng.bool() {
            check(&mut user, "with its writer")?;
        }
        if self.rng.u8(..3) == 0 {
            drop(user);
            self.daemon.take().context("there is a daemon")?.terminate()?;
            self.start_daemon()?;
        } else {
            self.kill_daemon()?;
            self.wait_until("no daemon took over", |status| status.clients > 0 && is_written(status))?;
            user.client.wait_ready(Some(PATIENCE))?;
            check(&mut user, "with the daemon")?;
            drop(user);
            self.kill_daemon()?;
        }
        check(&mut self.start_user()?, "from the disk")?;
        self.counts.survivals += count;
        Ok(())
    }

    fn daemon(&mut self) -> &mut PeerProcess {
        self.daemon.as_mut().expect("a daemon was started")
    }

    fn start_daemon(&mut self) -> Result<()> {
        (self.daemon, self.last_figures) = (Some(self.starter.start_daemon()?), [0; 3]);
        Ok(())
    }

    /// It starts the next.
    fn kill_daemon(&mut self) -> Result<()> {
        self.daemon.take().map(PeerProcess::kill).transpose().context("the daemon")?;
        self.counts.daemon_kills += 1;
        self.start_daemon()
    }

    /// Returns a client, and the moment of its first fault.
    fn start_client(&mut self) -> Result<(PeerProcess, Moment)> {
        Ok((self.starter.start_client(ClientRole::Random, self.rng.u64(..))?, self.next_moment(CLIENT_LOADS)))
    }

    fn start_user(&mut self) -> Result<CacheUser> {
        self.wait_until("the daemon does not start", |_| true)?;
        let user = CacheUser::new(self.starter.folder.path(), self.starter.device)?;
        user.client.wait_ready(Some(PATIENCE))?;
        Ok(user)
    }

    /// Some come while a process is still starting. The others go by the count of loads, so that they meet work in
    /// flight on a machine of any speed.
    fn next_moment(&mut self, most_loads: u64) -> Moment {
        match self.rng.u8(..6) {
            0 => Moment::after_ms(self.rng.u64(..if self.starter.device == Device::Cpu { 120 } else { 2000 })),
            _ => Moment { loads: self.loads + self.rng.u64(1..most_loads), time: Instant::now() + PATIENCE },
        }
    }

    /// A process's fault and the moment of its next, unless it is to be killed.
    fn choose_signal(&mut self, is_stopped: bool, most_loads: u64) -> Option<(Signal, Moment)> {
        match (is_stopped, self.rng.u8(..4)) {
            (false, 0) => {
                self.counts.stops += 1;
                // A few last for longer than a new daemon waits for an arena.
                let most_ms = if self.rng.u8(..8) == 0 { 1500 } else { 100 };
                Some((Signal::STOP, Moment::after_ms(self.rng.u64(..most_ms))))
            }
            (true, 1..) => Some((Signal::CONT, self.next_moment(most_loads))),
            _ => None,
        }
    }

    /// None if no daemon answers.
    fn status(&mut self, timeout: Duration) -> Result<Option<Status>> {
        let Ok(status) = cache::status(self.starter.socket(), timeout) else { return Ok(None) };
        let disk = status.disk.as_ref().context("the daemon has no disk")?;
        // No kill may leave a record whose chunk is not there.
        ensure!(disk.errors == 0, "the disk has failed {} reads or writes", disk.errors);
        let figures = [status.memory.evictions, disk.evictions, disk.hits];
        let totals = [&mut self.counts.memory_evictions, &mut self.counts.disk_evictions, &mut self.counts.disk_reads];
        for ((total, last), now) in totals.into_iter().zip(&mut self.last_figures).zip(figures) {
            *total += now - std::mem::replace(last, now);
        }
        Ok(Some(status))
    }

    fn wait_until(&mut self, failure: &str, is_done: impl Fn(&Status) -> bool) -> Result<Status> {
        let start = Instant::now();
        loop {
            self.daemon().check_alive().context("the daemon")?;
            match self.status(PATIENCE)? {
                Some(status) if is_done(&status) => return Ok(status),
                status if start.elapsed() > PATIENCE => bail!("{failure}: {status:?}"),
                _ => std::thread::sleep(5 * TICK),
            }
        }
    }
}

fn is_written(status: &Status) -> bool {
    status.memory.unwritten == 0 && status.disk.as_ref().is_some_and(|disk| disk.unwritten == 0)
}
