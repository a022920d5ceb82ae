//! What a link over NIXL has beyond its rings, and how it finds a parcel's bytes.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::CString;
use std::sync::Arc;

use spinlane_ring::parcel::{ParcelId, Placement};

use super::network::Network;
use super::sent_state::{SentState, WatchKind};
use crate::copy::StagingBuffer;
use crate::kv::BlockCursor;
use crate::memory::Span;
use crate::ops::Path;
use crate::relay::transport::location::{Obstacle, ReadRequest, ReadTarget, RemoteWindow};
use crate::relay::wire::link_segment::PeerMirror;
use crate::relay::wire::metadata::Metadata;
use crate::relay::wire::parcel_table::{ParcelTable, space};
use crate::relay::wire::ranges::RegisteredRanges;
use crate::relay::wire::record::{HEADER_BYTES, Record};
use crate::sys::nixl::PreparedRead;

/// Smaller pages are quicker packed together, since each costs a read of its own.
const MIN_DIRECT_PIECE_BYTES: usize = 16 << 10;
pub(super) const MAX_POSTED_READS: usize = 16;

pub(crate) struct NixlLink {
    /// Random, and known to the two ends alone.
    pub(super) id: u64,
    pub(super) agent_name: CString,
    pub(super) metadata: Metadata,
    /// What our own endpoint has registered.
    pub(crate) own_ranges: Arc<RegisteredRanges>,
    /// Whether both ends have GPUDirect. Otherwise NIXL touches our GPU memory only if a caller insists.
    pub(super) has_gpu_direct: bool,
    pub(super) mirror: PeerMirror,
    /// Where the pages of the last `Pages` record lie, and their size, until a pull takes them.
    pub(super) pages: BlockCursor,
    pub(super) pages_bytes: usize,
    /// The operations that have bytes left to ask for, oldest first.
    pub(super) waiting_reads: VecDeque<u16>,
    /// In the order of their posting.
    pub(super) posted_reads: Vec<PostedRead>,
    pub(super) sent: SentState,
    /// A header, and the records that are still to be sent.
    outbox: Vec<u8>,
    last_sent: u64,
    pub(super) last_received: u64,
    /// Notifications that overtook another, by their numbers.
    pub(super) early: BTreeMap<u64, Vec<u8>>,
    pub(super) silent_ns: u64,
    /// The link ends once what has arrived has been read.
    pub(super) is_lost: bool,
}

/// One read that NIXL has been asked for.
pub(super) struct PostedRead {
    /// None once a staged read's operation has ended.
    pub(super) op: Option<u16>,
    /// None once the read is over.
    pub(super) request: Option<PreparedRead>,
    /// The read, if it is one run.
    pub(super) run: Option<[usize; 3]>,
    /// None if it goes straight to the destination.
    pub(super) staging: Option<StagingBuffer>,
    pub(super) len: usize,
    /// How far the operation has come once these bytes are in place.
    pub(super) progress: usize,
}

/// NIXL copies a name of up to 15 bytes without allocating.
pub(crate) fn agent_name(incarnation: u64) -> CString {
    CString::new(format!("{:015x}", incarnation >> 4)).unwrap_or_default()
}

impl NixlLink {
    pub(super) fn new(id: u64, metadata: Metadata, mirror: PeerMirror, own: &Metadata) -> Box<Self> {
        let mut outbox = Vec::with_capacity(16 << 10);
        outbox.resize(HEADER_BYTES, 0);
        Box::new(Self {
            id,
            agent_name: agent_name(metadata.profile.incarnation),
            has_gpu_direct: own.has_gpu_direct() && metadata.has_gpu_direct(),
            metadata,
            own_ranges: Arc::default(),
            mirror,
            pages: BlockCursor::default(),
            pages_bytes: 0,
            waiting_reads: VecDeque::with_capacity(own.profile.slots),
            posted_reads: Vec::with_capacity(MAX_POSTED_READS),
            sent: SentState::new(),
            outbox,
            last_sent: 0,
            last_received: 0,
            early: BTreeMap::new(),
            silent_ns: 0,
            is_lost: false,
        })
    }

    /// Puts a record in the next notification.
    pub(crate) fn send(&mut self, record: &Record<'_>) {
        record.encode(&mut self.outbox);
    }

    pub(super) fn has_unsent(&self) -> bool {
        self.outbox.len() > HEADER_BYTES
    }

    /// Sends the outbox as one notification.
    pub(super) fn flush(&mut self, network: &mut dyn Network) {
        self.last_sent += 1;
        self.outbox[..8].copy_from_slice(&self.id.to_le_bytes());
        self.outbox[8..HEADER_BYTES].copy_from_slice(&self.last_sent.to_le_bytes());
        self.is_lost |= network.notify(&self.agent_name, &self.outbox).is_err();
        self.outbox.truncate(HEADER_BYTES);
    }

    pub(crate) fn hang_up(&mut self) {
        self.send(&Record::Goodbye {});
    }

