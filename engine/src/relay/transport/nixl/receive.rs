//! Acting on what a peer over NIXL has said. Each step gives None if the peer broke the protocol.

use spinlane_ring::parcel::{Descriptor, ParcelId};
use spinlane_ring::returns::{Return, Verdict};

use super::agent::AgentState;
use super::event::NixlEvent;
use super::link::NixlLink;
use super::sent_state::WatchKind;
use crate::error::Error;
use crate::ops::NO_OP;
use crate::relay::context::LinkContext;
use crate::relay::parcel::owner::ParcelOwner;
use crate::relay::parcel::reader::ParcelReader;
use crate::relay::wire::codec::Decoder;
use crate::relay::wire::metadata::Metadata;
use crate::relay::wire::record::Record;

/// How many notifications may overtake one.
const MAX_EARLY: usize = 4096;
const MAX_PARCEL_BYTES: u64 = 1 << 62;

/// All that one link's notification may change.
pub(super) struct NotificationReader<'a, 'b> {
    pub(super) cx: &'a mut LinkContext<'b>,
    pub(super) state: &'a mut AgentState,
    pub(super) owner: &'a mut ParcelOwner,
    pub(super) reader: &'a mut ParcelReader,
    pub(super) events: &'a mut Vec<NixlEvent>,
    pub(super) link: u16,
}

impl NotificationReader<'_, '_> {
    fn nixl(&mut self) -> &mut NixlLink {
        self.cx.links[self.link].transport.expect_nixl()
    }

    /// Reads a notification's records when their turn has come, and those that have waited for it.
    pub(super) fn read(&mut self, sequence: u64, records: &[u8]) -> Option<()> {
        let nixl = self.nixl();
        nixl.silent_ns = 0;
        if sequence != nixl.last_received + 1 {
            let is_early = sequence > nixl.last_received && nixl.early.len() < MAX_EARLY;
            return (sequence == 0 || (is_early && nixl.early.insert(sequence, records.to_vec()).is_none()))
                .then_some(());
        }
        self.on_records(records)?;
        while let nixl = self.nixl()
            && let Some(records) = nixl.early.remove(&(nixl.last_received + 1))
        {
            self.on_records(&records)?;
        }
        Some(())
    }

    fn on_records(&mut self, records: &[u8]) -> Option<()> {
        self.nixl().last_received += 1;
        self.cx.worked = true;
        let mut records = Decoder(records);
        while !records.0.is_empty() && self.cx.links.fault(self.link).is_none() {
            self.on_record(Record::decode(&mut records)?)?;
        }
        Some(())
    }

    fn on_record(&mut self, record: Record<'_>) -> Option<()> {
        let link = &mut self.cx.links[self.link];
        let (parcels, nixl) = (&link.remote.parcels, link.transport.expect_nixl());
        // Our copy of a descriptor, unless it has moved on to a later parcel.
        let descriptor = |id: ParcelId| -> Option<Option<&Descriptor>> {
            let descriptor = parcels.has_slot(id.slot).then(|| parcels.descriptor(id.slot))?;
            Some(Some(descriptor).filter(|descriptor| descriptor.generation() <= id.generation))
        };
        match record {
            Record::Hello { .. } | Record::Welcome {} | Record::Refusal { .. } => return None,
            Record::NewEdition { .. } | Record::EditionInUse { .. } => return None,
            Record::Goodbye {} => nixl.is_lost = true,
            Record::Metadata { metadata } => {
                let metadata = Metadata::decode(metadata).ok().filter(|new| new.profile == nixl.metadata.profile)?;
                nixl.is_lost |= self.state.load(&metadata).map_err(Error::logged).is_err();
                nixl.metadata = metadata;
            }
            Record::Frame { bytes } => {
                nixl.mirror.frames.reserve()?.import(bytes)?;
                nixl.mirror.frames.commit();
            }
            Record::Withdrawal { frame } => nixl.mirror.frames.slot_at(frame.into()).withdraw(),
            Record::Consumed { frames } => nixl.mirror.set_frames_consumed(frames),
            Record::Opened { id, len } => {
                let descriptor = descriptor(id).filter(|_| len <= MAX_PARCEL_BYTES)?;
                descriptor.filter(|old| old.generation() < id.generation).inspect(|old| old.open(id, len));
            }
            Record::Written { id, placement, written } => {
                let descriptor = descriptor(id).filter(|_| written <= MAX_PARCEL_BYTES)?;
                if let Some(descriptor) = descriptor.filter(|old| old.is_intact(id) && old.written() < Some(written)) {
                    descriptor.place(placement);
                    descriptor.advance(written);
                }
            }
            Record::Ended { id } => drop(descriptor(id)?.inspect(|descriptor| descriptor.end(id))),
            Record::Question { stamp, bytes } => nixl.mirror.leases().question.post(stamp, bytes),
            Record::Answer { stamp, bytes } => nixl.mirror.leases().answer.post(stamp, bytes),
            Record::Changed { counter, count } => nixl.mirror.leases().set_count(counter, count),
            Record::Pages { rows, pitch, strips, ids } => {
                let mut strips = Decoder(strips);
                let ids = ids.as_chunks().0.iter().map(|&id| u32::from_le_bytes(id));
                nixl.pages_bytes = nixl.pages.describe(std::iter::from_fn(|| strips.take()), ids, (rows, pitch))?;
            }
            Record::Lease { bytes } => {
                link.lease_stream.receive(bytes);
                (link.has_lease_stream() && !link.lease_stream.is_overrun()).then_some(())?;
            }
            Record::Watch { id } if self.owner.table.has_slot(id.slot) => nixl.sent.watch(id, WatchKind::UntilWhole)?,
            Record::Watch { .. } => return None,
            Record::Claim { id } => {
                if self.owner.claim_for(self.cx, self.link, id) {
                    self.nixl().sent.watch(id, WatchKind::Reading)?;
                }
            }
            Record::Return { id, verdict, op } => self.on_return(id, verdict, op),
            Record::Verify { id, op } => {
                let was_open = self.owner.claim_for(self.cx, self.link, id);
                self.nixl().send(&Record::Confirmation { id, op, was_open });
            }
            Record::Confirmation { id, op, was_open } => {
                let step = self.reader.on_confirmation(self.cx, (self.link, op), id, was_open);
                self.events.extend(step.map(|step| NixlEvent::Read { op, step }));
            }
        }
        Some(())
    }

    fn on_return(&mut self, id: ParcelId, verdict: Verdict, readers_op: u16) {
        let was_open = self.owner.claim_for(self.cx, self.link, id);
        if was_open {
            let returned = self.owner.on_return(self.cx, self.link, Return::new(id, verdict));
            self.events.extend(returned.map(|op| NixlEvent::Returned { op }));
            if verdict != Verdict::Drained {
                self.nixl().sent.unwatch(id);
            }
        }
        let is_awaited = matches!(verdict, Verdict::Read | Verdict::Declined) && readers_op != NO_OP;
        if is_awaited && self.cx.links.fault(self.link).is_none() {
            self.nixl().send(&Record::Confirmation { id, op: readers_op, was_open });
        }
    }
}
