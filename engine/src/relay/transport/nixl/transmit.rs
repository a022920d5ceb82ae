//! Telling a peer over NIXL what has changed on this side of its link.

use spinlane_ring::parcel::{ParcelId, Placement, Sighting};
use zerocopy::IntoBytes;

use super::agent::AgentState;
use super::link::NixlLink;
use super::sent_state::{Watch, WatchKind};
use crate::error::{Error, ErrorKind};
use crate::relay::context::LinkContext;
use crate::relay::limits::FRAMES;
use crate::relay::parcel::owner::{ParcelOwner, ParcelProgress};
use crate::relay::wire::codec::Field;
use crate::relay::wire::frame::{FRAME_BYTES, FrameContent};
use crate::relay::wire::link_segment::Rings;
use crate::relay::wire::parcel_table::space;
use crate::relay::wire::record::Record;

/// Writes the records of one link's next notification.
pub(super) struct RecordWriter<'a, 'b> {
    pub(super) cx: &'a mut LinkContext<'b>,
    pub(super) owner: &'a ParcelOwner,
    pub(super) link: u16,
    /// Empty, and left so.
    pub(super) scratch: &'a mut Vec<u8>,
}

impl RecordWriter<'_, '_> {
    fn halves(&mut self) -> (&Rings, &mut NixlLink) {
        let link = &mut self.cx.links[self.link];
        (&link.rings, link.transport.expect_nixl())
    }

    /// A frame or an answer comes after the news of its parcel, and that after the metadata that covers it.
    pub(super) fn write(&mut self, state: &mut AgentState, ranges_edition: u64) -> Result<(), ErrorKind> {
        let (_, nixl) = self.halves();
        if is_news(&mut nixl.sent.ranges_edition, ranges_edition) {
            nixl.send(&Record::Metadata { metadata: &state.encoded_metadata().map_err(Error::logged)? });
        }
        self.watch_announced_parcels().ok_or(ErrorKind::Protocol)?;
        let (owner, (rings, nixl)) = (self.owner, self.halves());
        let mut watches = std::mem::take(&mut nixl.sent.watches);
        watches.retain_mut(|watch| write_parcel(nixl, owner, watch));
        nixl.sent.watches = watches;
        write_frames(rings, nixl);
        write_leases(rings, nixl);
        self.write_lease_stream();
        let (rings, nixl) = self.halves();
        write_consumed(rings, nixl);
        Ok(())
    }

    /// Watches the parcels that new frames and a new answer name.
    fn watch_announced_parcels(&mut self) -> Option<()> {
        let (rings, nixl) = self.halves();
        for position in nixl.sent.frames..rings.frames_out.position() {
            if let Some(FrameContent::Parcel(id)) =
                rings.frames_out.slot_at(position).header().map(|header| header.content)
            {
                nixl.sent.watch(id, WatchKind::UntilEnded)?;
            }
        }
        if nixl.sent.answer_stamp != rings.our_leases().answer.stamp()
            && let Some(id) = rings.our_leases().answered_parcel()
        {
            nixl.sent.watch(id, WatchKind::Reading)?;
            if self.owner.progress(id).is_some_and(|progress| progress.is_pages) {
                self.write_pages(id);
            }
        }
        Some(())
    }

    fn write_lease_stream(&mut self) {
        let link = &mut self.cx.links[self.link];
        if let bytes @ [_, ..] = link.lease_stream.unsent() {
            link.transport.expect_nixl().send(&Record::Lease { bytes });
            link.lease_stream.mark_sent(bytes.len());
        }
    }

    fn write_pages(&mut self, id: ParcelId) {
        let blocks = &self.cx.lane.ops.plan(id.slot).source;
        blocks.strips().for_each(|strip| strip.put(self.scratch));
        let ((rows, pitch), ids) = (blocks.rows(), blocks.ids.as_bytes());
        self.cx.links[self.link].transport.expect_nixl().send(&Record::Pages {
            rows,
            pitch,
            strips: self.scratch,
            ids,
        });
        self.scratch.clear();
    }
}

