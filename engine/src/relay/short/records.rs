//! The life of a short operation's record: it is made, and then either completes or is promoted.

use super::table::{ShortKind, ShortOp, ShortOps};
use crate::memory::ValidSpan;
use crate::ops::{Command, Done, Ops, Path, Peer, Sink, Steps, Timing};
use crate::relay::context::{ActiveOp, LinkContext, Role};
use crate::relay::link::Link;
use crate::relay::links::Links;
use crate::sys::deadline_after;

/// What a new operation is, besides its command.
#[derive(Clone, Copy)]
pub(super) struct Start {
    pub(super) kind: ShortKind,
    pub(super) path: Option<Path>,
    pub(super) tag: u64,
    pub(super) buffer: ValidSpan,
    /// From [`Ops::begin_short`].
    pub(super) timing: Timing,
}

/// The link of a peer on this host, which the short pass visits from now on. None if that visits too many already.
#[inline]
pub(super) fn visited_link<'a>(short: &mut ShortOps, links: &'a mut Links, peer: Peer) -> Option<&'a mut Link> {
    let link = links.get_mut(peer.link()).filter(|link| link.peer == Some(peer))?;
    // A link leaves the short pass before it is detached.
    (link.is_in_short_pass || add_link(short, link, peer.link())).then_some(link)
}

#[cold]
fn add_link(short: &mut ShortOps, link: &mut Link, index: u16) -> bool {
    link.is_in_short_pass =
        !link.is_detached() && link.transport.shm().is_some() && short.links.try_push(index).is_ok();
    link.is_in_short_pass
}

/// Makes the record of an operation, whose peer is at `link` if it has one. It reads the clock if there is a timeout, so
/// it comes after the message has been published.
#[inline]
pub(super) fn make(ops: &mut Ops, short: &mut ShortOps, link: Option<&mut Link>, command: &Command, start: Start) {
    let peer = link.as_ref().and_then(|link| link.peer);
    *link.map_or(&mut short.unbound, |link| &mut link.short_ops) += 1;
    let (Start { kind, path, tag, buffer, timing }, Command { flags, generation, .. }) = (start, *command);
    let deadline_ns = deadline_after(command.timeout_ns);
    *short.place_of(command.op) = ShortOp { kind, flags, path, peer, generation, tag, buffer, timing, deadline_ns };
    ops.note_short_deadline(deadline_ns);
}

/// Enters an operation that has begun while its link was the sole one, and so has been counted as started.
pub(super) fn adopt(ops: &mut Ops, short: &mut ShortOps, link: &mut Link, op: u16, record: ShortOp) {
    let is_visited = link.is_in_short_pass || add_link(short, link, record.peer.map_or(0, Peer::link));
    assert!(is_visited, "the short pass had no link when this one was lent");
    link.short_ops += 1;
    *short.place_of(op) = record;
    ops.adopt_short();
    ops.note_short_deadline(record.deadline_ns);
}

/// Completes a send or a put whose message the peer at `link` has read. False means that it is a full operation.
#[inline]
pub(crate) fn finish_sent(ops: &mut Ops, short: &mut ShortOps, link: &mut Link, op: u16) -> bool {
    let Some(record) = short.get_mut(op) else { return false };
    let done = Done { op, path: record.path, len: record.buffer.len, peer: link.peer, tag: record.tag };
    finish(ops, short, link, done);
    true
}

/// Completes a short operation with the peer at `link`.
#[inline]
pub(super) fn finish(ops: &mut Ops, short: &mut ShortOps, link: &mut Link, done: Done) {
    let timing = remove(short, link, done.op);
    ops.finish_short(done, timing);
}

/// Forgets a short operation that has met the peer at `link`, and must be counted as finished.
#[inline]
pub(super) fn remove(short: &mut ShortOps, link: &mut Link, op: u16) -> Timing {
    let record = short.get_mut(op).expect("the operation is short");
    let (is_bound, timing) = (record.peer.is_some(), record.timing);
    record.kind = ShortKind::None;
    *(if is_bound { &mut link.short_ops } else { &mut short.unbound }) -= 1;
    timing
}

/// Makes a full operation of a short one, and says whether the slot had one.
#[cold]
pub(crate) fn promote(cx: &mut LinkContext<'_>, op: u16) -> bool {
    let Some(record) = cx.active.short.get_mut(op).map(std::mem::take) else { return false };
    let ShortOp { kind, flags, path, peer, generation, tag, buffer, timing, deadline_ns } = record;
    let role = match kind {
        ShortKind::Send => Role::Send,
        ShortKind::Put => Role::Put,
        ShortKind::Borrow => Role::Recv(Sink::Borrow),
        _ => Role::Recv(Sink::Copy),
    };
    let outcome = cx.lane.promote(op, flags, timing, deadline_ns);
    if matches!(role, Role::Send | Role::Put) {
        let steps = Steps::default().with(Steps::BUFFER_FREE, path == Some(Path::HostSlot));
        (outcome.steps, outcome.path, outcome.len, outcome.tag) = (steps, path, buffer.len, tag);
    }
    // A sender's path has been chosen, and a short receive insists on none.
    cx.begin(op, ActiveOp { role, link: None, path, generation, buffer });
    match peer.map(Peer::link) {
        Some(link) => {
            cx.links[link].short_ops -= 1;
            cx.bind(op, link);
        }
        None => cx.active.short.unbound -= 1,
    }
    cx.links.needs_full_pass = true;
    true
}

/// Promotes all of an endpoint's short operations, and says whether there was one.
pub(crate) fn promote_all(cx: &mut LinkContext<'_>) -> bool {
    let mut has_promoted = false;
    while let Some(op) = cx.active.short.pop_used() {
        has_promoted |= promote(cx, op);
    }
    for link in cx.active.short.links.drain(..) {
        cx.links[link].is_in_short_pass = false;
    }
    has_promoted
}

/// The arguments of an operation that is being started, or is short.
#[inline]
pub(super) fn arguments(ops: &mut Ops, op: u16) -> &mut crate::ops::OpArguments {
    // SAFETY: they are the core's from the command until the completion, and `&mut Ops` rules out a second reference.
    #[expect(unsafe_code)]
    unsafe {
        ops.argument_table.get(op)
    }
}
