//! An endpoint's NIXL agent, and what goes with it. The lane has it in each pass. The endpoint's NIXL
//! thread and the lane's caller take it for slow work, and the lane goes without meanwhile.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::CString;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::editions::RemoteEditions;
use super::link::agent_name;
use super::network::Network;
use super::to_control::ToNixlControl;
use crate::copy::StagingPool;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Region, Span};
use crate::relay::link::Link;
use crate::relay::to_endpoint::DialPurpose;
use crate::relay::wire::codec::{Decoder, Field};
use crate::relay::wire::metadata::Metadata;
use crate::relay::wire::ranges::{MAX_RANGES, RegisteredRange};
use crate::relay::wire::record::{HEADER_BYTES, Record};
use crate::sys::nixl::MemorySite;
use crate::threads::Mailbox;

/// A peer that no link uses is probed at its first few heartbeats, since it has most likely just gone, and then
/// at every so many. It is forgotten after an hour of them.
const HEARTBEATS_PER_PROBE: u32 = 5;
const MAX_IDLE_HEARTBEATS: u32 = 18_000;

pub(crate) struct SharedAgent {
    /// None once the endpoint has closed.
    state: Mutex<Option<AgentState>>,
    /// The lock is not fair, and a spinning lane would always win it.
    waiters: AtomicUsize,
}

pub(crate) struct AgentState {
    /// First, so that it drops before the regions and the staging buffers.
    pub(super) network: Box<dyn Network>,
    pub(super) metadata: Metadata,
    pub(super) max_peers: usize,
    encoded_metadata: Option<Arc<[u8]>>,
    /// The regions that are registered, by id.
    pub(super) regions: BTreeMap<u64, Arc<Region>>,
    /// Ranges of earlier editions, which NIXL keeps until every peer has confirmed the current one.
    pub(super) withdrawn: Vec<RegisteredRange>,
    /// Whether some peer's edition is still to be confirmed.
    owes_confirmations: bool,
    /// There has been a new edition at one end or the other, so requests that the lane has kept must not be posted.
    pub(super) has_stale_requests: bool,
    /// How many links found no staging buffer in the lane's last pass, and had none.
    pub(super) starved_links: usize,
    /// More buffers for them, which are registered and which the lane has yet to take.
    pub(super) new_staging: Option<StagingPool>,
    /// The agents that are loaded, by incarnation. UCX keeps the socket of a living peer that it has been
    /// told to forget, so a peer stays loaded until it has gone, and its next link has the same connection.
    remotes: BTreeMap<u64, RemoteUse>,
    /// Those that NIXL has dropped on failing to load them again. Their reads fail, but may go on.
    pub(super) unloaded: BTreeSet<u64>,
    /// The links that get heartbeats, by id.
    pub(super) heartbeats: BTreeMap<u64, Heartbeat>,
    /// The links whose `Hello` has no answer yet.
    pub(super) calls: Vec<(Box<Link>, DialPurpose)>,
    /// The links that the lane has yet to take in. It does so before it reads the inbox.
    pub(crate) arrivals: VecDeque<(Box<Link>, Option<DialPurpose>)>,
    /// Whole notifications, each after its length.
    pub(crate) inbox: Vec<u8>,
    pub(super) control: Arc<Mailbox<ToNixlControl>>,
}

#[derive(Default)]
struct RemoteUse {
    /// Calls count too.
    links: usize,
    /// How many heartbeats there have been since it last had a link.
    idle_heartbeats: u32,
    /// Otherwise it may never have loaded us.
    was_linked: bool,
    /// The version of its ranges that was loaded last.
    loaded_version: (u32, usize),
    editions: RemoteEditions,
}

pub(super) struct Heartbeat {
    agent_name: CString,
    pub(super) has_failed: bool,
}

impl SharedAgent {
    pub(super) fn new(state: AgentState) -> Self {
        Self { state: Mutex::new(Some(state)), waiters: AtomicUsize::new(0) }
    }

