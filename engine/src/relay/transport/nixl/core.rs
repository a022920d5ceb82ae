//! An endpoint's NIXL side, as the lane's core sees it.

use std::collections::HashMap;
use std::sync::Arc;

use super::agent::{AgentState, SharedAgent};
use super::event::NixlEvent;
use super::link::NixlLink;
use super::liveness::{Liveness, await_goodbyes};
use super::reads::RemoteReads;
use super::receive::NotificationReader;
use super::to_control::ToNixlControl;
use super::transmit::RecordWriter;
use crate::copy::StagingPool;
use crate::error::{ErrorKind, Result};
use crate::memory::Span;
use crate::ops::{Action, Steps, reserved};
use crate::relay::context::{LinkContext, Role};
use crate::relay::limits::{FIRST_NIXL_CLAIMANT, MAX_PINNED_BYTES};
use crate::relay::links::Links;
use crate::relay::parcel::owner::ParcelOwner;
use crate::relay::parcel::reader::ParcelReader;
use crate::relay::wire::codec::Decoder;
use crate::relay::wire::features::Features;
use crate::relay::wire::ranges::RegisteredRanges;
use crate::threads::Mailbox;

pub(crate) struct NixlCore {
    pub(crate) agent: Arc<SharedAgent>,
    pub(crate) control: Arc<Mailbox<ToNixlControl>>,
    pub(crate) liveness: Liveness,
    /// What the forms have yet to hear of. They must, after each call that takes a parcel's owner or reader.
    pub(crate) events: Vec<NixlEvent>,
    /// What is registered, and how often that has changed.
    ranges: Arc<RegisteredRanges>,
    ranges_edition: u64,
    gpu_direct: bool,
    /// The index of each link by its id, until it has been detached.
    by_id: HashMap<u64, u16>,
    /// The links that are live, and those that have ended and still have reads or records under way.
    /// Each counts as a user of its link.
    links: Vec<u16>,
    /// Those of them that the current step visits.
    visited: Vec<u16>,
    reads: RemoteReads,
    /// Empty between calls. It is swapped with the agent's inbox.
    scratch: Vec<u8>,
    /// Dropped once the agent is gone.
    pub(super) closed_signal: Option<crossbeam::channel::Sender<()>>,
}

impl NixlCore {
    /// `staging` has been registered with the agent. It comes first, so that on an error it is dropped last.
    pub(crate) fn new(
        staging: StagingPool,
        state: AgentState,
        gpu_direct: bool,
        peer_timeout_ns: u64,
    ) -> Result<Box<Self>> {
        Ok(Box::new(Self {
            control: state.control.clone(),
            liveness: Liveness::new(peer_timeout_ns),
            events: reserved(2 * state.metadata.profile.slots)?,
            ranges: Arc::new(state.metadata.ranges.clone()),
            ranges_edition: 0,
            gpu_direct,
            by_id: HashMap::new(),
            links: Vec::new(),
            visited: Vec::new(),
            reads: RemoteReads::new(staging),
            scratch: Vec::with_capacity(64 << 10),
            closed_signal: None,
            agent: Arc::new(SharedAgent::new(state)),
        }))
    }

    /// Takes on a link that has just been inserted, if it is over NIXL.
    pub(crate) fn add_link(&mut self, cx: &mut LinkContext<'_>, index: u16) {
        let link = &mut cx.links[index];
        let Some(nixl) = link.transport.nixl_mut() else { return };
        nixl.own_ranges = ranges_for(nixl, &self.ranges);
        self.by_id.insert(nixl.id, index);
        link.min_device_slot_bytes = (self.gpu_direct && nixl.has_gpu_direct).then_some(MAX_PINNED_BYTES + 1);
        (link.claimant, link.reads_device_pool) = (FIRST_NIXL_CLAIMANT | index, self.gpu_direct);
        self.links.push(index);
        self.visited.reserve(self.links.len());
        cx.links.add_user(index);
    }

