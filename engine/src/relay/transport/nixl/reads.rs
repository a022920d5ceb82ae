//! One-sided reads: straight into registered memory, or through staging buffers.

use std::collections::VecDeque;

use super::agent::AgentState;
use super::event::NixlEvent;
use super::link::{MAX_POSTED_READS, NixlLink, PostedRead};
use super::network::MAX_RUNS;
use crate::copy::StagingPool;
use crate::error::{Error, ErrorKind};
use crate::kv::{Plan, RangeCursor, next_run};
use crate::memory::{Span, ValidSpan};
use crate::relay::context::{LinkContext, Role};
use crate::relay::parcel::reader::{ParcelReader, RemoteRead};
use crate::relay::parcel::transfer::{CallerMemory, Flow};
use crate::relay::wire::ranges::RegisteredRanges;
use crate::sys::nixl::{MemorySite, PreparedRead};

pub(super) const STAGING_BUFFERS: usize = 64;
pub(super) const STAGING_BUFFER_BYTES: usize = 512 << 10;
/// Nothing stops a read, so this is also what a peer that is cut off can tie up.
const MAX_STAGED_READS: usize = 4;
const POSTS_PER_PASS: usize = 16;
/// A link posts no more for its pulls while it has this much in flight, since a later pull and each of
/// its messages may have to wait behind that.
const MAX_PULL_BYTES_IN_FLIGHT: usize = 16 << 20;
const SPARE_REQUESTS: usize = 32;

/// A source address, a destination address and a length.
type Run = [usize; 3];

/// What the reads of all an endpoint's links share.
pub(super) struct RemoteReads {
    staging: StagingPool,
    /// The last so many buffers go only to links that have none, so each further stopped peer keeps just one.
    reserved_buffers: usize,
    /// Finished requests of one run, with their links. A loop over the same buffers posts them again.
    spares: VecDeque<(u16, Run, PreparedRead)>,
    runs: Vec<Run>,
    /// The position of the link that posts first in the next pass, so that links take turns.
    first_turn: usize,
}

impl RemoteReads {
    pub(super) fn new(staging: StagingPool) -> Self {
        Self {
            reserved_buffers: staging.free_buffers() / 4,
            staging,
            spares: VecDeque::with_capacity(SPARE_REQUESTS),
            runs: Vec::with_capacity(MAX_RUNS),
            first_turn: 0,
        }
    }

    /// Posts reads and passes on those that are over. Says whether any link had one.
    pub(super) fn advance(
        &mut self,
        cx: &mut LinkContext<'_>,
        state: &mut AgentState,
        reader: &mut ParcelReader,
        links: &[u16],
        events: &mut Vec<NixlEvent>,
    ) -> bool {
        let (first, mut posts_left, mut has_reads) = (self.first_turn.min(links.len()), POSTS_PER_PASS, false);
        state.new_staging.take().into_iter().for_each(|more| self.staging.add(more));
        state.starved_links = 0;
        if std::mem::take(&mut state.has_stale_requests) {
            self.spares.drain(..).for_each(|(.., request)| state.network.release(request));
        }
        for turn in (first..links.len()).chain(0..first) {
            let mut reads = LinkReads { shared: self, cx, state, reader, events, link: links[turn] };
            if reads.nixl().waiting_reads.is_empty() && reads.nixl().posted_reads.is_empty() {
                continue;
            }
            let posts = reads.post(posts_left);
            reads.pass_on_finished();
            if posts > 0 {
                self.first_turn = turn + 1;
            }
            (posts_left, has_reads) = (posts_left - posts, true);
        }
        has_reads
    }

    pub(super) fn release_spares(&mut self, state: &mut AgentState, link: u16) {
        while let Some((.., request)) = self.take_spare(|other, _| other == link) {
            state.network.release(request);
        }
    }

    fn take_spare(&mut self, is_wanted: impl Fn(u16, Run) -> bool) -> Option<(u16, Run, PreparedRead)> {
        self.spares.remove(self.spares.iter().position(|spare| is_wanted(spare.0, spare.1))?)
    }

    /// The agent is gone, and with it every read of this link.
    pub(super) fn drop_posted(
        &mut self,
        cx: &mut LinkContext<'_>,
        reader: &mut ParcelReader,
        link: u16,
        events: &mut Vec<NixlEvent>,
    ) {
        for read in std::mem::take(&mut cx.links[link].transport.expect_nixl().posted_reads) {
            if let (Some(op), None) = (read.op, read.staging) {
                cx.lane.ops.end_copy(op);
                events.push(NixlEvent::Read { op, step: reader.end(cx, op, Err(ErrorKind::Closed)) });
            }
        }
    }
}

