//! A request, as its handler has it.

use std::ffi::c_void;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::NonNull;

use super::slots::{ConnectionShared, Exchange, RequestSlot};
use crate::error::{Error, ErrorKind, Result};
use crate::rpc::Backend;
use crate::rpc::wire::status;

/// A request that awaits its answer.
///
/// A handler may keep it and answer later, from any thread. A connection's answers leave in the
/// order of its requests. It stays usable after its client has gone or its server has stopped.
/// Dropping it answers with the status -1.
pub struct Request(NonNull<RequestSlot>);

// SAFETY: it has its exchange to itself, and the exchange keeps its connection alive.
unsafe impl Send for Request {}
// SAFETY: its shared methods only read.
unsafe impl Sync for Request {}

impl Request {
    /// # Safety
    /// The exchange is filled in and has its connection, and the caller leaves it alone until it is answered.
    #[inline]
    pub(super) unsafe fn new(slot: &RequestSlot) -> Self {
        Self(slot.into())
    }

    #[inline]
    fn exchange(&self) -> &Exchange {
        // SAFETY: the exchange is ours, and keeps its slot alive.
        unsafe { &*self.0.as_ref().exchange.get() }
    }

    #[inline]
    fn exchange_mut(&mut self) -> &mut Exchange {
        // SAFETY: as above.
        unsafe { &mut *self.0.as_ref().exchange.get() }
    }

    #[inline]
    fn shared(&self) -> &ConnectionShared {
        self.exchange().connection.as_deref().expect("a request has its connection until it is answered")
    }

    /// A forked child does not get the connection's memory.
    #[inline]
    fn is_inherited(&self) -> bool {
        self.shared().permit.lineage.is_inherited()
    }

    /// The application's number for what is asked. It is never [`OP_ECHO`](crate::rpc::OP_ECHO).
    #[inline]
    pub fn op(&self) -> u16 {
        self.exchange().request.op.get()
    }

    /// The client's count of its requests.
    #[inline]
    pub fn id(&self) -> u64 {
        self.exchange().request.id.get()
    }

    /// The caller's number, which the answer echoes.
    #[inline]
    pub fn generation(&self) -> u64 {
        self.exchange().request.generation.get()
    }

    /// Its connection's number in this server, from 1.
    #[inline]
    pub fn connection(&self) -> u64 {
        self.shared().permit.number
    }

    /// What carried it.
    #[inline]
    pub fn backend(&self) -> Backend {
        self.shared().backend
    }

    /// Its bytes, which the client cannot change any more.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        if self.is_inherited() {
            return &[];
        }
        let exchange = self.exchange();
        // SAFETY: nothing writes the payload until the answer.
        unsafe { self.shared().requests.bytes(exchange.slot, exchange.payload.clone()) }
    }

    /// The room for the reply. It may hold earlier replies of the same connection.
    #[inline]
    pub fn reply(&mut self) -> &mut [u8] {
        if self.is_inherited() {
            return &mut [];
        }
        let (exchange, replies) = (self.exchange(), &self.shared().replies);
        // SAFETY: the room is this request's alone until the answer.
        unsafe { replies.bytes_mut(exchange.slot, replies.body(exchange.reply_capacity)) }
    }

    /// Both at once.
    #[inline]
    pub fn payload_and_reply(&mut self) -> (&[u8], &mut [u8]) {
        let payload = std::ptr::from_ref(self.payload());
        // SAFETY: the payload lies apart from the reply.
        (unsafe { &*payload }, self.reply())
    }

    /// Says that these bytes of the reply are final. Over RDMA they leave now, in any order, unless
    /// the NIC's queue is full. Over a stream, whose header has the length, they wait for the answer.
    pub fn ready(&mut self, bytes: Range<usize>) -> Result<()> {
        let capacity = self.reply().len();
        if bytes.start > bytes.end || bytes.end > capacity {
            let asked = bytes.start.max(bytes.end);
            return Err(Error::limit(ErrorKind::InvalidArgument, "the reply's capacity", asked, capacity));
        }
        let (shared, bytes) = (self.shared(), bytes.start as u32..bytes.end as u32);
        let Some(rdma) = shared.rdma.as_ref().filter(|_| !bytes.is_empty() && !shared.is_gone()) else {
            return Ok(());
        };
        // The worker may be this very thread, or blocked, so it cannot be left to make room.
        let posted = rdma.reclaim().and_then(|has_reclaimed| {
            if has_reclaimed {
                shared.wake_worker();
            }
            rdma.post_piece(&shared.replies, self.exchange(), bytes.clone())
        });
        match posted {
            Ok(true) => self.exchange_mut().sent_early.insert(bytes),
            Ok(false) => {}
            Err(_) => shared.mark_gone(),
        }
        Ok(())
    }

    /// Answers with the first `len` bytes of [`reply`](Self::reply). A negative status is a failure
    /// and has no reply. If `len` is over the capacity, the status becomes -6.
    #[inline]
    pub fn answer(self, status: i32, len: usize) {
        ManuallyDrop::new(self).finish(status, len);
    }

    /// Answers with the status 0 and a copy of `bytes`, or with -6 if they do not fit.
    #[inline]
    pub fn answer_with(mut self, bytes: &[u8]) {
        // What has left early must be written again.
        self.exchange_mut().sent_early.clear();
        if let Some(room) = self.reply().get_mut(..bytes.len()) {
            room.copy_from_slice(bytes);
        }
        self.answer(0, bytes.len());
    }

    /// Gives the request up for a pointer that is never null.
    #[inline]
    pub fn into_raw(self) -> *mut c_void {
        ManuallyDrop::new(self).0.as_ptr().cast()
    }

    /// Undoes [`into_raw`](Self::into_raw).
    ///
    /// # Safety
    /// `raw` came from there, its request has not been answered, and no other `Request` of it is in use.
    #[inline]
    pub unsafe fn from_raw(raw: *mut c_void) -> Self {
        // SAFETY: the caller vouches for the pointer.
        Self(unsafe { NonNull::new_unchecked(raw.cast()) })
    }

    /// Gives the exchange back to the worker, so `self` must not be used again.
    #[inline]
    fn finish(&mut self, status: i32, len: usize) {
        if self.is_inherited() {
            return;
        }
        let exchange = self.exchange_mut();
        (exchange.status, exchange.reply_len) =
            if len > exchange.reply_capacity { (status::TOO_BIG, 0) } else { (status, len as u32) };
        let Some(connection) = exchange.connection.take() else { return };
        // SAFETY: `connection` keeps the slot alive, and this is our last use of the exchange.
        if unsafe { self.0.as_ref().give_back() } {
            connection.wake_worker();
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.finish(status::INVALID, 0);
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Request").field("op", &self.op()).field("id", &self.id()).finish_non_exhaustive()
    }
}
