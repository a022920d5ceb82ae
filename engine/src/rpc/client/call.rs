//! What a call sends, and where its reply goes.

use std::marker::PhantomData;
use std::ops::Range;

use arrayvec::ArrayVec;

use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Buffer, Source, Span};
use crate::rpc::{MAX_PARTS, MAX_RANGES};

/// What a server has answered, besides the reply's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reply {
    /// The handler's status. A negative one is a failure.
    pub status: i32,
    /// How long the server had the request, by its own clock.
    pub server_ns: u64,
}

/// Where some of a call's bytes lie.
#[derive(Clone, Copy, Debug)]
pub(super) enum CallBytes {
    /// Ours only until the submitting call returns.
    Borrowed(Span),
    /// Ours until the operation lets go of it.
    Lent(Span),
    InBuffer {
        start: usize,
        end: usize,
    },
    InPayloadArea {
        len: usize,
    },
}

impl CallBytes {
    /// Where they lie if the call is given `buffer`. None if that lacks them, or they are in the payload area.
    #[inline]
    pub(super) fn within(self, buffer: Span) -> Option<Span> {
        match self {
            Self::Borrowed(span) | Self::Lent(span) => Some(span),
            Self::InBuffer { start, end } => buffer.part(start, end.checked_sub(start)?),
            Self::InPayloadArea { .. } => None,
        }
    }
}

/// Describes a call: its request, as up to 16 parts, and up to 16 ranges that the reply fills in
/// order. With no range, the reply goes to the start of the buffer that the call is given.
///
/// ```
/// let (header, rows) = ([1u8; 32], vec![2u8; 4096]);
/// let mut call = spinlane::rpc::Call::new(7);
/// call.generation(41).part(&header).part(&rows).reply_in(0..16).reply_in(64..128);
/// ```
#[derive(Clone, Debug)]
pub struct Call<'a> {
    pub(super) op: u16,
    pub(super) generation: u64,
    pub(super) abandons: bool,
    pub(super) parts: ArrayVec<CallBytes, MAX_PARTS>,
    pub(super) ranges: ArrayVec<CallBytes, MAX_RANGES>,
    /// What went wrong in describing it, which refuses the call.
    fault: Option<(ErrorKind, &'static str)>,
    _parts: PhantomData<&'a [u8]>,
}

impl<'a> Call<'a> {
    /// A call with no request bytes. `op` is the application's, except for [`OP_ECHO`](crate::rpc::OP_ECHO).
    #[inline]
    pub fn new(op: u16) -> Self {
        let (parts, ranges) = (ArrayVec::new(), ArrayVec::new());
        Self { op, generation: 0, abandons: false, parts, ranges, fault: None, _parts: PhantomData }
    }

    /// A number that the server echoes. Any other echo breaks the connection.
    #[inline]
    pub fn generation(&mut self, generation: u64) -> &mut Self {
        self.generation = generation;
        self
    }

    /// Keeps the connection if the timeout passes. The call then completes as `held`, and is
    /// released when its reply has come and been dropped. Over RDMA that reply may still land in
    /// registered ranges.
    #[inline]
    pub fn abandon_when_late(&mut self) -> &mut Self {
        self.abandons = true;
        self
    }

    /// Appends borrowed bytes to the request. A call that does not block copies them before it
    /// returns, whatever its `after` stream, and so takes only host memory this way.
    #[inline]
    pub fn part(&mut self, source: impl Into<Source<'a>>) -> &mut Self {
        self.add_part(source.into().0.map(CallBytes::Borrowed))
    }

    /// Appends these bytes of the buffer that the call is given. They may overlap its reply's ranges.
    #[inline]
    pub fn part_in(&mut self, bytes: Range<usize>) -> &mut Self {
        self.add_part(Ok(CallBytes::InBuffer { start: bytes.start, end: bytes.end }))
    }

    /// Says that the request's next `len` bytes are already where they belong in
    /// [`rpc_payload`](crate::Lane::rpc_payload).
    #[inline]
    pub fn part_in_place(&mut self, len: usize) -> &mut Self {
        self.add_part(Ok(CallBytes::InPayloadArea { len }))
    }

    /// Appends the bytes of another buffer, which the call does not own.
    ///
    /// # Safety
    /// They stay valid and unchanged until every call that is made with this has completed and is
    /// not `held`. The `Buffer` itself need not last.
    #[inline]
    pub unsafe fn part_lent(&mut self, source: &Buffer) -> &mut Self {
        self.add_part(source.span().map(CallBytes::Lent))
    }

    /// Appends these bytes of the buffer that the call is given to the reply's ranges.
    #[inline]
    pub fn reply_in(&mut self, bytes: Range<usize>) -> &mut Self {
        self.add_range(Ok(CallBytes::InBuffer { start: bytes.start, end: bytes.end }))
    }

    /// Appends the bytes of another buffer to the reply's ranges.
    ///
    /// # Safety
    /// They stay valid and writable, and nothing else touches them, until every call that is made
    /// with this has completed and is not `held`. The `Buffer` itself need not last.
    #[inline]
    pub unsafe fn reply_lent(&mut self, destination: &Buffer) -> &mut Self {
        self.add_range(destination.span().map(CallBytes::Lent))
    }

    #[inline]
    fn add_part(&mut self, place: Result<CallBytes, ErrorKind>) -> &mut Self {
        let added = append(&mut self.parts, place, "a request has at most 16 parts");
        self.fault = self.fault.or(added.err());
        self
    }

    #[inline]
    fn add_range(&mut self, place: Result<CallBytes, ErrorKind>) -> &mut Self {
        let added = append(&mut self.ranges, place, "a reply has at most 16 ranges");
        self.fault = self.fault.or(added.err());
        self
    }

    #[inline]
    pub(super) fn is_well_formed(&self) -> bool {
        self.fault.is_none()
    }

    #[inline]
    pub(super) fn check(&self) -> Result<()> {
        self.fault.map_or(Ok(()), |(kind, text)| Err(Error::fixed(kind, text)))
    }
}

#[inline]
fn append<const LIMIT: usize>(
    places: &mut ArrayVec<CallBytes, LIMIT>,
    place: Result<CallBytes, ErrorKind>,
    too_many: &'static str,
) -> Result<(), (ErrorKind, &'static str)> {
    let place = place.map_err(|kind| (kind, "the buffer was inherited through fork"))?;
    places.try_push(place).map_err(|_| (ErrorKind::InvalidArgument, too_many))
}