/// One link's reads, for one pass.
struct LinkReads<'a, 'b> {
    shared: &'a mut RemoteReads,
    cx: &'a mut LinkContext<'b>,
    state: &'a mut AgentState,
    reader: &'a mut ParcelReader,
    events: &'a mut Vec<NixlEvent>,
    link: u16,
}

impl LinkReads<'_, '_> {
    fn nixl(&mut self) -> &mut NixlLink {
        self.cx.links[self.link].transport.expect_nixl()
    }

    /// Gives each waiting operation one more read while there is room, and returns how many that made.
    /// Messages keep their places in the queue, and pulls take turns.
    fn post(&mut self, max_posts: usize) -> usize {
        let peer = &self.nixl().metadata;
        let (incarnation, edition) = (peer.profile.incarnation, peer.ranges.edition());
        if !self.state.editions_of(incarnation).allows_read(edition) {
            return 0;
        }
        let (mut position, mut posts) = (0, 0);
        for _ in 0..self.nixl().waiting_reads.len() {
            let Some(&op) = self.nixl().waiting_reads.get(position) else { break };
            if posts == max_posts || !self.has_room(op) {
                break;
            }
            let has_posted = match self.post_next(op) {
                Ok(has_posted) => has_posted,
                // That takes it out of the queue.
                Err(reason) => {
                    self.fail(op, reason);
                    continue;
                }
            };
            posts += usize::from(has_posted);
            let read = self.reader.remote(op);
            if *read.requested == read.transfer.len {
                self.nixl().waiting_reads.remove(position);
            } else if has_posted && self.cx.role(op) == Some(Role::Pull) {
                self.nixl().waiting_reads.remove(position);
                self.nixl().waiting_reads.push_back(op);
            } else {
                position += 1;
            }
        }
        posts
    }

    fn has_room(&mut self, op: u16) -> bool {
        let (is_pull, posted) = (self.cx.role(op) == Some(Role::Pull), &self.nixl().posted_reads);
        let has_free_post = posted.len() < MAX_POSTED_READS
            && !(is_pull && posted.iter().map(|read| read.len).sum::<usize>() >= MAX_PULL_BYTES_IN_FLIGHT);
        if !has_free_post || self.reader.remote(op).window.is_direct {
            return has_free_post;
        }
        let free_buffers = self.shared.staging.free_buffers();
        match self.nixl().posted_reads.iter().filter(|read| read.staging.is_some()).count() {
            0 => {
                self.state.starved_links += usize::from(free_buffers == 0);
                free_buffers > 0
            }
            held => held < MAX_STAGED_READS && free_buffers > self.shared.reserved_buffers,
        }
    }

    fn fail(&mut self, op: u16, reason: ErrorKind) {
        match reason {
            ErrorKind::PeerGone => self.nixl().is_lost = true,
            ErrorKind::Protocol => self.cx.links.mark_faulty(self.link, reason),
            _ => {}
        }
        self.cx.worked = true;
        self.events.push(NixlEvent::Read { op, step: self.reader.end(self.cx, op, Err(reason)) });
    }

    /// Posts a read of what the owner has written since the last, and says whether there was any.
    fn post_next(&mut self, op: u16) -> Result<bool, ErrorKind> {
        let RemoteRead { id, window, transfer, requested: &mut requested } = self.reader.remote(op);
        let descriptor = self.cx.links[self.link].remote.parcels.descriptor(id.slot);
        if !descriptor.is_intact(id) {
            return Err(why_parcel_is_gone(self.cx.role(op)));
        }
        let written = descriptor.written().map_or(0, |written| transfer.len.min(written as usize));
        if written <= requested {
            return Ok(false);
        }
        let staging = if window.is_direct { None } else { self.shared.staging.take() };
        match self.post_into(op, written - requested, staging.as_ref().map(|buffer| buffer.span())) {
            Ok(read) => self.nixl().posted_reads.push(PostedRead { staging, ..read }),
            Err(reason) => {
                staging.into_iter().for_each(|buffer| self.shared.staging.give_back(buffer));
                return Err(reason);
            }
        }
        self.cx.worked = true;
        Ok(true)
    }

