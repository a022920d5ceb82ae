//! Leases, several at a time. The owner fills a slot for each offer, and overwrites it as soon as the offer has
//! ended, whatever its reader is doing. Now and then it drops a cache and registers another.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use spinlane::{Blocks, Completion, Device, Endpoint, ErrorKind, Lane, Offer, Operation, Options, Path, Peer};

use super::actor::Actor;
use super::caches::{BLOCKS_PER_SLOT, Backing, SLOT_BYTES, SlotCache};
use super::jobs::{Expected, Job, LeaseCall, Message, may_fail_by_haste};
use super::side_jobs::{LEASE, PULLING};

const SLOTS_PER_CACHE: usize = 8;
const MAX_LEASES_AT_ONCE: usize = 4;
const MAX_RELEASES: u8 = 3;
/// One group of offers in this many retires a cache.
const RETIREMENT_PERIOD: u32 = 4;
const MAX_STALL: Duration = Duration::from_millis(4);
/// Longer than any stop of the run, and shorter than it takes an operation to count as hung.
const PATIENT_TIMEOUT: Duration = Duration::from_secs(20);

fn patient() -> Options {
    Options::new().timeout(PATIENT_TIMEOUT)
}

/// What the owner's note tells the reader, after the key.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
struct Terms {
    /// Neither side hurries or cancels, so only a lost peer explains a failure.
    is_patient: bool,
    is_once: bool,
    /// The reader can map the owner's cache.
    is_direct: bool,
    is_on_gpu: bool,
}

struct OpenOffer {
    operation: Operation,
    peer: Peer,
}

/// The owner's side.
pub(super) struct Offers {
    /// The first is plain, is registered with NIXL, and stays.
    caches: Vec<SlotCache>,
    /// This cache takes no more offers, and is replaced once it has none.
    retiring: Option<usize>,
    /// By their keys.
    open: HashMap<u64, OpenOffer>,
}

impl Offers {
    pub(super) fn new(lane: &mut Lane, device: Device, far: Option<Endpoint>) -> Result<Self> {
        let mut backings = vec![Backing::Plain(device), Backing::Shareable(device), Backing::Shareable(Device::Cpu)];
        backings.extend((device != Device::Cpu).then_some(Backing::Allocated(device)));
        let caches: Vec<_> = backings
            .into_iter()
            .map(|backing| SlotCache::new(lane, backing, SLOTS_PER_CACHE))
            .collect::<Result<_>>()?;
        far.map(|far| caches[0].register_with_nixl(lane, far)).transpose()?;
        Ok(Self { caches, retiring: None, open: HashMap::new() })
    }
}

impl Actor {
    pub(super) fn offer_some(&mut self, peer: Peer) -> Result<()> {
        (0..self.rng.usize(1..=MAX_LEASES_AT_ONCE)).try_for_each(|_| self.offer(peer))?;
        if self.offers.retiring.is_none() && self.rng.u32(..RETIREMENT_PERIOD) == 0 {
            self.offers.retiring = Some(self.rng.usize(1..self.offers.caches.len()));
        }
        self.replace_retired_cache()
    }

    fn offer(&mut self, peer: Peer) -> Result<()> {
        let (seed, endpoint, cache) =
            (self.rng.u64(..), self.endpoint_of(peer), self.rng.usize(..self.offers.caches.len()));
        if self.offers.retiring == Some(cache) {
            return Ok(());
        }
        let Some(slot) = self.offers.caches[cache].free_slots.pop_front() else { return Ok(()) };
        self.offers.caches[cache].fill(slot, seed)?;
        let (backing, device) = (self.offers.caches[cache].backing, self.offers.caches[cache].device());
        let terms = Terms {
            is_patient: self.rng.u8(..3) == 0,
            is_once: self.rng.bool(),
            is_direct: !matches!(backing, Backing::Plain(_)) && device == self.device && endpoint == self.endpoints[0],
            is_on_gpu: device != Device::Cpu,
        };
        let options = if terms.is_patient { patient() } else { self.hasty() };
        // Its note may be lost, so even a patient offer may time out.
        let call = LeaseCall::Offer { cache, slot, seed, is_once: terms.is_once };
        let (token, cache) = (self.begin(peer, Job::Lease(call, Expected::Either)), &self.offers.caches[cache]);
        let ids = cache.ids_of(slot);
        let offer = Offer::new(&cache.registered, &ids).once(terms.is_once);
        let operation = self.lane.offer(token, endpoint, &seed.to_le_bytes(), &offer, &options)?;
        self.offers.open.insert(seed, OpenOffer { operation, peer });
        let note = [&seed.to_le_bytes()[..], &serde_json::to_vec(&terms)?].concat();
        self.tell(peer, Message::Note { kind: LEASE }, &note)
    }