/// Whether the peer has yet to be told this value. It is taken as told from now on.
fn is_news<T: Copy + PartialEq>(told: &mut T, value: T) -> bool {
    std::mem::replace(told, value) != value
}

fn write_frames(rings: &Rings, nixl: &mut NixlLink) {
    let frames = rings.frames_out.position();
    for position in std::mem::replace(&mut nixl.sent.frames, frames)..frames {
        nixl.send(&Record::Frame { bytes: rings.frames_out.slot_at(position).export(&mut [0; FRAME_BYTES]) });
    }
}

/// Only an inline send, or a ring that fills, waits for this. Otherwise it goes with the next record.
fn write_consumed(rings: &Rings, nixl: &mut NixlLink) {
    let (told, consumed) = (nixl.sent.frames_consumed, rings.frames_consumed());
    let is_inline = |position| {
        nixl.mirror
            .frames
            .slot_at(position)
            .header()
            .is_some_and(|header| matches!(header.content, FrameContent::Inline { .. }))
    };
    if consumed != told
        && (nixl.has_unsent() || consumed - told >= FRAMES as u64 / 4 || (told..consumed).any(is_inline))
    {
        nixl.sent.frames_consumed = consumed;
        nixl.send(&Record::Consumed { frames: consumed });
    }
}

fn write_leases(rings: &Rings, nixl: &mut NixlLink) {
    let leases = rings.our_leases();
    let (question, answer) = (leases.question.stamp(), leases.answer.stamp());
    if is_news(&mut nixl.sent.question_stamp, question) {
        leases.question.with_bytes(|bytes| nixl.send(&Record::Question { stamp: question, bytes }));
    }
    if is_news(&mut nixl.sent.answer_stamp, answer) {
        leases.answer.with_bytes(|bytes| nixl.send(&Record::Answer { stamp: answer, bytes }));
    }
    if is_news(&mut nixl.sent.lease_changes, leases.changes()) {
        for (counter, count) in (0..=u8::MAX).map(|counter| (counter, leases.count(counter))) {
            if is_news(&mut nixl.sent.lease_counts[usize::from(counter)], count) {
                nixl.send(&Record::Changed { counter, count });
            }
        }
    }
}

/// Writes what is new of a parcel, and says whether to go on watching it.
fn write_parcel(nixl: &mut NixlLink, owner: &ParcelOwner, watch: &mut Watch) -> bool {
    let id = watch.id;
    let (len, placement) = match owner.table.descriptor(id.slot).inspect(id) {
        Sighting::Early => return true,
        Sighting::Gone => {
            nixl.send(&Record::Ended { id });
            return false;
        }
        Sighting::Open { len, placement } => (len, placement),
    };
    if is_news(&mut watch.is_opened, true) {
        nixl.send(&Record::Opened { id, len });
    }
    let Some((placement, progress)) = placement.zip(owner.progress(id)) else { return true };
    // A notification costs the CPU as much as copying some tens of kilobytes.
    let (step, written) = ((progress.window.len / 8).clamp(128 << 10, 2 << 20) as u64, progress.written as u64);
    if watch.written.is_none_or(|told| written >= told + step || (written > told && progress.is_stalled)) {
        let (space, offset) = (space_for_peer(nixl, placement.space, &progress), progress.window.address as u64);
        nixl.send(&Record::Written { id, placement: Placement { space, offset, ..placement }, written });
        watch.written = Some(written);
    }
    watch.kind != WatchKind::UntilWhole || watch.written != Some(len)
}

/// The space in which a reader on another host finds a parcel.
fn space_for_peer(nixl: &NixlLink, local_space: u64, progress: &ParcelProgress) -> u64 {
    let on_gpu = u64::from(progress.window.on_gpu);
    match local_space {
        _ if progress.is_pages => space::HOST_PAGES + on_gpu,
        _ if !nixl.own_ranges.covers(progress.window) => space::FIRST_REGION,
        space::HOST_POOL | space::DEVICE_POOL => local_space,
        _ => space::HOST_REGISTERED + on_gpu,
    }
}
