//! The faults of a run. Each function starts peers of its own, and ends them.

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use spinlane::Device;

use super::actor::{Actor, NIXL_PEER_TIMEOUT};
use super::jobs::PATIENCE;
use super::peers::{PeerProcess, PeerStarter, step_until};

const USUAL_PEERS: usize = 2;
/// One more than it takes to fill a pool with quotas.
const STOPPED_PEERS: usize = 5;
/// It passes before NIXL gives the stopped peers up, which would free what they hold.
const STARVATION_TIMEOUT: Duration = Duration::from_secs(NIXL_PEER_TIMEOUT.as_secs() * 3 / 4);

#[derive(Clone, Copy, Default)]
pub(super) struct FaultCounts {
    pub(super) kills: u64,
    pub(super) stops: u64,
    pub(super) group_stops: u64,
    pub(super) shortages: u64,
}

pub(super) struct Faults {
    starter: PeerStarter,
    device: Device,
    rng: fastrand::Rng,
    pub(super) counts: FaultCounts,
}

impl Faults {
    pub(super) fn new(starter: PeerStarter, device: Device, seed: u64) -> Self {
        Self { starter, device, rng: fastrand::Rng::with_seed(!seed), counts: FaultCounts::default() }
    }

    /// Has a peer on each transport, and no fault, until every kind of operation has succeeded.
    pub(super) fn warm_up(&mut self, actor: &mut Actor) -> Result<()> {
        let mut peers = self.start_on_each_transport(false)?;
        step_until(actor, &mut peers, PATIENCE, |actor| actor.has_done_everything())
            .with_context(|| format!("before every kind of operation had succeeded, at {:?}", actor.counts))?;
        peers.into_iter().try_for_each(PeerProcess::kill)
    }

    /// Has every kind of fault at least once, and goes on until `is_enough`.
    pub(super) fn run(
        &mut self,
        actor: &mut Actor,
        mut is_enough: impl FnMut(&Actor, FaultCounts) -> bool,
    ) -> Result<()> {
        let transports = if self.starter.has_nixl() { &[false, true][..] } else { &[false] };
        loop {
            for &over_nixl in transports {
                self.stop_a_group(actor, over_nixl).context("with several peers stopped")?;
            }
            self.run_short_of_descriptors(actor).context("at a shortage of descriptors")?;
            let end = Instant::now() + self.up_to(Duration::from_secs(5)) + Duration::from_secs(5);
            self.kill_and_stop_at_random(actor, |actor, counts| is_enough(actor, counts) || Instant::now() > end)?;
            if is_enough(actor, self.counts) {
                return Ok(());
            }
        }
    }

    fn up_to(&mut self, most: Duration) -> Duration {
        most.mul_f64(self.rng.f64())
    }

    fn start_on_each_transport(&mut self, expects_shortage: bool) -> Result<Vec<PeerProcess>> {
        [true, false].into_iter().map(|over_nixl| self.starter.start(over_nixl, expects_shortage)).collect()
    }

    /// Returns a peer, and the moment of its first fault.
    fn start_any(&mut self) -> Result<(PeerProcess, Instant)> {
        Ok((self.starter.start(self.rng.u8(..3) == 0, false)?, self.next_moment()))
    }

    /// Some come while a peer is still starting, which on a GPU takes a second or two.
    fn next_moment(&mut self) -> Instant {
        let most_ms = if self.device == Device::Cpu { 500 } else { 6000 };
        Instant::now() + Duration::from_millis(self.rng.u64(..most_ms) >> [0, 0, 0, 4][self.rng.usize(..4)])
    }

    fn kill_and_stop_at_random(
        &mut self,
        actor: &mut Actor,
        mut is_enough: impl FnMut(&Actor, FaultCounts) -> bool,
    ) -> Result<()> {
        let mut peers = (0..USUAL_PEERS).map(|_| self.start_any()).collect::<Result<Vec<_>>>()?;
        while !is_enough(actor, self.counts) {
            actor.step()?;
            for (peer, due) in &mut peers {
                peer.check_alive()?;
                if Instant::now() >= *due {
                    *due = self.disturb(peer)?;
                }
            }
        }
        peers.into_iter().try_for_each(|(peer, _)| peer.kill())
    }

    /// Returns the moment of the next fault.
    fn disturb(&mut self, peer: &mut PeerProcess) -> Result<Instant> {
        match (peer.is_stopped(), self.rng.u8(..4)) {
            (false, 0) => {
                peer.signal(Signal::STOP)?;
                self.counts.stops += 1;
                Ok(Instant::now() + self.up_to(Duration::from_millis(200)))
            }
            (true, 1..) => {
                peer.signal(Signal::CONT)?;
                Ok(self.next_moment())
            }
            _ => {
                let (next, due) = self.start_any()?;
                std::mem::replace(peer, next).kill()?;
                self.counts.kills += 1;
                Ok(due)
            }
        }
    }

