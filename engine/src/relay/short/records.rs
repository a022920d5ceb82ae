//! The life of a short operation's record: it is made, and then either completes or is promoted.

use super::table::{ShortKind, ShortOp, ShortOps};
use crate::memory::ValidSpan;
use crate::ops::{Command, Done, Ops, Path, Peer, Sink, Steps, Timing};
use crate::relay::context::{ActiveOp, LinkContext, Role};
use crate::relay::link::Link;

/// What a new operation is, besides its command.
#[derive(Clone, Copy)]
pub(super) struct Start {
    pub(super) kind: ShortKind,
    pub(super) path: Option<Path>,
    pub(super) peer: Option<Peer>,
    pub(super) tag: u64,
    pub(super) buffer: ValidSpan,
    /// From [`Ops::begin_short`].
    pub(super) timing: Timing,
}

/// Has the short pass visit a link. False means that it visits too many already.
#[inline]
pub(super) fn visit(short: &mut ShortOps, index: u16, link: &mut Link) -> bool {
    if !link.is_in_short_pass {
        link.is_in_short_pass = short.links.try_push(index).is_ok();
    }
    link.is_in_short_pass
}

/// Makes the record, which the caller counts at its link or as unbound. It reads the clock if there is a time-out, so
/// it comes after the message has been published.
#[inline(always)]
pub(super) fn make(ops: &mut Ops, short: &mut ShortOps, command: &Command, start: Start) {
    let (Start { kind, path, peer, tag, buffer, timing }, Command { flags, generation, .. }) = (start, *command);
    let record = short.place_of(command.op);
    *record = ShortOp { kind, flags, path, peer, generation, tag, buffer, timing, deadline_ns: 0 };
    record.deadline_ns = ops.short_deadline_ns(command.timeout_ns);
}

/// Completes a send or a put whose message the peer at `link` has read. False means that it is a full operation.
#[inline(always)]
pub(crate) fn finish_sent(cx: &mut LinkContext<'_>, link: u16, op: u16) -> bool {
    let (short, link) = (&mut cx.active.short, &mut cx.links[link]);
    let Some(record) = short.get_mut(op) else { return false };
    let done = Done { op, path: record.path, len: record.buffer.len, peer: link.peer, tag: record.tag };
    let (kind, timing) = (std::mem::take(&mut record.kind), record.timing);
    if kind == ShortKind::Put {
        short.unbound -= 1;
    } else {
        link.short_ops -= 1;
    }
    cx.lane.ops.finish_short(done, timing);
    true
}

/// Makes a full operation of a short one, and says whether the slot had one.
#[cold]
pub(crate) fn promote(cx: &mut LinkContext<'_>, op: u16) -> bool {
    let Some(record) = cx.active.short.get_mut(op).map(std::mem::take) else { return false };
    let ShortOp { kind, flags, path, peer, generation, tag, buffer, timing, deadline_ns } = record;
    let role = match kind {
        ShortKind::Send => Role::Send,
        ShortKind::Put => Role::Put,
        _ => Role::Recv(Sink::Copy),
    };
    let outcome = cx.lane.ops.promote(op, flags, timing, deadline_ns);
    if kind != ShortKind::Recv {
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
