//! The thread that does an endpoint's slow NIXL work: handshakes, heartbeats, and adding staging buffers.
//! It needs nothing of the lane, which may not be polled for a long time.

use std::os::fd::AsFd;
use std::sync::Arc;

use super::agent::SharedAgent;
use super::handshake;
use super::liveness::HEARTBEAT_NS;
use super::reads::STAGING_BUFFER_BYTES;
use super::rendezvous::{self, ListenerThread, MetadataListener};
use super::same_host::socket_of;
use super::silence::SilenceTimer;
use super::to_control::{DialTarget, ToNixlControl};
use super::token::Token;
use crate::copy::StagingPool;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Locality;
use crate::relay::to_endpoint::{DialPurpose, EndpointMailbox, ToEndpoint};
use crate::relay::transport::shm::control::{Dial, ToControl};
use crate::relay::wire::address::Address;
use crate::relay::wire::metadata::Metadata;
use crate::sys::cpu::CpuMask;
use crate::sys::nixl::MemorySite;
use crate::sys::poll::{Waker, wait_readable};
use crate::sys::{NEVER, now_ns, random};
use crate::threads::Mailbox;

/// A new connection advances only while both agents are polled, so for a while this thread polls often.
const HANDSHAKE_NAP_NS: u64 = 1_000_000;
const HANDSHAKE_POLLING_NS: u64 = 500_000_000;
const REDIAL_NS: u64 = 50_000_000;
/// Beyond this, notifications wait in the network for the lane.
const MAX_INBOX_BYTES: usize = 16 << 20;
/// Staging buffers are added in multiples of this.
const STAGING_STEP: usize = 16;

struct DialAttempt {
    purpose: DialPurpose,
    target: DialTarget,
    may_use_shm: bool,
    stage: DialStage,
    due_ns: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum DialStage {
    Waiting,
    Fetching,
    Calling,
}

pub(super) struct NixlControlSettings {
    pub(super) core: EndpointMailbox,
    pub(super) agent: Arc<SharedAgent>,
    /// This thread's own, and what posting to it wakes.
    pub(super) mailbox: Arc<Mailbox<ToNixlControl>>,
    pub(super) waker: Arc<Waker>,
    pub(super) shm_control: Arc<Mailbox<ToControl>>,
    pub(super) listener: Option<MetadataListener>,
    pub(super) token: Token,
    pub(super) peer_timeout_ns: u64,
    pub(super) locality: Locality,
    pub(super) cores: CpuMask,
}

pub(super) struct NixlControl {
    settings: NixlControlSettings,
    _listener: Option<ListenerThread>,
    attempts: Vec<DialAttempt>,
    heartbeat_at_ns: u64,
    polls_often_until_ns: u64,
    /// The last try to add staging buffers failed, and there has been a warning.
    lacks_staging: bool,
}

impl NixlControl {
    pub(super) fn new(mut settings: NixlControlSettings) -> Result<Self> {
        let NixlControlSettings { listener, agent, token, mailbox, cores, .. } = &mut settings;
        let start = |listener: MetadataListener| listener.start(agent.clone(), token.clone(), mailbox.clone(), *cores);
        let listener = listener.take().map(start).transpose()?;
        Ok(Self {
            settings,
            _listener: listener,
            attempts: Vec::new(),
            heartbeat_at_ns: 0,
            polls_often_until_ns: 0,
            lacks_staging: false,
        })
    }

    pub(super) fn run(mut self) {
        loop {
            self.settings.waker.clear();
            while let Some(message) = self.settings.mailbox.take() {
                if matches!(message, ToNixlControl::Stop) {
                    return;
                }
                self.on_message(message);
            }
            let wake_at_ns = self.on_time();
            wait_readable(self.settings.waker.as_fd(), wake_at_ns);
        }
    }