    /// Each stopped peer is sent more than its quota. A long message must still reach the one that runs.
    fn stop_a_group(&mut self, actor: &mut Actor, over_nixl: bool) -> Result<()> {
        let mut peers =
            (0..=STOPPED_PEERS).map(|_| self.starter.start(over_nixl, false)).collect::<Result<Vec<_>>>()?;
        wait_until_connected(actor, &mut peers)?;
        for peer in &mut peers[1..] {
            peer.signal(Signal::STOP)?;
            actor.send_long(peer.id())?;
        }
        step_for(actor, &mut peers, self.up_to(Duration::from_millis(200)))?;
        deliver_long(actor, &mut peers[..1], STARVATION_TIMEOUT).context("the peer that runs is STARVED")?;

        for mut peer in peers.split_off(1) {
            if self.rng.bool() {
                peer.kill()?;
            } else {
                peer.signal(Signal::CONT)?;
                peers.push(peer);
            }
        }
        deliver_long(actor, &mut peers, PATIENCE).context("a peer that was continued is stuck")?;
        self.counts.group_stops += 1;
        peers.into_iter().try_for_each(PeerProcess::kill)
    }

    /// This process has next to no descriptors while new peers connect. Connections that stand must last,
    /// and afterwards every peer must get through.
    fn run_short_of_descriptors(&mut self, actor: &mut Actor) -> Result<()> {
        let mut peers = self.start_on_each_transport(true)?;
        wait_until_connected(actor, &mut peers)?;
        let standing: Vec<_> = peers.iter().filter_map(|peer| actor.peer_of(peer.id())).collect();
        peers.extend(self.start_on_each_transport(true)?);

        actor.expects_shortage = true;
        let shortage = DescriptorShortage::begin(self.rng.usize(..4))?;
        let most = Duration::from_secs(if self.device == Device::Cpu { 2 } else { 6 });
        step_for(actor, &mut peers, self.up_to(most))?;
        drop(shortage);

        wait_until_connected(actor, &mut peers)?;
        deliver_long(actor, &mut peers, PATIENCE).context("a peer stays stuck")?;
        ensure!(standing.iter().all(|peer| actor.links.contains_key(peer)), "a standing connection ended");
        peers.into_iter().try_for_each(PeerProcess::kill)?;
        // Operations that the shortage has hit may still be on their way to failing.
        step_until(actor, &mut [], PATIENCE, |actor| actor.links.is_empty() && actor.jobs.any().is_none())
            .context("dead peers stay connected")?;
        actor.expects_shortage = false;
        self.counts.shortages += 1;
        Ok(())
    }
}

fn step_for(actor: &mut Actor, peers: &mut [PeerProcess], time: Duration) -> Result<()> {
    let end = Instant::now() + time;
    step_until(actor, peers, Duration::MAX, |_| Instant::now() >= end)
}

fn wait_until_connected(actor: &mut Actor, peers: &mut [PeerProcess]) -> Result<()> {
    let ids: Vec<_> = peers.iter().map(PeerProcess::id).collect();
    step_until(actor, peers, PATIENCE, |actor| ids.iter().all(|&id| actor.peer_of(id).is_some()))
        .context("a peer CANNOT CONNECT")
}

fn deliver_long(actor: &mut Actor, peers: &mut [PeerProcess], timeout: Duration) -> Result<()> {
    let links = peers.iter().map(|peer| actor.send_long(peer.id())).collect::<Result<Vec<_>>>()?;
    let has_arrived = |actor: &Actor, peer| actor.links.get(peer).is_some_and(|link| link.long_sends == 0);
    step_until(actor, peers, timeout, |actor| links.iter().all(|peer| has_arrived(actor, peer)))
}

/// Holds all but a few of the descriptors that this process may open.
struct DescriptorShortage {
    taken: Vec<File>,
    usual_limit: Rlimit,
}

impl DescriptorShortage {
    fn begin(spare: usize) -> Result<Self> {
        let mut shortage = Self { taken: Vec::new(), usual_limit: getrlimit(Resource::Nofile) };
        // The usual limit may be a million.
        let current = shortage.usual_limit.current.map_or(1024, |limit| limit.min(1024));
        setrlimit(Resource::Nofile, Rlimit { current: Some(current), ..shortage.usual_limit })?;
        shortage.taken.extend(std::iter::from_fn(|| File::open("/dev/null").ok()));
        shortage.taken.truncate(shortage.taken.len().saturating_sub(spare));
        Ok(shortage)
    }
}

impl Drop for DescriptorShortage {
    fn drop(&mut self) {
        // A process may always go back to a soft limit that it has had.
        let _ = setrlimit(Resource::Nofile, self.usual_limit);
    }
}
