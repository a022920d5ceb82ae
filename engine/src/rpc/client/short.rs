//! Calls whose request leaves before anything is recorded of them, so that the records are made while it travels.
//!
//! That takes a caller-driven lane, and a request of one small part in host memory. The call then starts as any other
//! that has been sent, so timeouts, cancels and disconnects need not know of it.

use super::Call;
use super::call::CallBytes;
use super::shared::{CallPlan, ClientShared, PlannedRange};
use crate::memory::Span;
use crate::ops::Path;
use crate::rpc::pipe::{MAX_SHORT_BYTES, ShmPipe};
use crate::rpc::wire::{Header, MessageKind};

/// A call that nothing can refuse.
pub(crate) struct ShortCall {
    pub(crate) slot: u8,
    op: u16,
    generation: u64,
    abandons: bool,
    /// Both are host memory, within the client's limits.
    body: Span,
    target: Span,
}

impl ShortCall {
    /// None leaves the call to the general way, which also says what is wrong with it. `may_be_in_place` is whether
    /// the caller knows that slot's payload area.
    #[inline(always)]
    pub(super) fn new(
        shared: &ClientShared,
        (slot, may_be_in_place): (u8, bool),
        call: &Call<'_>,
        buffer: Span,
    ) -> Option<Self> {
        let ClientShared { requests, limits, .. } = shared;
        let (max_body_bytes, max_reply_bytes) = (limits.request_bytes as usize, limits.reply_bytes as usize);
        let body = match call.parts[..] {
            [] => Span::default(),
            [CallBytes::InPayloadArea { len }] if may_be_in_place && len <= max_body_bytes => {
                Span { address: requests.address(slot.into(), requests.body(len)), len, on_gpu: false }
            }
            [part] => part.within(buffer)?,
            _ => return None,
        };
        let target = match call.ranges[..] {
            [] => Span { len: buffer.len.min(max_reply_bytes), ..buffer },
            [range] => range.within(buffer)?,
            _ => return None,
        };
        let fits = body.len <= max_body_bytes.min(MAX_SHORT_BYTES) && target.len <= max_reply_bytes;
        let (op, generation, abandons) = (call.op, call.generation, call.abandons);
        (fits && !body.on_gpu && !target.on_gpu && call.is_well_formed()).then_some(Self {
            slot,
            op,
            generation,
            abandons,
            body,
            target,
        })
    }

    #[inline]
    fn header(&self) -> Header {
        let mut header = Header::new(MessageKind::Request, self.body.len as u32);
        (header.op, header.generation) = (self.op.into(), self.generation.into());
        header.capacity = (self.target.len as u32).into();
        header
    }

    /// Records the call once its request has left.
    #[inline]
    pub(super) fn write_plan(&self, plan: &mut CallPlan, is_blocking: bool) {
        (plan.header, plan.path, plan.has_left) = (self.header(), Path::HostSlot, true);
        (plan.abandons, plan.is_detached) = (self.abandons, self.abandons && is_blocking);
        plan.parts.clear();
        plan.ranges.clear();
        if self.target.len > 0 {
            plan.ranges.push(PlannedRange { target: self.target, written_at: self.target.address, remote_key: 0 });
        }
    }
}

/// A connection over shared memory that has room for a call, and no request that would have to leave first.
pub(crate) struct ShortSender<'a> {
    pipe: &'a mut ShmPipe,
    next_id: u64,
}

impl<'a> ShortSender<'a> {
    /// It is made before the call is checked, so that the ring's lines arrive meanwhile.
    #[inline]
    pub(super) fn new(pipe: &'a mut ShmPipe, next_id: u64) -> Self {
        pipe.prepare_to_write();
        Self { pipe, next_id }
    }

    /// Sends the request, unless the ring is full or the server lacks short slots, and says whether it has.
    ///
    /// # Safety
    /// The call's body may be read. If it is sent, the call is the core's next command.
    #[inline(always)]
    pub(crate) unsafe fn send(self, call: &ShortCall) -> bool {
        let Span { address, len, .. } = call.body;
        // SAFETY: the caller vouches for the body, which may have no address if it is empty.
        let body = if len == 0 { &[][..] } else { unsafe { std::slice::from_raw_parts(address as *const u8, len) } };
        self.pipe.write_short(&call.header().with_id(self.next_id), body)
    }
}