    fn on_message(&mut self, message: ToNixlControl) {
        match message {
            ToNixlControl::Dial { purpose, target, may_use_shm } => {
                self.attempts.push(DialAttempt { purpose, target, may_use_shm, stage: DialStage::Waiting, due_ns: 0 });
            }
            ToNixlControl::StopDialing(purpose) => drop(self.end_attempt(purpose)),
            ToNixlControl::Fetched(purpose, metadata) => {
                self.call(purpose, &metadata).unwrap_or_else(|error| self.fail(purpose, error))
            }
            ToNixlControl::Failed(purpose, error) => self.fail(purpose, error),
            ToNixlControl::Hello { id, metadata } => {
                self.polls_often_until_ns = now_ns() + HANDSHAKE_POLLING_NS;
                if let Err(error) = self.settings.agent.with(|state| handshake::answer_hello(state, id, &metadata)) {
                    self.settings.core.post(ToEndpoint::Refused(error.logged()));
                }
            }
            ToNixlControl::Called => self.polls_often_until_ns = now_ns() + HANDSHAKE_POLLING_NS,
            ToNixlControl::Refused(reason) => self.settings.core.post(ToEndpoint::Refused(reason)),
            ToNixlControl::Stop => {}
        }
    }

    /// Does what is due, and says when to come back.
    fn on_time(&mut self) -> u64 {
        let now_ns = now_ns();
        while let Some(attempt) = self.attempts.iter_mut().find(|attempt| attempt.due_ns <= now_ns) {
            let (purpose, stage) = (attempt.purpose, attempt.stage);
            (attempt.stage, attempt.due_ns) = (DialStage::Fetching, NEVER);
            let step = match (stage, attempt.target.clone()) {
                (DialStage::Calling, _) => Err(Error::fixed(
                    ErrorKind::Unreachable,
                    "the peer does not answer over NIXL; check UCX_NET_DEVICES and firewalls on both hosts",
                )),
                (_, DialTarget::Metadata(metadata)) => self.call(purpose, &metadata),
                (_, DialTarget::Listener(address)) => self.fetch(purpose, address),
            };
            step.unwrap_or_else(|error| self.fail(purpose, error));
        }
        let (is_heartbeat_due, mut starved_links) = (self.heartbeat_at_ns <= now_ns, 0);
        if let Some(state) = self.settings.agent.lock().as_mut() {
            if state.inbox.len() < MAX_INBOX_BYTES {
                state.poll();
            }
            if is_heartbeat_due {
                state.send_heartbeats();
                if state.new_staging.is_none() {
                    starved_links = std::mem::take(&mut state.starved_links);
                }
            }
        }
        if starved_links > 0 {
            let added = self.add_staging(starved_links.next_multiple_of(STAGING_STEP));
            if let (false, Err(error)) = (std::mem::replace(&mut self.lacks_staging, added.is_err()), added) {
                tracing::warn!("reads over NIXL wait for staging buffers that other peers hold: {error}");
            }
        }
        if is_heartbeat_due {
            self.heartbeat_at_ns = now_ns + HEARTBEAT_NS;
        }
        let nap_ends_ns =
            if now_ns < self.polls_often_until_ns { now_ns + HANDSHAKE_NAP_NS } else { self.heartbeat_at_ns };
        self.attempts.iter().map(|attempt| attempt.due_ns).fold(nap_ends_ns, u64::min)
    }

    /// Nothing takes a buffer back from a read of a stopped peer, so the other peers need new ones.
    fn add_staging(&self, buffers: usize) -> Result<()> {
        let staging = StagingPool::new(buffers, STAGING_BUFFER_BYTES, self.settings.locality)?;
        // After a failure the buffers are freed outside the lock, since unpinning is slow.
        let (span, mut staging) = (staging.span(), Some(staging));
        self.settings.agent.with(|state| {
            // SAFETY: the buffers go to the agent's state and then to the lane, and both outlive the network.
            #[expect(unsafe_code)]
            let registered = unsafe { state.network.register(span.address, span.len, MemorySite::HOST) };
            registered.map(|()| state.new_staging = staging.take())
        })
    }

