//! The rounds that an owner gathers into parcels, or lets NIXL read in place. Each has one of the lane's
//! internal operations, which is called a serve.

use arrayvec::ArrayVec;

use super::messages::{send, send_failure};
use super::rounds::{PlannedRound, RoundPlanner};
use crate::error::{ErrorKind, Result};
use crate::memory::ValidSpan;
use crate::ops::limits::INTERNAL_OPERATIONS;
use crate::ops::{OpMap, Path};
use crate::relay::context::{ActiveOp, LinkContext, Role};
use crate::relay::links::PerLink;
use crate::relay::parcel::owner::ParcelOwner;
use crate::relay::parcel::pools::Account;
use crate::relay::parcel::transfer::CallerMemory;
use crate::relay::wire::lease_message::{LeaseMessage, PULL_TURNS};
use crate::sys::now_ns;

/// While questions wait for a slot, a reader whose parcel has not moved for this long loses its round.
const MAX_STALL_NS: u64 = 5_000_000_000;
/// The same for blocks that are read where they lie, whose progress the owner cannot see.
const MAX_IN_PLACE_NS: u64 = 120_000_000_000;
/// The same, whether or not anything waits, for a round that is beyond its link's quota of the device pool.
const MAX_OVER_QUOTA_NS: u64 = 1_000_000_000;
const STALL_CHECK_NS: u64 = MAX_STALL_NS / 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum ServeStage {
    New,
    /// Its parcel waits for credit, and so does the answer that names it.
    AwaitingCredit,
    Answered,
}

struct Serve {
    grant: PlannedRound,
    stage: ServeStage,
    /// It has taken its link's rounds over the quota.
    is_over_quota: bool,
    /// How much of its parcel was last seen filled, and since when.
    stall: Option<(usize, u64)>,
}

#[derive(Default)]
struct LinkServes {
    /// In the order of their questions.
    ops: ArrayVec<u16, PULL_TURNS>,
    standing: Standing,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Standing {
    #[default]
    Usual,
    /// The reader has been told `Busy`, and gets its `Resume` once one of its rounds has ended and there is a slot.
    AwaitsOwnRound,
    AwaitsSlot,
    /// It has had that `Resume`, and no round since.
    Resumed,
}

/// A serve that has given back all that it held.
pub(super) struct EndedServe {
    pub(super) offer: u16,
    /// What the reader has read.
    pub(super) len: usize,
}

pub(super) struct Serves {
    records: OpMap<Serve>,
    all: ArrayVec<u16, INTERNAL_OPERATIONS>,
    links: PerLink<LinkServes>,
    last_generation: u64,
    stall_check_at_ns: u64,
    /// The lane's count of shortages at the last check.
    shortages_seen: u64,
}

impl Serves {
    pub(super) fn new(slots: usize) -> Result<Self> {
        let (records, all, links) = (OpMap::new(slots)?, ArrayVec::new(), PerLink::default());
        Ok(Self { records, all, links, last_generation: 0, stall_check_at_ns: 0, shortages_seen: 0 })
    }

    pub(super) fn add_link(&mut self, link: u16) {
        self.links.reset(link);
    }

    #[inline]
    pub(super) fn has_work(&self, link: u16) -> bool {
        !self.links[link].ops.is_empty() || self.links[link].standing == Standing::AwaitsSlot
    }

    pub(super) fn of_link(&self, link: u16) -> ArrayVec<u16, PULL_TURNS> {
        self.links[link].ops.clone()
    }

    pub(super) fn of_offer(&self, offer: u16) -> ArrayVec<u16, INTERNAL_OPERATIONS> {
        self.all.iter().copied().filter(|&serve| self.records[serve].grant.offer == offer).collect()
    }

    /// A slot for one more of a link's rounds. Half of them go only to links that have none.
    fn take_slot(&self, cx: &mut LinkContext<'_>, link: u16) -> Option<u16> {
        let held = &self.links[link].ops;
        if held.is_full() || (!held.is_empty() && self.all.len() >= INTERNAL_OPERATIONS / 2) {
            return None;
        }
        let slot = cx.lane.begin_internal();
        if slot.is_none() {
            cx.links.wake_by(now_ns() + STALL_CHECK_NS);
        }
        slot
    }

    pub(super) fn has_slot_for(&self, cx: &mut LinkContext<'_>, link: u16) -> bool {
        self.take_slot(cx, link).map(|slot| cx.lane.ops.end_internal(slot)).is_some()
    }

    /// Starts on the round that was planned last, and returns its serve. Without a slot, the reader is told to wait.
    pub(super) fn begin(
        &mut self,
        cx: &mut LinkContext<'_>,
        parcels: &mut ParcelOwner,
        planner: &mut RoundPlanner,
        (link, mut grant): (u16, PlannedRound),
    ) -> Option<u16> {
        // Or else a reader that returns a round would get its slot back at once, ahead of all that have been refused.
        let may_have_last_slot = self.links[link].standing == Standing::Resumed || !cx.links[link].has_lease_stream();
        let may_try = !grant.must_wait && (may_have_last_slot || self.all.len() + 1 < INTERNAL_OPERATIONS);
        let Some(serve) = may_try.then(|| self.take_slot(cx, link)).flatten() else {
            self.links[link].standing = if grant.must_wait { Standing::AwaitsOwnRound } else { Standing::AwaitsSlot };
            send(cx.links, link, &LeaseMessage::Found { tag: grant.tag, generation: grant.round.generation });
            send(cx.links, link, &LeaseMessage::Busy { tag: grant.tag });
            return None;
        };
        if self.links[link].standing == Standing::Resumed {
            self.links[link].standing = Standing::Usual;
        }
        std::mem::swap(&mut cx.lane.ops.plan(serve).source, &mut planner.source);
        self.last_generation += 1;
        let (generation, buffer) = (self.last_generation, ValidSpan::default());
        cx.begin(serve, ActiveOp { role: Role::Serve, link: None, path: Some(grant.path), generation, buffer });
        cx.bind(serve, link);
        grant.round.parcel = parcels.create(cx, serve, CallerMemory::Blocks { on_gpu: grant.round.on_gpu }, grant.len);
        self.records.insert(serve, Serve { grant, stage: ServeStage::New, is_over_quota: false, stall: None });
        self.all.push(serve);
        self.links[link].ops.push(serve);
        Some(serve)
    }

