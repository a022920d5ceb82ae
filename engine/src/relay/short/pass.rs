//! The short pass, which visits only the links that short operations wait for.

use super::receive;
use crate::relay::context::LinkContext;
use crate::relay::endpoint::forms::Forms;
use crate::relay::limits::RETURNS_PER_PASS;

#[inline(always)]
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

/// Returns and acknowledgements come in one order for short and full operations, so either pass ends both kinds.
#[inline(always)]
fn poll_link(forms: &mut Forms, cx: &mut LinkContext<'_>, link: u16) {
    let rings = &cx.links[link].rings;
    let (has_returns, has_frame) = (rings.returns_in.peek().is_some(), rings.frames_in.peek().is_some());
    if forms.channel_sender.work_of(link).0 {
        forms.channel_sender.collect_acknowledgements(cx, link);
    }
    if has_returns {
        forms.collect_returns(cx, link, RETURNS_PER_PASS);
    }
    if has_frame {
        receive::serve(forms, cx, link);
    }
}