    /// Chooses all the links, or in a partial pass those that are due.
    fn choose_visited(&mut self, links: &Links, due: Option<&[u16]>) {
        self.visited.clear();
        self.visited.extend(due.unwrap_or(&self.links).iter().filter(|&&link| links[link].transport.nixl().is_some()));
    }

    pub(crate) fn on_registered(&mut self, cx: &mut LinkContext<'_>, ranges: &Arc<RegisteredRanges>) {
        self.use_ranges(cx, ranges);
        self.ranges_edition += 1;
        self.links.iter().for_each(|&link| cx.links.keep_due(link));
    }

    fn use_ranges(&mut self, cx: &mut LinkContext<'_>, ranges: &Arc<RegisteredRanges>) {
        self.ranges = ranges.clone();
        for &link in &self.links {
            let nixl = cx.links[link].transport.expect_nixl();
            nixl.own_ranges = ranges_for(nixl, ranges);
        }
    }

    /// Has later operations treat `span` as not registered, unless one uses it now. Says whether none does.
    pub(crate) fn stop_using(&mut self, cx: &mut LinkContext<'_>, span: Span) -> bool {
        let is_unused = !cx.active.by_slot.slots().any(|op| uses_memory(cx, op, span));
        if is_unused {
            let mut ranges = RegisteredRanges::clone(&self.ranges);
            ranges.remove(span);
            self.use_ranges(cx, &Arc::new(ranges));
        }
        is_unused
    }

    /// Acts on the notifications in the agent's inbox.
    pub(crate) fn receive(
        &mut self,
        cx: &mut LinkContext<'_>,
        state: &mut AgentState,
        owner: &mut ParcelOwner,
        reader: &mut ParcelReader,
    ) {
        std::mem::swap(&mut state.inbox, &mut self.scratch);
        let mut notifications = Decoder(&self.scratch);
        while let Some(notification) = notifications.take() {
            let mut records = Decoder(notification);
            // What comes for a link that has ended, or from a stranger, is dropped.
            let Some((id, sequence)) = records.take() else { continue };
            let Some(&link) = self.by_id.get(&id).filter(|&&link| !cx.links[link].is_detached()) else { continue };
            cx.links.keep_due(link);
            let mut notification = NotificationReader { cx, state, owner, reader, events: &mut self.events, link };
            if notification.read(sequence, records.0).is_none() {
                cx.links.mark_faulty(link, ErrorKind::Protocol);
            }
        }
        self.scratch.clear();
    }

    /// Tells each peer what has changed on our side of its link.
    pub(crate) fn transmit(&mut self, cx: &mut LinkContext<'_>, state: &mut AgentState, owner: &ParcelOwner) {
        self.choose_visited(cx.links, cx.links.due());
        for &link in &self.visited {
            if !cx.links[link].is_detached() {
                let mut writer = RecordWriter { cx, owner, link, scratch: &mut self.scratch };
                writer.write(state, self.ranges_edition).unwrap_or_else(|reason| cx.links.mark_faulty(link, reason));
            }
            let nixl = cx.links[link].transport.expect_nixl();
            if nixl.has_unsent() {
                nixl.flush(&mut *state.network);
                cx.worked = true;
            }
        }
    }

    /// Posts reads and passes on those that are over. Says whether any link had one.
    pub(crate) fn advance_reads(
        &mut self,
        cx: &mut LinkContext<'_>,
        state: &mut AgentState,
        reader: &mut ParcelReader,
    ) -> bool {
        self.choose_visited(cx.links, cx.links.due());
        self.reads.advance(cx, state, reader, &self.visited, &mut self.events)
    }