    fn attempt(&mut self, purpose: DialPurpose) -> Option<&mut DialAttempt> {
        self.attempts.iter_mut().find(|attempt| attempt.purpose == purpose)
    }

    fn end_attempt(&mut self, purpose: DialPurpose) -> Option<DialAttempt> {
        if let Some(state) = self.settings.agent.lock().as_mut() {
            handshake::cancel_call(state, purpose);
        }
        let position = self.attempts.iter().position(|attempt| attempt.purpose == purpose)?;
        Some(self.attempts.swap_remove(position))
    }

    fn fail(&mut self, purpose: DialPurpose, error: Error) {
        let Some(attempt) = self.end_attempt(purpose) else { return };
        match (error.kind(), &attempt.target) {
            (kind, DialTarget::Listener(_)) if purpose.redials_after(kind) => {
                self.attempts.push(DialAttempt { stage: DialStage::Waiting, due_ns: now_ns() + REDIAL_NS, ..attempt });
                self.settings.core.post(ToEndpoint::StillDialing(purpose, error));
            }
            (kind, DialTarget::Listener(address)) => self
                .settings
                .core
                .post(ToEndpoint::DialFailed(purpose, Error::new(kind, format!("{address}: {error}")))),
            _ => self.settings.core.post(ToEndpoint::DialFailed(purpose, error)),
        }
    }

    /// Hands the attempt to the control thread, if it may use shared memory and the peer is on this host.
    fn tries_shm(&mut self, purpose: DialPurpose, incarnation: u64) -> Result<bool> {
        if self.attempt(purpose).is_some_and(|attempt| attempt.may_use_shm)
            && let Some(address) = socket_of(incarnation)?
        {
            self.end_attempt(purpose);
            let dial = Dial { address, purpose, is_found: true };
            self.settings.shm_control.post(ToControl::Dial(self.settings.core.endpoint, dial));
            return Ok(true);
        }
        Ok(false)
    }

    /// Resolving and connecting may block, so each has a thread.
    fn fetch(&mut self, purpose: DialPurpose, address: Address) -> Result<()> {
        if let DialPurpose::Get { owner } = purpose
            && self.tries_shm(purpose, owner)?
        {
            return Ok(());
        }
        let (mailbox, token) = (self.settings.mailbox.clone(), self.settings.token.clone());
        let core = self.settings.core.clone();
        let fetch = move || {
            let post = |message| core.post(message);
            let timer = SilenceTimer::start(purpose, &post);
            match timer.resolve(address.host_port()).and_then(|places| rendezvous::fetch(&places, &token, &timer)) {
                Ok(metadata) => mailbox.post(ToNixlControl::Fetched(purpose, Arc::new(metadata))),
                Err(error) => mailbox.post(ToNixlControl::Failed(purpose, error)),
            }
        };
        self.settings.cores.spawn("spinlane-dial", fetch).map(drop)
    }

    fn call(&mut self, purpose: DialPurpose, metadata: &Metadata) -> Result<()> {
        let incarnation = metadata.profile.incarnation;
        if matches!(purpose, DialPurpose::Get { owner } if owner != incarnation) {
            return Err(ErrorKind::Stale.into());
        }
        if self.attempt(purpose).is_none_or(|attempt| attempt.stage != DialStage::Fetching)
            || self.tries_shm(purpose, incarnation)?
        {
            return Ok(());
        }
        let id = random::seed()?;
        self.settings.agent.with(|state| handshake::call(state, id, metadata, purpose))?;
        self.polls_often_until_ns = now_ns() + HANDSHAKE_POLLING_NS;
        let due_ns = now_ns().saturating_add(self.settings.peer_timeout_ns);
        self.attempt(purpose)
            .into_iter()
            .for_each(|attempt| (attempt.stage, attempt.due_ns) = (DialStage::Calling, due_ns));
        Ok(())
    }
}