    /// Has our copy of a get's descriptor filled in: from its ticket if that says where the
    /// parcel lies whole, or else by the owner.
    pub(crate) fn follow_ticket(&mut self, parcels: &ParcelTable, id: ParcelId, whole_at: Option<Span>) {
        if !parcels.has_slot(id.slot) {
            return;
        }
        let descriptor = parcels.descriptor(id.slot);
        // The metadata that covers it may still be on its way.
        let is_usable = |&span: &Span| descriptor.generation() < id.generation && self.metadata.ranges.covers(span);
        let Some(Span { address, len, .. }) = whole_at.filter(is_usable) else {
            return self.send(&Record::Watch { id });
        };
        let is_in_pool = address.wrapping_sub(self.metadata.pool_address) < self.metadata.profile.pool_bytes;
        let space = if is_in_pool { space::HOST_POOL } else { space::HOST_REGISTERED };
        descriptor.open(id, len as u64);
        descriptor.place(Placement {
            space,
            offset: address as u64,
            window: len as u64,
            route: Path::HostSlot.code().into(),
        });
        descriptor.advance(len as u64);
    }

    /// The window of a parcel of `len` bytes in its owner's memory, and the path that the read would take.
    pub(crate) fn locate(
        &self,
        placement: Placement,
        len: usize,
        request: ReadRequest<'_>,
    ) -> Result<(RemoteWindow, Path), Obstacle> {
        let (is_reachable, is_pull) = match request.target {
            _ if placement.space > space::DEVICE_PAGES => return Err(Obstacle::Unreachable),
            ReadTarget::Mapping => return Err(Obstacle::Unreachable),
            ReadTarget::Buffer(buffer) => (self.reaches(buffer, request.path), false),
            ReadTarget::Blocks { destination, .. } => (self.moves_in_place(destination, request.path), true),
        };
        let span = Span {
            address: placement.offset as usize,
            len: placement.window as usize,
            on_gpu: placement.space % 2 == 1,
        };
        let is_pages = placement.space >= space::HOST_PAGES;
        let is_there = if is_pages {
            matches!(request.target, ReadTarget::Blocks { knows_source: true, .. }) && span.len == len
        } else {
            self.metadata.ranges.covers(span)
        };
        if !is_there {
            // The parcel may have ended, and its memory been unregistered, since we last heard of it.
            let may_be_outdated = !is_pages && self.metadata.ranges.edition() > 0;
            return Err(if may_be_outdated { Obstacle::Unreachable } else { Obstacle::Malformed });
        }
        // A read cannot be stopped, so one that a blocking call makes could outlast its timeout.
        let is_direct = is_reachable && request.path.map_or(!request.is_blocking, |path| path == Path::Nixl);
        let path = if is_direct && is_pull == is_pages { Path::Nixl } else { Path::NixlStaged };
        Ok((RemoteWindow { span, is_direct, is_pages }, path))
    }

    /// Puts the pages that a peer of the first release has described in `source`, if they have this size.
    pub(crate) fn take_pages(&mut self, len: usize, source: &mut BlockCursor) {
        if std::mem::take(&mut self.pages_bytes) == len {
            std::mem::swap(&mut self.pages, source);
        }
    }

    /// Keeps the peer informed of a parcel that it is about to read.
    pub(crate) fn watch_round(&mut self, id: ParcelId) {
        self.is_lost |= self.sent.watch(id, WatchKind::Reading).is_none();
    }

    /// Whether NIXL should read or write these blocks of ours where they lie.
    pub(crate) fn moves_in_place(&self, blocks: &BlockCursor, insisted: Option<Path>) -> bool {
        insisted.map_or(blocks.mean_piece_bytes() >= MIN_DIRECT_PIECE_BYTES, |path| path == Path::Nixl)
            && blocks.extents().all(|extent| self.reaches(extent, insisted))
    }

    /// Whether this memory of ours is registered, and worth moving where it lies.
    #[inline]
    pub(crate) fn reaches(&self, span: Span, insisted: Option<Path>) -> bool {
        (!span.on_gpu || self.has_gpu_direct || insisted.is_some()) && self.own_ranges.covers(span)
    }

    /// The owner hears of a long read, so that our death would end its parcel.
    pub(crate) fn start_read(&mut self, op: u16, id: ParcelId, is_long: bool) {
        self.waiting_reads.push_back(op);
        if is_long {
            self.send(&Record::Claim { id });
        }
    }

    /// Asks for no more, and cuts the operation loose from its staged reads.
    pub(crate) fn stop_read(&mut self, op: u16, has_bytes_left: bool) {
        if has_bytes_left && let Some(position) = self.waiting_reads.iter().position(|&other| other == op) {
            self.waiting_reads.remove(position);
        }
        for read in self.posted_reads.iter_mut().filter(|read| read.staging.is_some()) {
            read.op.take_if(|other| *other == op);
        }
    }
}