    /// Places a serve's parcel, answers with it, and fills it as far as the reader allows.
    pub(super) fn gather(
        &mut self,
        cx: &mut LinkContext<'_>,
        parcels: &mut ParcelOwner,
        planner: &mut RoundPlanner,
        (link, serve): (u16, u16),
    ) -> Result<(), ErrorKind> {
        let record = &mut self.records[serve];
        if record.stage != ServeStage::Answered {
            let PlannedRound { tag, round, path, window_bytes, .. } = record.grant;
            if !parcels.place_round(cx, serve, window_bytes)? {
                if std::mem::replace(&mut record.stage, ServeStage::AwaitingCredit) == ServeStage::New {
                    send(cx.links, link, &LeaseMessage::Found { tag, generation: round.generation });
                }
                return Ok(());
            }
            let account = Account { link, on_gpu: true, is_lease: true };
            record.is_over_quota =
                path == Path::DeviceSlot && window_bytes.is_some() && parcels.pools.are_rounds_over_quota(account);
            cx.spend_step();
            parcels.open(cx, serve);
            parcels.publish_progress(cx, serve);
            cx.links[link]
                .transport
                .nixl_mut()
                .into_iter()
                .for_each(|nixl| nixl.watch_round(record.grant.round.parcel));
            planner.grant(cx, link, &record.grant, Some(serve));
            record.stage = ServeStage::Answered;
        }
        parcels.fill(cx, serve)?;
        if record.is_over_quota {
            let now_ns = now_ns();
            if Self::stalled_ns(record, parcels, serve, now_ns) >= MAX_OVER_QUOTA_NS {
                return Err(ErrorKind::Stale);
            }
            cx.links.wake_by(now_ns + STALL_CHECK_NS);
        }
        Ok(())
    }

    fn stalled_ns(record: &mut Serve, parcels: &ParcelOwner, serve: u16, now_ns: u64) -> u64 {
        let Some(filled) = parcels.filled_bytes(serve) else { return 0 };
        let since_ns = record.stall.filter(|stall| stall.0 == filled).map_or(now_ns, |stall| stall.1);
        record.stall = Some((filled, since_ns));
        now_ns - since_ns
    }

    /// Tells a reader that has been refused to ask again, if there is a slot for it now.
    pub(super) fn resume(&mut self, cx: &mut LinkContext<'_>, link: u16) {
        match self.links[link].standing {
            Standing::AwaitsSlot if self.has_slot_for(cx, link) => {
                (self.links[link].standing, cx.worked) = (Standing::Resumed, true);
                send(cx.links, link, &LeaseMessage::Resume {});
            }
            Standing::AwaitsSlot => cx.links.keep_due(link),
            _ => {}
        }
    }

    /// A serve to end, if a question waits, here or on another endpoint of the lane, and every slot is taken.
    /// Stopped readers would keep theirs for ever.
    pub(super) fn find_stalled(&mut self, cx: &LinkContext<'_>, parcels: &ParcelOwner) -> Option<u16> {
        let shortages = cx.lane.ops.internal_shortages;
        let now_ns = (std::mem::replace(&mut self.shortages_seen, shortages) != shortages).then(now_ns)?;
        if now_ns < self.stall_check_at_ns {
            return None;
        }
        let stalled = self.all.iter().copied().filter(|&serve| !parcels.has_result(serve)).find(|&serve| {
            let record = &mut self.records[serve];
            let limit_ns = if record.grant.path == Path::InPlace { MAX_IN_PLACE_NS } else { MAX_STALL_NS };
            Self::stalled_ns(record, parcels, serve, now_ns) >= limit_ns
        });
        if stalled.is_none() {
            self.stall_check_at_ns = now_ns + STALL_CHECK_NS;
        }
        stalled
    }

    /// The parcel of `serve` has a result. Returns the serve once nothing reads the offer's blocks for it.
    pub(super) fn settle(
        &mut self,
        cx: &mut LinkContext<'_>,
        parcels: &mut ParcelOwner,
        serve: u16,
    ) -> Option<EndedServe> {
        let link = cx.op(serve).link?;
        let settlement = Some(parcels.settle(cx, serve)).filter(|settlement| settlement.is_over)?;
        cx.lane.ops.end_internal(serve);
        self.all.retain(|other| *other != serve);
        self.links[link].ops.retain(|other| *other != serve);
        if self.links[link].standing == Standing::AwaitsOwnRound {
            self.links[link].standing = Standing::AwaitsSlot;
        }
        let Serve { grant, stage, .. } = self.records.take(serve)?;
        if stage != ServeStage::Answered {
            send_failure(cx.links, link, grant.tag, settlement.status.err().unwrap_or(ErrorKind::Stale).into());
        }
        Some(EndedServe { offer: grant.offer, len: if settlement.status.is_ok() { settlement.len } else { 0 } })
    }
}
