//! What can go wrong: a small `Copy` kind for completions, and an error that also says why.

use std::collections::TryReserveError;
use std::{fmt, io};

macro_rules! error_kinds {
    ($($name:ident = $code:literal: $text:literal,)*) => {
        /// Why a call or an operation failed. The numbers are the C API's and never change.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum ErrorKind {
            $(#[doc = $text] #[error($text)] $name = $code,)*
        }

        impl ErrorKind {
            /// The kind that has this number.
            pub fn from_code(code: i32) -> Option<Self> {
                match code {
                    $($code => Some(Self::$name),)*
                    _ => None,
                }
            }
        }
    };
}

error_kinds! {
    InvalidArgument = 1: "an argument is not valid",
    Full = 2: "a table is full",
    TooLarge = 3: "the message is too large",
    TooSmall = 4: "the destination is too small",
    TimedOut = 5: "the time-out passed",
    Cancelled = 6: "the operation was cancelled",
    PeerGone = 7: "the peer has exited or disconnected",
    Stale = 8: "the ticket or offer has expired, was used already, or is from an earlier run of its owner",
    Declined = 9: "the reader declined the message",
    Aborted = 10: "the other side gave up partway through the message",
    Closed = 11: "the endpoint or connection was closed on this side",
    PathUnavailable = 12: "the message cannot take the required path",
    AddressInUse = 13: "the address is in use",
    Unreachable = 14: "the peer does not answer",
    Incompatible = 15: "the peer speaks another version of the protocol",
    PermissionDenied = 16: "permission denied",
    Protocol = 17: "the peer broke the protocol",
    Unavailable = 18: "this machine lacks something that is needed",
    Cuda = 19: "a CUDA call failed",
    OutOfMemory = 20: "out of memory",
    System = 21: "a system call failed",
    Forked = 22: "the handle was inherited through fork; make a new engine in the child",
    Capturing = 23: "the stream is being captured into a CUDA graph, which cannot replay this call",
    Poisoned = 24: "the lane stopped after an internal fault",
    NotReady = 25: "the copy cannot be queued yet, so no stream can wait for it; try again or use the blocking call",
    Mismatch = 26: "the two sides disagree in layout, fingerprint or length",
    KeyInUse = 27: "another offer has this key",
    Remote = 28: "the server's handler answered with a negative status",
    Rejected = 29: "the server refused the connection",
    Rdma = 30: "a verbs call or an RDMA transfer failed",
}

impl ErrorKind {
    /// The kind's number, which is positive.
    pub fn code(self) -> i32 {
        self as i32
    }
}

/// A failed call. Its text names the cause and, where there is one, the cure.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    detail: Detail,
}

/// Only `Text` allocates, so refusals on the hot path use the others.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Detail {
    None,
    Fixed(&'static str),
    Limit { name: &'static str, asked: u64, limit: u64 },
    Offers { name: &'static str, limit: u32, open: u32, counted: u32 },
    Remote(i32),
    Text(Box<str>),
}

/// An error without its kind, for where that is kept anyway.
#[derive(Clone, Debug)]
pub(crate) struct Cause(Detail);

impl Cause {
    pub(crate) const UNKNOWN: Self = Self(Detail::None);

    pub(crate) fn of(error: Error) -> Self {
        Self(error.detail)
    }

    /// None if the cause is unknown.
    pub(crate) fn to_error(&self, kind: ErrorKind) -> Option<Error> {
        (self.0 != Detail::None).then(|| Error { kind, detail: self.0.clone() })
    }
}

/// The result of a call into spinlane.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// For `Remote`, the status that the handler answered with.
    pub fn remote_status(&self) -> Option<i32> {
        if let Detail::Remote(status) = self.detail { Some(status) } else { None }
    }

    #[cold]
    pub(crate) fn remote(status: i32) -> Self {
        Self { kind: ErrorKind::Remote, detail: Detail::Remote(status) }
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, text: impl Into<Box<str>>) -> Self {
        Self { kind, detail: Detail::Text(text.into()) }
    }

    #[cold]
    pub(crate) fn fixed(kind: ErrorKind, text: &'static str) -> Self {
        Self { kind, detail: Detail::Fixed(text) }
    }

    #[cold]
    pub(crate) fn invalid(text: impl Into<Box<str>>) -> Self {
        Self::new(ErrorKind::InvalidArgument, text)
    }

    #[cold]
    pub(crate) fn limit(kind: ErrorKind, name: &'static str, asked: usize, limit: usize) -> Self {
        Self { kind, detail: Detail::Limit { name, asked: asked as u64, limit: limit as u64 } }
    }

    /// A limit on a lane's slots has been reached while offers are open, of which `counted` count against it.
    #[cold]
    pub(crate) fn full_with_offers(name: &'static str, limit: usize, open: usize, counted: usize) -> Self {
        let [limit, open, counted] = [limit, open, counted].map(|count| count as u32);
        Self { kind: ErrorKind::Full, detail: Detail::Offers { name, limit, open, counted } }
    }

    /// Logs the text, for a completion that can carry only the kind.
    #[cold]
    pub(crate) fn logged(self) -> ErrorKind {
        tracing::warn!(error = %self, "an operation failed");
        self.kind
    }

    /// A system call failed while we tried to `action`.
    #[cold]
    pub(crate) fn system(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let (kind, cure) = match cause.raw_os_error() {
            Some(libc::ENOMEM | libc::ENOSPC) => (ErrorKind::OutOfMemory, ""),
            Some(libc::EACCES | libc::EPERM) => (ErrorKind::PermissionDenied, ""),
            Some(libc::EMFILE | libc::ETOOMANYREFS) => (ErrorKind::System, "; raise the limit with `ulimit -n`"),
            _ => (ErrorKind::System, ""),
        };
        Self::new(kind, format!("cannot {action}: {cause}{cure}"))
    }
}

/// For whatever has a place for each of a lane's operations.
pub(crate) fn no_memory_for_tables(_: TryReserveError) -> Error {
    let text = "there is no memory for the tables of operations; lower the lane's max_operations or max_offers";
    Error::fixed(ErrorKind::OutOfMemory, text)
}

/// Refuses a setting outside its range.
pub(crate) fn check_range(name: &str, value: usize, range: std::ops::RangeInclusive<usize>) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    Err(Error::invalid(format!("{name} is {value}, but must be from {} to {}", range.start(), range.end())))
}

impl From<ErrorKind> for Error {
    fn from(kind: ErrorKind) -> Self {
        Self { kind, detail: Detail::None }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.detail {
            Detail::None => self.kind.fmt(out),
            Detail::Fixed(text) => out.write_str(text),
            Detail::Limit { name, asked, limit } => write!(out, "{}: {asked} needed, but {name} is {limit}", self.kind),
            Detail::Offers { name, limit, open, counted } => {
                write!(
                    out,
                    "{}: {name} is {limit}, and {counted} of the {open} open offers count against it",
                    self.kind
                )
            }
            Detail::Remote(status) => write!(out, "the server's handler answered with the status {status}"),
            Detail::Text(text) => out.write_str(text),
        }
    }
}

impl std::error::Error for Error {}