    #[inline]
    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, Option<AgentState>>> {
        // Relaxed: the count is a courtesy, and the lock orders everything.
        if self.waiters.load(Ordering::Relaxed) > 0 { None } else { self.state.try_lock().ok() }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Option<AgentState>> {
        self.waiters.fetch_add(1, Ordering::Relaxed);
        let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        self.waiters.fetch_sub(1, Ordering::Relaxed);
        state
    }

    pub(super) fn with<T>(&self, work: impl FnOnce(&mut AgentState) -> Result<T>) -> Result<T> {
        work(self.lock().as_mut().ok_or(ErrorKind::Closed)?)
    }

    /// When this returns, NIXL touches no memory of ours any more.
    pub(crate) fn shut(&self) {
        *self.lock() = None;
    }
}

impl AgentState {
    pub(crate) fn new(
        network: Box<dyn Network>,
        metadata: Metadata,
        max_peers: usize,
        control: Arc<Mailbox<ToNixlControl>>,
    ) -> Self {
        Self {
            network,
            metadata,
            max_peers,
            encoded_metadata: None,
            regions: BTreeMap::new(),
            withdrawn: Vec::new(),
            owes_confirmations: false,
            has_stale_requests: false,
            starved_links: 0,
            new_staging: None,
            remotes: BTreeMap::new(),
            unloaded: BTreeSet::new(),
            heartbeats: BTreeMap::new(),
            calls: Vec::new(),
            arrivals: VecDeque::new(),
            inbox: Vec::with_capacity(64 << 10),
            control,
        }
    }

    /// Registers what of `span` is not registered yet.
    ///
    /// # Safety
    /// It stays mapped until it is unregistered or the agent is shut.
    #[expect(unsafe_code)]
    pub(crate) unsafe fn register(&mut self, span: Span) -> Result<()> {
        while let Some(gap) = self.metadata.ranges.first_gap(span) {
            if self.metadata.ranges.all().len() == MAX_RANGES {
                return Err(Error::limit(
                    ErrorKind::Full,
                    "an endpoint's limit of registrations",
                    MAX_RANGES + 1,
                    MAX_RANGES,
                ));
            }
            let place = self.place_of(RegisteredRange { span: gap, edition: self.metadata.ranges.edition() });
            // SAFETY: the caller vouches for it.
            unsafe { self.network.register(gap.address, gap.len, place) }?;
            self.metadata.ranges.insert(gap);
            self.encoded_metadata = None;
        }
        Ok(())
    }

    fn place_of(&self, range: RegisteredRange) -> MemorySite {
        MemorySite { gpu: range.span.on_gpu.then_some(self.metadata.gpu), edition: range.edition }
    }

    pub(crate) fn encoded_metadata(&mut self) -> Result<Arc<[u8]>> {
        if self.encoded_metadata.is_none() {
            self.metadata.nixl = self.network.metadata()?;
        }
        Ok(self.encoded_metadata.get_or_insert_with(|| self.metadata.encode().into()).clone())
    }

    /// Gives a peer's metadata to NIXL, or a later version of it.
    pub(super) fn load(&mut self, metadata: &Metadata) -> Result<()> {
        let incarnation = metadata.profile.incarnation;
        let loaded = self.network.load(&agent_name(incarnation), &metadata.nixl);
        if loaded.is_ok() {
            self.unloaded.remove(&incarnation);
            self.remotes.entry(incarnation).and_modify(|remote| remote.loaded_version = metadata.ranges.version());
        } else if self.remotes.get(&incarnation).is_some_and(|remote| remote.links > 0) {
            self.unloaded.insert(incarnation);
        }
        if !loaded? {
            return Err(Error::fixed(ErrorKind::Protocol, "the peer's metadata names another agent"));
        }
        Ok(())
    }

