//! The short pass, which visits only the links that short operations wait for.

use super::loans;
use super::receive::{self, Miss};
use super::records::finish_sent;
use crate::relay::context::LinkContext;
use crate::relay::endpoint::forms::Forms;
use crate::relay::limits::RETURNS_PER_PASS;

#[inline]
pub(crate) fn pass(forms: &mut Forms, cx: &mut LinkContext<'_>) {
    if cx.active.short.unbound > 0 {
        return poll_all_links(forms, cx);
    }
    let mut position = 0;
    while let Some(&index) = cx.active.short.links.get(position) {
        let link = &mut cx.links[index];
        if link.short_ops == 0 {
            link.is_in_short_pass = false;
            cx.active.short.links.swap_remove(position);
        } else {
            poll_link(forms, cx, index);
            position += 1;
        }
    }
}

/// Any peer may send to a receive that names none, or return a put.
#[inline(never)]
fn poll_all_links(forms: &mut Forms, cx: &mut LinkContext<'_>) {
    let count = cx.links.live_count();
    let first = forms.channel_receiver.first_turn(cx).min(count);
    for turn in (first..count).chain(0..first) {
        poll_link(forms, cx, cx.links.live_at(turn));
    }
}

#[inline]
fn poll_link(forms: &mut Forms, cx: &mut LinkContext<'_>, index: u16) {
    let (ops, short, link) = (&mut cx.lane.ops, &mut cx.active.short, &mut cx.links[index]);
    let outgoing = forms.channel_sender.outgoing(index);
    if outgoing.awaits_acknowledgements() {
        // It stops at a full operation, and the full pass goes on from there.
        cx.worked |= outgoing.acknowledge(link, |link, op| finish_sent(ops, short, link, op));
    }
    let has_returns = link.rings.returns_in.peek().is_some();
    if link.rings.frames_in.peek().is_some() {
        let (has_taken, missed) = receive::serve(&mut forms.channel_receiver, ops, short, link, index);
        cx.worked |= has_taken;
        match missed {
            Some((op, Miss::Borrow)) => loans::lend(forms, cx, index, op),
            Some((op, miss)) => receive::hand_over(forms, cx, index, op, miss),
            None => {}
        }
    }
    if has_returns {
        forms.collect_returns(cx, index, RETURNS_PER_PASS);
    }
}