    /// A live link whose peer is gone, which the caller must disconnect. Once there is none, this
    /// has also let go of the links that are detached and quiet.
    pub(crate) fn next_lost_link(&mut self, cx: &mut LinkContext<'_>, state: &mut AgentState) -> Option<u16> {
        if cx.worked {
            self.liveness.note_activity();
        }
        let elapsed_ns = self.liveness.take_elapsed_ns();
        self.choose_visited(cx.links, cx.links.due().filter(|_| elapsed_ns.is_none()));
        for &link in self.visited.iter().rev() {
            let (is_detached, nixl) = (cx.links[link].is_detached(), cx.links[link].transport.expect_nixl());
            if is_detached {
                state.heartbeats.remove(&nixl.id);
                self.by_id.remove(&nixl.id);
                if nixl.has_unsent() || !nixl.posted_reads.is_empty() {
                    cx.links.keep_due(link);
                } else if let Some(position) = self.links.iter().position(|&other| other == link) {
                    self.reads.release_spares(state, link);
                    state.release_remote(nixl.metadata.profile.incarnation);
                    cx.links.remove_user(self.links.swap_remove(position));
                }
            } else if nixl.is_lost {
                return Some(link);
            } else if let Some(elapsed_ns) = elapsed_ns {
                self.liveness.count_silence(nixl, state, elapsed_ns);
            } else if !nixl.posted_reads.is_empty() {
                cx.links.keep_due(link);
            }
        }
        None
    }

    /// When a lane that has nothing to do must look again. Zero means that it must not sleep.
    pub(crate) fn wake_at_ns(&mut self, links: &Links) -> u64 {
        let live = self.links.iter().map(|&link| &links[link]).filter(|link| !link.is_detached());
        let is_busy = live
            .filter_map(|link| link.transport.nixl())
            .any(|nixl| nixl.has_unsent() || nixl.sent.is_being_read() || !nixl.posted_reads.is_empty());
        if is_busy { 0 } else { self.liveness.end_of_nap_ns() }
    }

    /// Says goodbye on the links, which have all been detached, and destroys the agent.
    pub(crate) fn close(
        &mut self,
        cx: &mut LinkContext<'_>,
        agent: &mut Option<AgentState>,
        owner: &ParcelOwner,
        reader: &mut ParcelReader,
    ) {
        if let Some(mut state) = agent.take() {
            self.transmit(cx, &mut state, owner);
            let links = self.links.iter().filter_map(|&link| cx.links[link].transport.nixl());
            await_goodbyes(&mut state, links.filter(|nixl| !nixl.is_lost).map(|nixl| nixl.id).collect());
        }
        for link in std::mem::take(&mut self.links) {
            self.reads.drop_posted(cx, reader, link, &mut self.events);
            cx.links.remove_user(link);
        }
        self.closed_signal = None;
    }
}

/// The ranges of ours that a link's peer knows of, and that the link therefore uses.
fn ranges_for(nixl: &NixlLink, ranges: &Arc<RegisteredRanges>) -> Arc<RegisteredRanges> {
    let knows_all = ranges.edition() == 0 || nixl.metadata.features.has(Features::EDITIONS);
    if knows_all { ranges.clone() } else { Arc::new(ranges.of_first_edition()) }
}

/// Whether this is an operation of the endpoint that may yet read or write some of `span`.
fn uses_memory(cx: &mut LinkContext<'_>, op: u16, span: Span) -> bool {
    let has_cache = match cx.role(op) {
        None => return false,
        Some(Role::Connect) => {
            cx.lane.ops.arguments(op).deferred.as_ref().is_some_and(|request| matches!(request.action, Action::Pull(_)))
        }
        Some(role) => matches!(role, Role::Offer | Role::Pull),
    };
    if has_cache {
        cx.lane.ops.plan(op).lease.cache.as_ref().is_some_and(|cache| cache.overlaps(span))
    } else {
        cx.op(op).buffer.overlaps(span) && !cx.lane.ops.outcome(op).steps.has(Steps::BUFFER_FREE)
    }
}

impl Drop for NixlCore {
    /// The agent goes before the memory that it has registered.
    fn drop(&mut self) {
        self.agent.shut();
    }
}
