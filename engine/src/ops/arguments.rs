//! Room beside each operation for what is too large or too rare to ride in its command.

use std::any::Any;
use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::Arc;

use arrayvec::ArrayVec;
use spinlane_ring::parcel::ParcelId;

use super::Action;
use super::limits::{MAX_ADDRESS_BYTES, MAX_INLINE_BYTES, MAX_KEY_BYTES};
use super::op_map::{filled, reserved};
use crate::error::{Error, Result};
use crate::kv::Plan;
use crate::memory::{Span, TensorInfo};
use crate::sys::cuda::{CudaEvent, Stream};

/// A field means something only if the operation's command or outcome says so.
#[repr(align(64))]
pub(crate) struct OpArguments {
    pub(crate) subject: Subject,
    /// The dtype and shape that go with a message, in either direction.
    pub(crate) tensor: Option<TensorInfo>,
    pub(crate) after: Stream,
    /// Made on first use and kept for the slot's later operations.
    pub(crate) after_event: Option<Arc<CudaEvent>>,
    pub(crate) then: Stream,
    pub(crate) lease: LeaseOptions,
    /// Set while it waits for its address to be connected to.
    pub(crate) deferred: Option<DeferredRequest>,
    /// Why the operation failed, at more length than a status.
    pub(crate) cause: Option<Error>,
}

/// What the caller of an offer, a pull, a renewal or a release has set.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LeaseOptions {
    /// The time for an offer to be found, and the time from then on.
    pub(crate) timeouts_ns: Option<(u64, u64)>,
    /// How many releases the offer gets, as this one says.
    pub(crate) readers: Option<u32>,
    /// The offer's key is retired with it.
    pub(crate) is_once: bool,
}

/// What a pull, a renewal or a release keeps of its command until it has a link.
#[derive(Clone, Copy)]
pub(crate) struct DeferredRequest {
    pub(crate) action: Action,
    pub(crate) timeout_ns: u64,
    /// Its deadline has been put off once, since it was the time for an offer to be found.
    pub(crate) has_had_grace: bool,
}

/// What an operation is about.
pub(crate) enum Subject {
    None,
    /// A connect is to this address.
    Address(ArrayVec<u8, MAX_ADDRESS_BYTES>),
    /// A connect is to whoever listens at this address now.
    Listener(ArrayVec<u8, MAX_ADDRESS_BYTES>),
    /// A connect is to the endpoint that this metadata describes.
    Metadata(Vec<u8>),
    Ticket(TicketFacts),
    /// A lease's key.
    Key(ArrayVec<u8, MAX_KEY_BYTES>),
    /// Where a message that goes in place lies.
    Origin(Origin),
    /// A message that the core has taken out of its frame, for a loan or for the GPU to read.
    InlineMessage([u8; MAX_INLINE_BYTES]),
    /// Something that only the operation's service knows, and takes out when it starts.
    Opaque(Box<dyn Any + Send>),
}

/// What a get's ticket says.
pub(crate) struct TicketFacts {
    /// The owner's address, not yet checked.
    pub(crate) address: ArrayVec<u8, MAX_ADDRESS_BYTES>,
    /// The owner's incarnation.
    pub(crate) owner: u64,
    pub(crate) parcel: ParcelId,
    /// Where the whole message lies in the owner's registered memory.
    pub(crate) whole_at: Option<Span>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// A reservation in the endpoint's pool.
    Pool,
    Region {
        id: u64,
        offset: usize,
    },
    /// Memory that is registered with NIXL, and that no peer can map.
    Registered,
}

impl OpArguments {
    /// Empty unless the operation is about a lease.
    pub(crate) fn key(&self) -> &[u8] {
        if let Subject::Key(key) = &self.subject { key } else { &[] }
    }

    pub(crate) fn key_copy(&self) -> ArrayVec<u8, MAX_KEY_BYTES> {
        self.key().try_into().unwrap_or_default()
    }

    /// # Panics
    /// Unless the operation is about a ticket.
    #[inline]
    pub(crate) fn ticket(&self) -> &TicketFacts {
        let Subject::Ticket(ticket) = &self.subject else { unreachable!("a get has a ticket") };
        ticket
    }
}

/// An operation's arguments belong to the caller's side until the command is submitted, and then to
/// the core until the operation completes. The command and the notice carry them across. A plan
/// stays with the core for longer, until the operation retires.
pub(crate) struct ArgumentTable {
    /// Each is written on first use, so that the slots which a lane never uses take no pages.
    arguments: Box<[UnsafeCell<MaybeUninit<OpArguments>>]>,
    is_written: Box<[UnsafeCell<bool>]>,
    plans: Box<[UnsafeCell<Option<Box<Plan>>>]>,
}

// SAFETY: each operation's arguments are used by one side at a time.
unsafe impl Sync for ArgumentTable {}

impl ArgumentTable {
    pub(crate) fn new(count: usize) -> Result<Self> {
        let mut arguments = reserved(count)?;
        // SAFETY: there is room for them, and they need no value.
        unsafe { arguments.set_len(count) };
        Ok(Self {
            arguments: arguments.into(),
            is_written: filled(count, |_| UnsafeCell::default())?,
            plans: filled(count, |_| UnsafeCell::default())?,
        })
    }

    /// # Safety
    /// The arguments belong to the caller's side for as long as the reference lives, and the caller
    /// holds no other reference to them.
    #[inline]
    #[expect(clippy::mut_from_ref, reason = "ownership follows the operation, not the borrow")]
    pub(crate) unsafe fn get(&self, op: u16) -> &mut OpArguments {
        // SAFETY: the caller vouches for the arguments, and their flag goes with them.
        let (arguments, is_written) =
            unsafe { (&mut *self.arguments[usize::from(op)].get(), &mut *self.is_written[usize::from(op)].get()) };
        if !*is_written {
            write_empty(arguments);
            *is_written = true;
        }
        // SAFETY: they have been written.
        unsafe { arguments.assume_init_mut() }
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

impl Drop for ArgumentTable {
    fn drop(&mut self) {
        for (arguments, is_written) in self.arguments.iter_mut().zip(&mut self.is_written) {
            if *is_written.get_mut() {
                // SAFETY: they have been written, and are not used again.
                unsafe { arguments.get_mut().assume_init_drop() };
            }
        }
    }
}

#[cold]
fn write_empty(arguments: &mut MaybeUninit<OpArguments>) {
    arguments.write(OpArguments {
        subject: Subject::None,
        tensor: None,
        after: Stream::NULL,
        after_event: None,
        then: Stream::NULL,
        lease: LeaseOptions::default(),
        deferred: None,
        cause: None,
    });
}