    pub(super) fn cancel_offer(&mut self, seed: u64) -> Result<()> {
        self.offers.open.get(&seed).map_or(Ok(()), |offer| Ok(self.lane.cancel(offer.operation)?))
    }

    /// Its reader may have left before it asked for them.
    pub(super) fn cancel_offers_to(&mut self, peer: Peer) -> Result<()> {
        let mut offers = self.offers.open.values().filter(|offer| offer.peer == peer);
        offers.try_for_each(|offer| Ok(self.lane.cancel(offer.operation)?))
    }

    /// The reader pulls before each of its releases, and makes all its calls at once.
    pub(super) fn read_lease(&mut self, peer: Peer, seed: u64, terms: &[u8]) -> Result<()> {
        let (terms, releases): (Terms, _) = (serde_json::from_slice(terms)?, self.rng.u8(1..=MAX_RELEASES));
        let expected = if terms.is_patient { Expected::Success } else { Expected::Either };
        let is_counted = releases > 1 || self.rng.bool();
        if self.rng.bool() {
            self.pull(peer, seed, terms, expected)?;
        }
        for _ in 0..releases {
            self.pull(peer, seed, terms, expected)?;
            let options = if terms.is_patient { patient() } else { Options::new().timeout(Duration::from_secs(1)) };
            let options = if is_counted { options.readers(releases.into()) } else { options };
            let token = self.begin(peer, Job::Lease(LeaseCall::Other, expected));
            self.lane.release_lease(token, peer, &seed.to_le_bytes(), &options)?;
        }
        if terms.is_patient && terms.is_once {
            self.pull(peer, seed, terms, Expected::Failure(ErrorKind::Stale))?;
        }
        if !terms.is_patient && self.rng.bool() {
            // The owner answers the pulls, cancels the offer and overwrites it, while this side may be late to copy.
            self.tell(peer, Message::Note { kind: PULLING }, &seed.to_le_bytes())?;
            std::thread::sleep(MAX_STALL.mul_f64(self.rng.f64()));
        }
        Ok(())
    }

    fn pull(&mut self, peer: Peer, seed: u64, terms: Terms, expected: Expected) -> Result<()> {
        let Some(slot) = self.destination.free_slots.pop_front() else { return Ok(()) };
        let options = if terms.is_patient { patient() } else { self.hasty() };
        let options = if self.rng.u8(..4) == 0 { options.background() } else { options };
        // A process that is short of descriptors may be unable to map a cache.
        let can_be_direct = terms.is_direct && !self.expects_shortage;
        let pool = if terms.is_on_gpu && self.rng.bool() { Path::DeviceSlot } else { Path::HostSlot };
        let (options, path) = match self.rng.u8(..4) {
            _ if !can_be_direct => (options, None),
            0 => (options.path(pool), Some(pool)),
            1 => (options.path(Path::Direct), Some(Path::Direct)),
            _ => (options, Some(Path::Direct)),
        };
        let token = self.begin(peer, Job::Lease(LeaseCall::Pull { slot, seed, path }, expected));
        let (positions, ids): ([u32; BLOCKS_PER_SLOT], _) =
            (std::array::from_fn(|position| position as u32), self.destination.ids_of(slot));
        let (cache, blocks) = (&self.destination.registered, Blocks::new(&positions, &ids));
        let pull = self.lane.pull(token, peer, &seed.to_le_bytes(), cache, &blocks, &options)?;
        if terms.is_patient { Ok(()) } else { self.maybe_cancel(pull) }
    }

