//! The core's access to the memory of calls in flight. The caller's side vouches for that memory once,
//! when a call starts, and all that the core then does with it is a safe method here.

use std::io::IoSlice;
use std::sync::Arc;

use arrayvec::ArrayVec;
use zerocopy::IntoBytes;

use super::shared::{CallPlan, ClientShared, PartRoute, PlannedPart};
use crate::error::{ErrorKind, Result};
use crate::memory::Span;
use crate::resources::Resources;
use crate::rpc::pipe::{MAX_SHORT_BYTES, Pipe};
use crate::rpc::wire::{HEADER_BYTES, Header, PREFIX_BYTES, RemoteRange};
use crate::rpc::{MAX_INFLIGHT, MAX_PARTS};
use crate::sys::verbs::{QueuePair, Verb};

/// A request's parts that are sent from where they lie, and a stretch of its slot around each.
const MAX_SLICES: usize = 2 * MAX_PARTS + 1;

const _: () = assert!(MAX_INFLIGHT <= u64::BITS as usize);

/// Which of a client's slots the core may use, with a bit for each.
pub(super) struct ActiveCalls {
    shared: Arc<ClientShared>,
    active: u64,
    abandoned: u64,
}

impl ActiveCalls {
    pub(super) fn new(shared: Arc<ClientShared>) -> Self {
        Self { shared, active: 0, abandoned: 0 }
    }

    /// # Safety
    /// The slot has a call's plan. The slot is not given to another call, and the memory that the plan names
    /// stays valid, until [`end`](Self::end) and the end of the call's GPU copies. The memory of a plan that
    /// `is_detached` need last only until [`abandon`](Self::abandon).
    #[inline]
    pub(super) unsafe fn begin(&mut self, slot: u8) {
        self.active |= 1 << slot;
        self.abandoned &= !(1 << slot);
    }

    /// From now on the call's reply is dropped, and nothing of the call is copied.
    pub(super) fn abandon(&mut self, slot: u8) {
        self.abandoned |= 1 << slot;
    }

    #[inline]
    pub(super) fn end(&mut self, slot: u8) {
        self.active &= !(1 << slot);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.active == 0
    }

    /// # Panics
    /// If the slot has no active call.
    #[inline]
    pub(super) fn get(&mut self, slot: u8) -> ActiveCall<'_> {
        assert!(self.active & 1 << slot != 0);
        // SAFETY: the call is in flight, and cannot end while `self` is borrowed.
        let plan = unsafe { self.shared.plan(slot) };
        ActiveCall { shared: &self.shared, plan, slot: slot.into(), is_abandoned: self.abandoned & 1 << slot != 0 }
    }
}

pub(super) struct ActiveCall<'a> {
    shared: &'a ClientShared,
    pub(super) plan: &'a CallPlan,
    slot: usize,
    is_abandoned: bool,
}