    /// Loads a peer for one more link. It gets a new connection if its last has broken.
    pub(super) fn retain_remote(&mut self, metadata: &Metadata) -> Result<()> {
        let incarnation = metadata.profile.incarnation;
        if self.remotes.get(&incarnation).is_none_or(|remote| remote.links == 0) {
            self.network.check_can_connect()?;
        }
        if self.remotes.get(&incarnation).is_some_and(|remote| remote.links == 0)
            && has_gone(&mut *self.network, incarnation)
        {
            self.network.forget(&agent_name(incarnation));
        }
        // Read threads load only the last version, so an older one would take ranges from the links that there are.
        let is_outdated = |remote: &RemoteUse| remote.links > 0 && metadata.ranges.version() < remote.loaded_version;
        if self.unloaded.contains(&incarnation) || !self.remotes.get(&incarnation).is_some_and(is_outdated) {
            self.load(metadata)?;
        }
        let first_use = || RemoteUse { loaded_version: metadata.ranges.version(), ..RemoteUse::default() };
        let remote = self.remotes.entry(incarnation).or_insert_with(first_use);
        (remote.links, remote.idle_heartbeats) = (remote.links + 1, 0);
        remote.editions.introduce(metadata);
        // It may have connected by metadata of an earlier edition. A failure shows in the handshake.
        if self.metadata.ranges.edition() > 0 {
            let _ = self.network.notify(&agent_name(incarnation), &remote.editions.announcement(&self.metadata));
        }
        Ok(())
    }

    /// Undoes `retain_remote`, once the link has no read in flight.
    pub(super) fn release_remote(&mut self, incarnation: u64) {
        self.remotes.entry(incarnation).and_modify(|remote| remote.links -= 1);
    }

    pub(super) fn add_arrival(&mut self, mut link: Box<Link>, purpose: Option<DialPurpose>) {
        let nixl = link.transport.expect_nixl();
        self.heartbeats.insert(nixl.id, Heartbeat { agent_name: nixl.agent_name.clone(), has_failed: false });
        self.remotes.entry(nixl.metadata.profile.incarnation).and_modify(|remote| remote.was_linked = true);
        self.arrivals.push_back((link, purpose));
    }

    /// Shows each peer that we are there, and has NIXL forget those that have gone and that no link uses.
    pub(crate) fn send_heartbeats(&mut self) {
        for (id, heartbeat) in self.heartbeats.iter_mut().filter(|(_, heartbeat)| !heartbeat.has_failed) {
            let mut header = [0; HEADER_BYTES];
            header[..8].copy_from_slice(&id.to_le_bytes());
            heartbeat.has_failed = self.network.notify(&heartbeat.agent_name, &header).is_err();
        }
        self.remotes.retain(|&incarnation, remote| {
            remote.idle_heartbeats += u32::from(remote.links == 0);
            let idle = remote.idle_heartbeats;
            let is_probe_due = idle > 0 && (idle < HEARTBEATS_PER_PROBE || idle.is_multiple_of(HEARTBEATS_PER_PROBE));
            let is_over = idle > MAX_IDLE_HEARTBEATS || (is_probe_due && has_gone(&mut *self.network, incarnation));
            if is_over {
                self.unloaded.remove(&incarnation);
                self.network.forget(&agent_name(incarnation));
            }
            !is_over
        });
    }

    /// Makes progress, and puts what has come in the inbox or, for a handshake, where it belongs.
    #[inline]
    pub(crate) fn poll(&mut self) {
        let (inbox, mut handshakes) = (&mut self.inbox, Vec::new());
        self.network.take_notifications(&mut |bytes| {
            let mut reader = Decoder(bytes);
            match reader.take::<(u64, u64)>() {
                Some((link, 0)) if !reader.0.is_empty() => handshakes.push((link, reader.0.to_vec())),
                _ => bytes.put(inbox),
            }
        });
        for (link, bytes) in handshakes {
            self.on_handshake(link, bytes);
        }
        if self.owes_confirmations {
            self.confirm_editions();
        }
    }

