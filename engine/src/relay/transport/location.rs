//! What a transport is asked, and what it answers, when a reader looks for a parcel's bytes.

use crate::error::Error;
use crate::kv::BlockCursor;
use crate::memory::{Span, ValidSpan};
use crate::ops::Path;

/// What a reader wants of a parcel.
pub(crate) struct ReadRequest<'a> {
    pub(crate) target: ReadTarget<'a>,
    /// The path that the caller insists on.
    pub(crate) path: Option<Path>,
    /// A call waits for the read, and cannot return while its buffer is written.
    pub(crate) is_blocking: bool,
}

pub(crate) enum ReadTarget<'a> {
    /// The reader needs the bytes in its own address space: it borrows them, or queues its whole copy at once.
    Mapping,
    Buffer(Span),
    /// With `knows_source`, the owner has said where in its cache each byte lies.
    Blocks {
        destination: &'a BlockCursor,
        knows_source: bool,
    },
}

/// The memory through which a parcel passes. A parcel that is longer streams through it in a circle.
#[derive(Clone, Copy)]
pub(crate) enum Window {
    Mapped(ValidSpan),
    Remote(RemoteWindow),
}

/// A window in the owner's address space, which only NIXL can read.
#[derive(Clone, Copy)]
pub(crate) struct RemoteWindow {
    pub(crate) span: Span,
    /// NIXL writes the destination itself, rather than a staging buffer.
    pub(crate) is_direct: bool,
    /// The bytes are the blocks that the owner has described, and the span gives only their size.
    pub(crate) is_pages: bool,
}

impl Window {
    #[inline]
    pub(crate) fn span(&self) -> Span {
        match self {
            Self::Mapped(span) => **span,
            Self::Remote(window) => window.span,
        }
    }
}

/// Why a parcel cannot be read, or not yet.
pub(crate) enum Obstacle {
    /// The owner wrote nonsense.
    Malformed,
    /// This reader cannot reach that memory, or not in the way that it wants.
    Unreachable,
    /// The parcel lies in a region, which the control thread must be asked to map.
    UnmappedRegion { connection: u64, id: u64 },
    /// That has been asked for, or must wait for room.
    AwaitingRegion,
    /// The region could not be mapped this time.
    Shortage(Box<Error>),
}