impl ActiveCall<'_> {
    #[inline]
    fn parts_to_copy(&self, on_gpu: bool) -> impl Iterator<Item = &PlannedPart> {
        assert!(!self.is_abandoned);
        self.plan.parts.iter().filter(move |part| part.route == PartRoute::Copied && part.source.on_gpu == on_gpu)
    }

    /// Queues the copies of its GPU parts into the slot, as copies of the operation `op`.
    #[inline]
    pub(super) fn copy_gpu_parts(&mut self, lane: &mut Resources, op: u16) -> Result<(), ErrorKind> {
        // SAFETY: `begin` vouched for the source and the slot, for as long as the GPU copies.
        let copy = |part: &PlannedPart| unsafe { lane.copy(op, self.shared.place_of(self.slot, part), part.source, 0) };
        self.parts_to_copy(true).try_for_each(copy)
    }

    #[inline]
    pub(super) fn copy_host_parts(&mut self) {
        // SAFETY: `begin` vouched for the sources and the slot.
        self.parts_to_copy(false).for_each(|part| unsafe { self.shared.copy_part(self.slot, part) });
    }

    /// The last `len` bytes of the slot's prefix, which go on the wire just before the payload.
    #[inline]
    fn before_payload(&mut self, len: usize) -> &mut [u8] {
        // SAFETY: the slot is ours, and no part lies in a prefix.
        unsafe { self.shared.requests.bytes_mut(self.slot, PREFIX_BYTES - len..PREFIX_BYTES) }
    }

    /// Sends the whole frame at once if the pipe takes it as a short one, and says whether it has.
    #[inline]
    pub(super) fn write_short(&mut self, pipe: &mut Pipe, header: &Header) -> bool {
        let (requests, len) = (&self.shared.requests, self.plan.header.len.get() as usize);
        // SAFETY: the slot is ours, and its copies have finished before it is sent. No part this short is direct.
        len <= MAX_SHORT_BYTES && pipe.write_short(header, unsafe { requests.bytes(self.slot, requests.body(len)) })
    }

    /// Over a stream, puts the header before the payload. Returns the length of the frame.
    #[inline]
    pub(super) fn write_header(&mut self, header: &Header) -> usize {
        self.before_payload(HEADER_BYTES).copy_from_slice(header.as_bytes());
        HEADER_BYTES + self.plan.header.len.get() as usize
    }

    /// Sends what there is room for of the frame's bytes from `offset` on, and returns how many that was.
    #[inline]
    pub(super) fn write_frame(&mut self, pipe: &mut Pipe, offset: usize) -> Result<usize> {
        let end = PREFIX_BYTES + self.plan.header.len.get() as usize;
        // SAFETY: the slot is ours, and its copies have finished before it is sent.
        let frame = unsafe { self.shared.requests.bytes(self.slot, PREFIX_BYTES - HEADER_BYTES..end) };
        let (mut slices, mut start) = (ArrayVec::<_, MAX_SLICES>::new(), 0);
        for part in self.plan.parts.iter().filter(|part| part.route == PartRoute::Direct) {
            // SAFETY: `begin` vouched for the source. A direct part is host memory, and a detached plan has none.
            let source = unsafe { std::slice::from_raw_parts(part.source.address as *const u8, part.source.len) };
            slices.extend([&frame[start..HEADER_BYTES + part.offset], source].map(IoSlice::new));
            start = HEADER_BYTES + part.offset + source.len();
        }
        if start < frame.len() {
            slices.push(IoSlice::new(&frame[start..]));
        }
        let mut unsent = &mut slices[..];
        IoSlice::advance_slices(&mut unsent, offset);
        pipe.write(unsent)
    }

    /// Over RDMA, sends the header, the reply's ranges and the payload as one message.
    #[inline]
    pub(super) fn post(&mut self, queue_pair: &QueuePair, mut header: Header) -> Result<()> {
        let (ranges, replies) = (&self.plan.ranges, &self.shared.replies);
        header.ranges = (ranges.len() as u16).into();
        header.response_address = (replies.address(self.slot, 0..HEADER_BYTES) as u64).into();
        header.response_key = replies.remote_key().into();
        let prefix_len = HEADER_BYTES + ranges.len() * size_of::<RemoteRange>();
        let (for_header, for_ranges) = self.before_payload(prefix_len).split_at_mut(HEADER_BYTES);
        for_header.copy_from_slice(header.as_bytes());
        for (range, bytes) in ranges.iter().zip(for_ranges.chunks_exact_mut(size_of::<RemoteRange>())) {
            let (address, len) = ((range.written_at as u64).into(), (range.target.len as u32).into());
            bytes.copy_from_slice(RemoteRange { address, key: range.remote_key.into(), len }.as_bytes());
        }
        let message = PREFIX_BYTES - prefix_len..PREFIX_BYTES + self.plan.header.len.get() as usize;
        // SAFETY: a link keeps its client's memory registered for as long as its queue pair lives.
        unsafe { queue_pair.post(&[(Verb::Send, self.shared.requests.for_nic(self.slot, message))], 0) }
    }

    /// The header that an RDMA server has written. It is read once, since the server can write it again.
    #[inline]
    pub(super) fn rdma_response(&self) -> Header {
        // SAFETY: the prefix is mapped, a header needs no alignment, and any bytes are a header.
        unsafe { (self.shared.replies.address(self.slot, 0..HEADER_BYTES) as *const Header).read_volatile() }
    }

    /// Over a stream, where the reply goes on from `offset`, up to the end of a range. An abandoned call has no room.
    #[inline]
    pub(super) fn reply_room(&mut self, mut offset: usize) -> Option<&mut [u8]> {
        for range in self.plan.ranges.iter().filter(|_| !self.is_abandoned) {
            if offset < range.target.len {
                let (start, len) = ((range.written_at + offset) as *mut u8, range.target.len - offset);
                // SAFETY: that is host memory of the slot or of the caller, and `begin` vouched for both.
                return Some(unsafe { std::slice::from_raw_parts_mut(start, len) });
            }
            offset -= range.target.len;
        }
        None
    }

    /// Room for a whole reply of `len` bytes, if its first range has that and is not staged.
    #[inline]
    pub(super) fn whole_reply_room(&mut self, len: usize) -> Option<&mut [u8]> {
        if len == 0 {
            return Some(&mut []);
        }
        let range = self.plan.ranges.first().filter(|range| len <= range.target.len && !range.is_staged())?;
        // SAFETY: that is host memory of the caller, which `begin` vouched for until the call is abandoned.
        (!self.is_abandoned).then(|| unsafe { std::slice::from_raw_parts_mut(range.written_at as *mut u8, len) })
    }

    /// Copies what has been staged of a reply of `len` bytes to its ranges. Copies to a GPU are only queued.
    #[inline]
    pub(super) fn copy_staged_reply(&mut self, lane: &mut Resources, op: u16, mut len: usize) -> Result<(), ErrorKind> {
        assert!(!self.is_abandoned);
        for range in &self.plan.ranges {
            let from = Span { address: range.written_at, len: len.min(range.target.len), on_gpu: false };
            len -= from.len;
            if range.is_staged() && from.len > 0 {
                // SAFETY: `begin` vouched for the target and the slot, for as long as the GPU copies.
                unsafe {
                    match range.target.on_gpu {
                        true => lane.copy(op, range.target, from, 0)?,
                        false => {
                            (range.target.address as *mut u8).copy_from_nonoverlapping(from.address as _, from.len)
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