    #[cold]
    fn on_handshake(&mut self, id: u64, bytes: Vec<u8>) {
        let call = self.calls.iter_mut().position(|(link, _)| link.transport.expect_nixl().id == id);
        match (Record::decode(&mut Decoder(&bytes)), call) {
            (Some(Record::Hello { secret, metadata }), None) if secret == self.metadata.secret => {
                self.control.post(ToNixlControl::Hello { id, metadata: metadata.to_vec() });
            }
            (Some(Record::Welcome {}), Some(call)) => {
                let (link, purpose) = self.calls.swap_remove(call);
                self.add_arrival(link, Some(purpose));
                self.control.post(ToNixlControl::StopDialing(purpose));
            }
            (Some(Record::Refusal { reason }), Some(call)) => {
                let reason = ErrorKind::from_code(reason.into()).unwrap_or(ErrorKind::Protocol);
                let error = Error::new(reason, format!("the peer refused the connection: {reason}"));
                self.control.post(ToNixlControl::Failed(self.calls[call].1, error));
            }
            (Some(Record::NewEdition { secret, edition }), _) if secret == self.metadata.secret => {
                self.remotes.entry(id).and_modify(|remote| remote.editions.on_announced(edition));
                self.owes_confirmations = true;
            }
            (Some(Record::EditionInUse { secret, edition }), _) if secret == self.metadata.secret => {
                let confirm =
                    |remote: &mut RemoteUse| remote.editions.confirmed = remote.editions.confirmed.max(edition);
                self.remotes.entry(id).and_modify(confirm);
            }
            _ => {}
        }
    }
}

/// Unregistering, at both ends. [`editions`](super::editions) tells how it goes.
impl AgentState {
    /// Of a peer that a link uses.
    #[inline]
    pub(super) fn editions_of(&mut self, incarnation: u64) -> &mut RemoteEditions {
        &mut self.remotes.get_mut(&incarnation).expect("a link keeps its peer loaded").editions
    }

    pub(super) fn is_linked_with_first_release(&self) -> bool {
        self.remotes.values().any(|remote| remote.links > 0 && !remote.editions.can_confirm)
    }

    /// Starts an edition without the ranges in `span`, which the lane no longer uses.
    pub(super) fn withdraw(&mut self, span: Span) {
        self.withdrawn.extend(self.metadata.ranges.remove(span));
        (self.encoded_metadata, self.has_stale_requests) = (None, true);
    }

    /// How many peers may still read by an earlier edition. With `must_announce` they are told of this one again.
    ///
    /// A peer whose link has ended counts for as long as NIXL's connection lasts, since it may only have been stopped.
    pub(super) fn count_unconfirmed(&mut self, must_announce: bool) -> usize {
        let (edition, can_probe, mut count) = (self.metadata.ranges.edition(), self.network.can_probe(), 0);
        for (&incarnation, RemoteUse { links, was_linked, editions, .. }) in &mut self.remotes {
            if editions.confirmed >= edition || !(*links > 0 || (*was_linked && can_probe)) {
                continue;
            }
            if must_announce
                && self.network.notify(&agent_name(incarnation), &editions.announcement(&self.metadata)).is_err()
            {
                editions.confirmed = edition;
            } else {
                count += 1;
            }
        }
        count
    }

    /// Has NIXL drop the withdrawn ranges. Call this only when no peer is unconfirmed.
    pub(super) fn unregister_withdrawn(&mut self) -> Result<()> {
        self.encoded_metadata = None;
        while let Some(&range) = self.withdrawn.last() {
            // SAFETY: the lane had no read into it when it was withdrawn, and drops its stale requests.
            #[expect(unsafe_code)]
            unsafe { self.network.unregister(range.span.address, self.place_of(range)) }?;
            self.withdrawn.pop();
        }
        Ok(())
    }

    #[cold]
    fn confirm_editions(&mut self) {
        self.owes_confirmations = false;
        for (&incarnation, remote) in &mut self.remotes {
            if let Some(confirmation) = remote.editions.take_confirmation(&self.metadata) {
                self.has_stale_requests = true;
                // The next heartbeat finds a broken connection too.
                let _ = self.network.notify(&agent_name(incarnation), &confirmation);
            }
            self.owes_confirmations |= remote.editions.owes_confirmation();
        }
    }
}

/// Whether the connection to a peer is known to be broken. The probe is a heartbeat of no link, which a peer drops.
fn has_gone(network: &mut dyn Network, incarnation: u64) -> bool {
    network.can_probe() && network.notify(&agent_name(incarnation), &[0; HEADER_BYTES]).is_err()
}