    /// Posts a read of up to `max_bytes`, into a staging buffer or else into the destination.
    fn post_into(&mut self, op: u16, max_bytes: usize, staging: Option<Span>) -> Result<PostedRead, ErrorKind> {
        let (RemoteRead { window, transfer, requested, .. }, role) = (self.reader.remote(op), self.cx.role(op));
        let (nixl, offset) = (self.cx.links[self.link].transport.expect_nixl(), *requested % window.span.len);
        let max_bytes = max_bytes
            .min(window.span.len - offset)
            .min(staging.map_or(self.state.network.max_read_bytes(), |buffer| buffer.len));
        let mut source = Span { address: window.span.address.wrapping_add(offset), len: max_bytes, ..window.span };
        let (from_gpu, to_gpu) = (window.span.on_gpu, window.is_direct && transfer.memory.on_gpu());
        let (from, to): (&mut dyn RangeCursor, &mut dyn RangeCursor) = match transfer.memory {
            CallerMemory::Buffer(buffer) => {
                (&mut source, &mut staging.unwrap_or(Span { address: buffer.address + *requested, ..*buffer }))
            }
            CallerMemory::Blocks { .. } => {
                let Plan { source: pages, destination, .. } = self.cx.lane.ops.plan(op);
                (
                    if window.is_pages { pages } else { &mut source },
                    match staging {
                        Some(buffer) => &mut { buffer },
                        None => destination,
                    },
                )
            }
        };
        let runs = &mut self.shared.runs;
        let own_ranges = staging.is_none().then_some(&*nixl.own_ranges);
        // An honest owner unregisters a parcel's memory only after the parcel has ended.
        let reason = if nixl.metadata.ranges.edition() > 0 { why_parcel_is_gone(role) } else { ErrorKind::Protocol };
        let [from_edition, to_edition] =
            list_runs((from, &nixl.metadata.ranges, from_gpu), (to, own_ranges, to_gpu), max_bytes, runs)
                .ok_or(reason)?;

        let (len, run) = (runs.iter().map(|[.., len]| len).sum::<usize>(), (runs.len() == 1).then(|| runs[0]));
        let request = match self.shared.take_spare(|link, other| (link, Some(other)) == (self.link, run)) {
            Some((.., request)) => request,
            None => {
                let from = MemorySite { gpu: from_gpu.then_some(nixl.metadata.gpu), edition: from_edition };
                let to = MemorySite { gpu: to_gpu.then_some(self.state.metadata.gpu), edition: to_edition };
                match self.state.network.prepare_read(&nixl.agent_name, from, to, &self.shared.runs) {
                    Ok(request) => request,
                    Err(ErrorKind::System) => {
                        let text = "NIXL's first read needs a few descriptors; raise the limit with `ulimit -n`";
                        return Err(self.cx.lane.ops.explain(op, Error::fixed(ErrorKind::System, text)));
                    }
                    // The runs have been checked, so NIXL has dropped the peer.
                    Err(_) => return Err(ErrorKind::PeerGone),
                }
            }
        };
        // SAFETY: a posted read keeps its staging buffer, or keeps its operation copying, until it is over.
        #[expect(unsafe_code)]
        if let Err(reason) = unsafe { self.state.network.post(&request) } {
            self.state.network.release(request);
            return Err(reason);
        }
        self.state.editions_of(nixl.metadata.profile.incarnation).reads_in_flight += 1;
        if staging.is_none() {
            self.cx.lane.ops.begin_copy(op);
        }
        *requested += len;
        Ok(PostedRead { op: Some(op), request: Some(request), run, staging: None, len, progress: *requested })
    }

    /// Passes on the reads that are over, in the order of each operation's.
    fn pass_on_finished(&mut self) {
        let mut position = 0;
        while position < self.nixl().posted_reads.len() {
            if self.check(position).is_some_and(|status| self.pass_on(position, status)) {
                let read = self.nixl().posted_reads.remove(position);
                read.staging.into_iter().for_each(|buffer| self.shared.staging.give_back(buffer));
            } else {
                position += 1;
            }
        }
    }