    pub(super) fn on_lease_completion(
        &mut self,
        peer: Peer,
        call: LeaseCall,
        expected: Expected,
        completion: &Completion,
    ) -> Result<()> {
        match (completion.error(), expected) {
            (None, Expected::Failure(kind)) => bail!("it SUCCEEDED, and should have failed with {kind}"),
            (None, _) => {}
            (Some(error), Expected::Failure(kind)) if error.kind() == kind => {}
            (Some(error), _) => {
                let is_allowed = expected == Expected::Either && may_fail_by_haste(error.kind());
                ensure!(is_allowed || self.may_end_a_connection(error.kind()), "it failed: {error}");
                self.counts.failures += 1;
            }
        }
        match (call, completion.status) {
            (LeaseCall::Pull { slot, seed, path }, Ok(())) => {
                self.destination.check(slot, seed)?;
                ensure!(path.is_none() || path == completion.path || self.expects_shortage, "it took the WRONG PATH");
                self.counts.pulls += 1;
                self.counts.direct_pulls += u64::from(completion.path == Some(Path::Direct));
                self.counts.bytes += SLOT_BYTES as u64;
            }
            (LeaseCall::Pull { .. }, Err(ErrorKind::PeerGone)) => self.counts.orphaned_pulls += 1,
            (LeaseCall::Pull { slot, seed, .. }, Err(ErrorKind::Stale)) if completion.path.is_some() => {
                self.counts.interrupted_pulls += 1;
                self.counts.overwritten_pulls +=
                    u64::from(!completion.held && self.destination.has_part_of(slot, !seed));
            }
            (LeaseCall::Offer { seed, is_once, .. }, _) => {
                self.offers.open.remove(&seed).context("it is not among the open offers")?;
                if is_once && self.links.contains_key(&peer) && completion.status.is_ok() {
                    self.offer_retired_key(peer, seed)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// It must be refused, so it needs no blocks.
    fn offer_retired_key(&mut self, peer: Peer, seed: u64) -> Result<()> {
        let token = self.begin(peer, Job::Lease(LeaseCall::Other, Expected::Failure(ErrorKind::KeyInUse)));
        let (endpoint, offer) = (self.endpoint_of(peer), Offer::new(&self.offers.caches[0].registered, &[]));
        self.lane.offer(token, endpoint, &seed.to_le_bytes(), &offer, &patient())?;
        Ok(())
    }

    /// Nothing in this process touches the call's slot any more.
    pub(super) fn free_lease_slot(&mut self, call: LeaseCall) -> Result<()> {
        match call {
            LeaseCall::Offer { cache, slot, seed, .. } => {
                self.offers.caches[cache].fill(slot, !seed)?;
                self.offers.caches[cache].free_slots.push_back(slot);
                return self.replace_retired_cache();
            }
            LeaseCall::Pull { slot, .. } => self.destination.free_slots.push_back(slot),
            LeaseCall::Other => {}
        }
        Ok(())
    }

    /// The new cache is of the same kind, so that the process holds as much as before.
    fn replace_retired_cache(&mut self) -> Result<()> {
        let Offers { caches, retiring, .. } = &mut self.offers;
        let Some(index) = retiring.take_if(|&mut index| caches[index].is_unused()) else { return Ok(()) };
        if self.expects_shortage {
            let Ok(cache) = SlotCache::new(&mut self.lane, caches[index].backing, SLOTS_PER_CACHE) else {
                return Ok(());
            };
            caches[index] = cache;
        } else {
            let old = caches.remove(index);
            let cache = if self.rng.bool() {
                old.register_again(&mut self.lane)
            } else {
                // The new memory may then have the old one's addresses.
                let backing = old.backing;
                drop(old);
                SlotCache::new(&mut self.lane, backing, SLOTS_PER_CACHE)
            };
            caches.insert(index, cache.context("cannot replace a cache")?);
        }
        self.counts.replaced_caches += 1;
        Ok(())
    }
}
