//! Telling far peers what has changed on this side of their links.

use spinlane_ring::parcel::{ParcelId, Placement, Sighting};

use super::FarLink;
use super::fabric::Wires;
use super::wire::{Field, HEADER_BYTES, Record};
use crate::error::ErrorKind;
use crate::memory::Span;
use crate::ops::Path;
use crate::relay::layout::{Content, FRAME_BYTES, space};
use crate::relay::limits::{FRAMES, MAX_OPERATIONS};
use crate::relay::port::Port;
use crate::relay::transfer::{Cx, Role};

/// An honest peer watches a parcel for each of its gets and each frame.
const MAX_WATCHES: usize = 2 * MAX_OPERATIONS + FRAMES;

/// What the peer has been told.
pub(super) struct Sent {
    notifications: u64,
    ranges_edition: u64,
    frames: u64,
    consumed: u64,
    question: u64,
    answer: u64,
    changes: u64,
    counts: Box<[u32; 256]>,
    watches: Vec<Watch>,
}

impl Default for Sent {
    fn default() -> Self {
        Self {
            notifications: 0,
            ranges_edition: 0,
            frames: 0,
            consumed: 0,
            question: 0,
            answer: 0,
            changes: 0,
            counts: Box::new([0; 256]),
            watches: Vec::with_capacity(FRAMES),
        }
    }
}

/// A parcel of ours that the peer has a copy of the descriptor of.
#[derive(Clone, Copy)]
struct Watch {
    id: ParcelId,
    interest: Interest,
    is_opened: bool,
    written: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Interest {
    UntilWhole,
    UntilEnded,
    /// The peer is reading it, which over TCP needs this lane to be polled.
    Reading,
}

impl FarLink {
    /// Sends the outbox as one notification.
    pub(super) fn flush(&mut self, wires: &mut Wires) {
        self.sent.notifications += 1;
        self.outbox[..8].copy_from_slice(&self.id.to_le_bytes());
        self.outbox[8..HEADER_BYTES].copy_from_slice(&self.sent.notifications.to_le_bytes());
        self.is_lost |= wires.agent.notify(&self.agent, &self.outbox).is_err();
        self.outbox.truncate(HEADER_BYTES);
    }

    pub(super) fn has_mail(&self) -> bool {
        self.outbox.len() > HEADER_BYTES
    }

    pub(super) fn is_being_read(&self) -> bool {
        self.sent.watches.iter().any(|watch| watch.interest == Interest::Reading)
    }

    /// The peer knows that this parcel has ended.
    pub(super) fn unwatch(&mut self, id: ParcelId) {
        self.sent.watches.retain(|watch| watch.id != id);
    }
}

impl Port {
    pub(super) fn transmit(&mut self, cx: &mut Cx<'_>, wires: &mut Wires) {
        for position in 0..self.far().indices.len() {
            let index = self.far().indices[position];
            if !self.links[index].severed {
                self.write_news(cx, wires, index);
            }
            let far = self.links[index].far();
            if far.has_mail() {
                far.flush(wires);
                cx.worked = true;
            }
        }
    }

    /// A frame or an answer comes after the news of its parcel, and that after the card that covers it.
    fn write_news(&mut self, cx: &mut Cx<'_>, wires: &mut Wires, index: u16) {
        let edition = self.far().ranges_edition;
        let far = self.links[index].far();
        if std::mem::replace(&mut far.sent.ranges_edition, edition) != edition {
            match wires.encoded_card() {
                Ok(card) => far.send(&Record::Card { card: &card }),
                Err(error) => return self.condemn(index, error.logged()),
            }
        }
        let (frames, answer) = self.watch_announced_parcels(cx, index);
        let mut watches = std::mem::take(&mut self.links[index].far().sent.watches);
        watches.retain_mut(|watch| self.write_parcel(cx, index, watch));
        let link = &mut self.links[index];
        let (rings, Some(far)) = (&link.rings, link.far.as_deref_mut()) else { return };
        far.sent.watches = watches;
        for position in std::mem::replace(&mut far.sent.frames, frames)..frames {
            far.send(&Record::Frame { bytes: rings.frames_out.slot_at(position).export(&mut [0; FRAME_BYTES]) });
        }
        let consumed = rings.frames_consumed();
        if std::mem::replace(&mut far.sent.consumed, consumed) != consumed {
            far.send(&Record::Consumed { frames: consumed });
        }
        let leases = rings.our_leases();
        let (question, changes) = (leases.question.stamp(), leases.changes());
        if std::mem::replace(&mut far.sent.question, question) != question {
            leases.question.with_bytes(|bytes| far.send(&Record::Question { stamp: question, bytes }));
        }
        if std::mem::replace(&mut far.sent.answer, answer) != answer {
            leases.answer.with_bytes(|bytes| far.send(&Record::Answer { stamp: answer, bytes }));
        }
        if std::mem::replace(&mut far.sent.changes, changes) != changes {
            for (counter, count) in (0..=u8::MAX).map(|counter| (counter, leases.count(counter))) {
                if std::mem::replace(&mut far.sent.counts[usize::from(counter)], count) != count {
                    far.send(&Record::Changed { counter, count });
                }
            }
        }
    }