    /// The result of a posted read, once it is over and its turn has come. Its request is then put away.
    fn check(&mut self, position: usize) -> Option<Result<(), ErrorKind>> {
        let nixl = self.cx.links[self.link].transport.expect_nixl();
        let (earlier, [read, ..]) = nixl.posted_reads.split_at_mut(position) else { return None };
        let Some(request) = &read.request else { return Some(Ok(())) };
        let mut is_ahead = |other: &PostedRead| {
            other.op.is_some_and(|op| read.op == Some(op) && self.reader.remote(op).transfer.queued < other.progress)
        };
        let status =
            match if earlier.iter().any(&mut is_ahead) { Ok(false) } else { self.state.network.is_done(request) } {
                Ok(false) => return None,
                // The read may go on, so it stays held until the agent is shut.
                Err(_) if self.state.unloaded.contains(&nixl.metadata.profile.incarnation) => return None,
                status => status.map(drop),
            };
        let (request, spares) = (read.request.take()?, &mut self.shared.spares);
        self.state.editions_of(nixl.metadata.profile.incarnation).reads_in_flight -= 1;
        match read.run.filter(|_| status.is_ok()) {
            Some(run) => {
                if spares.len() == SPARE_REQUESTS {
                    spares.pop_front().into_iter().for_each(|(.., oldest)| self.state.network.release(oldest));
                }
                spares.push_back((self.link, run, request));
            }
            None => self.state.network.release(request),
        }
        Some(status)
    }

    /// Tells a finished read's operation, and says whether the read can be forgotten.
    fn pass_on(&mut self, position: usize, status: Result<(), ErrorKind>) -> bool {
        let read = &self.nixl().posted_reads[position];
        let (Some(op), progress) = (read.op, read.progress) else { return true };
        let staged = read.staging.as_ref().map(|buffer| Span { len: read.len, ..buffer.span() });
        let copied = match staged {
            Some(staged) => status.and_then(|()| self.copy_staged(op, staged, progress)),
            None => {
                self.cx.lane.ops.end_copy(op);
                (self.reader.remote(op).transfer.queued, self.cx.worked) = (progress, true);
                status.map(|()| Some(progress))
            }
        };
        match copied {
            Ok(None) => {}
            Ok(Some(copied)) => {
                self.events.extend(self.reader.on_copied(self.cx, op, copied).map(|step| NixlEvent::Read { op, step }));
            }
            Err(reason) => self.fail(op, reason),
        }
        // The GPU may still be emptying the staging buffer.
        let op = self.nixl().posted_reads[position].op.filter(|_| staged.is_some());
        op.is_none_or(|op| self.reader.remote(op).transfer.copied >= progress)
    }

    /// Copies on what is left in a staging buffer whose bytes end at `progress`. Returns how far the
    /// operation has come, if the CPU has brought it further.
    fn copy_staged(&mut self, op: u16, staged: Span, progress: usize) -> Result<Option<usize>, ErrorKind> {
        let transfer = self.reader.remote(op).transfer;
        let copied_before = transfer.copied;
        while let left @ 1.. = progress.saturating_sub(transfer.queued) {
            // SAFETY: the staging pool lives as long as the endpoint's operations, and NIXL has filled this buffer.
            #[expect(unsafe_code)]
            let piece =
                unsafe { ValidSpan::new(Span { address: staged.address + staged.len - left, len: left, ..staged }) };
            transfer.copy(self.cx, op, piece, Flow::OutOfWindow)?;
            if progress - transfer.queued == left {
                break;
            }
        }
        Ok((transfer.copied > copied_before).then_some(transfer.copied))
    }
}

fn why_parcel_is_gone(role: Option<Role>) -> ErrorKind {
    if matches!(role, Some(Role::Get(_))) { ErrorKind::Stale } else { ErrorKind::Aborted }
}

/// Lists the next runs between two cursors, each within one registration at either end. Those of one end
/// have the same edition, which is returned. A staging buffer lies within one, so it comes with no ranges.
fn list_runs(
    (from, remote, from_gpu): (&mut dyn RangeCursor, &RegisteredRanges, bool),
    (to, local, to_gpu): (&mut dyn RangeCursor, Option<&RegisteredRanges>, bool),
    mut max_bytes: usize,
    runs: &mut Vec<Run>,
) -> Option<[u32; 2]> {
    let mut editions = None;
    runs.clear();
    while max_bytes > 0 && runs.len() < MAX_RUNS {
        let (to_room, to_edition) = local.map_or(Some((usize::MAX, 0)), |local| local.room(to.peek()?.0, to_gpu))?;
        let (from_room, from_edition) = remote.room(from.peek()?.0, from_gpu)?;
        if *editions.get_or_insert([from_edition, to_edition]) != [from_edition, to_edition] {
            break;
        }
        let run @ [.., len] = next_run(from, to, from_room.min(to_room).min(max_bytes))?;
        max_bytes -= len;
        runs.push(run);
    }
    editions
}
