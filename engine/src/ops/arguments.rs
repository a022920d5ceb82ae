//! Room beside each operation for what is too large or too rare to ride in its command.

use std::cell::UnsafeCell;
use std::sync::Arc;

use spinlane_ring::parcel::ParcelId;

use crate::error::Error;
use crate::kv::Plan;
use crate::memory::{Span, TensorInfo};
use crate::sys::cuda::{Event, Stream};

/// A field means something only if the operation's command says so.
#[repr(C, align(64))]
pub(crate) struct OpArguments {
    /// An address or a key on the way in. On the way out, an inline message that must outlive its frame.
    pub(crate) bytes: [u8; super::limits::MAX_INLINE_BYTES],
    pub(crate) address_len: usize,
    pub(crate) parcel: ParcelId,
    /// The incarnation of a ticket's owner.
    pub(crate) owner: u64,
    /// Where a ticket says that its message lies whole. The address is 0 if it does not say.
    pub(crate) whole_at: Span,
    /// The region that an in-place message lies in, and its offset there. None is the pool.
    pub(crate) region: Option<(u64, usize)>,
    pub(crate) tensor: Option<TensorInfo>,
    pub(crate) after: Stream,
    /// Made on first use and kept for the slot's later operations.
    pub(crate) after_event: Option<Arc<Event>>,
    pub(crate) then: Stream,
    /// Why a connection failed, at more length than a status.
    pub(crate) error: Option<Error>,
    /// Whom a connection with an empty address is to.
    pub(crate) metadata: Vec<u8>,
}

/// An annex belongs to the caller's side until the command is submitted, and then to the core
/// until the operation completes. The command and the notice carry it across. A plan stays with
/// the core for longer, until the operation retires.
pub(crate) struct ArgumentTable {
    arguments: Box<[UnsafeCell<OpArguments>]>,
    plans: Box<[UnsafeCell<Option<Box<Plan>>>]>,
}

// SAFETY: each annex is used by one side at a time.
unsafe impl Sync for ArgumentTable {}

impl ArgumentTable {
    pub(crate) fn new(count: usize) -> Self {
        let empty = |_| {
            UnsafeCell::new(OpArguments {
                bytes: [0; super::limits::MAX_INLINE_BYTES],
                address_len: 0,
                parcel: ParcelId::default(),
                owner: 0,
                whole_at: Span::default(),
                region: None,
                tensor: None,
                after: Stream::NULL,
                after_event: None,
                then: Stream::NULL,
                error: None,
                metadata: Vec::new(),
            })
        };
        Self { arguments: (0..count).map(empty).collect(), plans: (0..count).map(|_| UnsafeCell::default()).collect() }
    }

    /// # Safety
    /// The annex belongs to the caller's side for as long as the reference lives, and the caller
    /// holds no other reference to it.
    #[inline]
    #[expect(clippy::mut_from_ref, reason = "ownership follows the operation, not the borrow")]
    pub(crate) unsafe fn get(&self, op: u16) -> &mut OpArguments {
        // SAFETY: the caller vouches for it.
        unsafe { &mut *self.arguments[usize::from(op)].get() }
    }

    /// # Safety
    /// As for `get`.
    #[inline]
    #[expect(clippy::mut_from_ref, reason = "ownership follows the operation, not the borrow")]
    pub(crate) unsafe fn plan(&self, op: u16) -> &mut Option<Box<Plan>> {
        // SAFETY: the caller vouches for it.
        unsafe { &mut *self.plans[usize::from(op)].get() }
    }
}