    /// Returns how many frames and answers there have been.
    fn watch_announced_parcels(&mut self, cx: &mut Cx<'_>, index: u16) -> (u64, u64) {
        let link = &mut self.links[index];
        let (frames, answer) = (link.rings.frames_out.position(), link.rings.our_leases().answer.stamp());
        for position in link.far().sent.frames..frames {
            if let Some(Content::Parcel(id)) =
                self.links[index].rings.frames_out.slot_at(position).heading().map(|heading| heading.content)
            {
                self.watch(index, id, Interest::UntilEnded);
            }
        }
        if self.links[index].far().sent.answer != answer
            && let Some(id) = self.links[index].rings.our_leases().answered_parcel()
        {
            self.watch(index, id, Interest::Reading);
            let serve = cx.transfer(id.slot);
            if serve.role == Role::Serve && serve.parcel == id && serve.insisted == Some(Path::InPlace) {
                self.write_pages(cx, index, id.slot);
            }
        }
        (frames, answer)
    }

    fn write_pages(&mut self, cx: &mut Cx<'_>, index: u16, serve: u16) {
        let mut strips = std::mem::take(&mut self.far().inbox);
        cx.lane.with_plan(serve, |_, plan| {
            plan.source.strips().for_each(|strip| strip.put(&mut strips));
            let ((rows, pitch), ids) = (plan.source.rows(), zerocopy::IntoBytes::as_bytes(&plan.source.ids[..]));
            self.links[index].far().send(&Record::Pages { rows, pitch, strips: &strips, ids });
        });
        strips.clear();
        self.far().inbox = strips;
    }

    pub(super) fn watch(&mut self, index: u16, id: ParcelId, interest: Interest) {
        let watches = &mut self.links[index].far().sent.watches;
        // Only a claim is likely to find one there, and a second watch does no harm.
        let known = if interest == Interest::Reading { watches.iter().position(|watch| watch.id == id) } else { None };
        match known {
            Some(known) => watches[known].interest = interest,
            None if watches.len() < MAX_WATCHES => {
                watches.push(Watch { id, interest, is_opened: false, written: None })
            }
            None => self.condemn(index, ErrorKind::Protocol),
        }
    }

    /// Writes what is new of a parcel, and says whether to go on watching it.
    fn write_parcel(&mut self, cx: &mut Cx<'_>, index: u16, watch: &mut Watch) -> bool {
        let id = watch.id;
        let (len, placement) = match self.board.descriptor(id.slot).inspect(id) {
            Sighting::Early => return true,
            Sighting::Gone => {
                self.links[index].far().send(&Record::Ended { id });
                return false;
            }
            Sighting::Open { len, placement } => (len, placement),
        };
        if !std::mem::replace(&mut watch.is_opened, true) {
            self.links[index].far().send(&Record::Opened { id, len });
        }
        let transfer = cx.transfer(id.slot);
        let (Some(placement), Some(window), written) = (placement, transfer.window, transfer.copied as u64) else {
            return true;
        };
        // A notification costs the CPU as much as copying some tens of kilobytes.
        let step = (window.len / 8).clamp(128 << 10, 2 << 20) as u64;
        let is_stalled = transfer.copied == transfer.writable_bytes(window);
        if watch.written.is_none_or(|told| written >= told + step || (written > told && is_stalled)) {
            let is_pages = transfer.role == Role::Serve && transfer.insisted == Some(Path::InPlace);
            let placement = Placement {
                space: self.far_space(placement.space, window, is_pages),
                offset: window.address as u64,
                ..placement
            };
            self.links[index].far().send(&Record::Written { id, placement, written });
            watch.written = Some(written);
        }
        watch.interest > Interest::UntilWhole || watch.written != Some(len)
    }

    fn far_space(&mut self, near_space: u64, window: Span, is_pages: bool) -> u64 {
        match near_space {
            _ if is_pages => space::HOST_PAGES + u64::from(window.on_gpu),
            _ if !self.far().ranges.covers(window) => space::FIRST_REGION,
            space::HOST_POOL | space::DEVICE_POOL => near_space,
            _ => space::HOST_REGISTERED + u64::from(window.on_gpu),
        }
    }
}
