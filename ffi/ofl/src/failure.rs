//! ofl's codes, and how a failure reaches C.

use std::ffi::{c_char, c_int};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use spinlane::{Error, ErrorKind};

pub(crate) const OK: c_int = 0;
pub(crate) const EINVAL: c_int = -1;
pub(crate) const ESYS: c_int = -2;
pub(crate) const ETIMEDOUT: c_int = -3;
pub(crate) const EBROKEN: c_int = -4;
pub(crate) const EPROTO: c_int = -5;
pub(crate) const ETOOBIG: c_int = -6;
pub(crate) const ENOMEM: c_int = -7;
pub(crate) const ERDMA: c_int = -8;
pub(crate) const EREMOTE: c_int = -9;
pub(crate) const EBUSY: c_int = -10;
pub(crate) const EREJECT: c_int = -11;

/// Only `Text` allocates, so what a busy caller meets every day uses the others.
#[derive(Clone, Debug)]
pub(crate) enum Failure {
    Fixed(c_int, &'static str),
    Text(c_int, String),
    Remote(i32),
    Engine(Error),
}

pub(crate) type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    pub(crate) fn invalid(text: &'static str) -> Self {
        Self::Fixed(EINVAL, text)
    }

    pub(crate) fn code(&self) -> c_int {
        match self {
            Self::Fixed(code, _) | Self::Text(code, _) => *code,
            Self::Remote(_) => EREMOTE,
            Self::Engine(error) => match error.kind() {
                ErrorKind::InvalidArgument => EINVAL,
                ErrorKind::TimedOut => ETIMEDOUT,
                ErrorKind::PeerGone | ErrorKind::Closed | ErrorKind::Forked => EBROKEN,
                ErrorKind::Protocol => EPROTO,
                ErrorKind::TooLarge => ETOOBIG,
                ErrorKind::OutOfMemory => ENOMEM,
                ErrorKind::Rdma | ErrorKind::Unavailable => ERDMA,
                ErrorKind::Full => EBUSY,
                ErrorKind::Rejected => EREJECT,
                _ => ESYS,
            },
        }
    }

    /// Writes the text as a C string, cut to fit, and returns the code.
    ///
    /// # Safety
    /// `text` is null, or has room for `len` bytes.
    pub(crate) unsafe fn report(&self, text: *mut c_char, len: usize) -> c_int {
        if !text.is_null() && len > 0 {
            // SAFETY: the caller vouches for the room, whose first byte is now initialised.
            unsafe { text.write(0) };
            // The only error is that the text was cut.
            let _ = std::fmt::write(&mut CText { end: text, room: len - 1 }, format_args!("{self}"));
        }
        self.code()
    }
}

/// Appends to a C string whose memory may be uninitialised.
struct CText {
    end: *mut c_char,
    /// Besides the NUL.
    room: usize,
}

impl std::fmt::Write for CText {
    fn write_str(&mut self, text: &str) -> std::fmt::Result {
        let len = (0..=self.room.min(text.len())).rfind(|&len| text.is_char_boundary(len)).unwrap_or(0);
        // SAFETY: there is room for that much and a NUL.
        unsafe {
            self.end.copy_from_nonoverlapping(text.as_ptr().cast(), len);
            self.end = self.end.add(len);
            self.end.write(0);
        }
        self.room -= len;
        if len == text.len() { Ok(()) } else { Err(std::fmt::Error) }
    }
}

impl Display for Failure {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Fixed(_, text) => out.write_str(text),
            Self::Text(_, text) => out.write_str(text),
            Self::Remote(status) => write!(out, "the handler answered with the status {status}"),
            Self::Engine(error) => error.fmt(out),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Engine(error)
    }
}

/// Keeps a panic from unwinding into C.
#[inline]
pub(crate) fn guard<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body))
        .unwrap_or(Err(Failure::Fixed(ESYS, "an internal fault, which is a bug in spinlane")))
}

/// Runs the body of a function that makes a handle.
///
/// # Safety
/// As for [`Failure::report`].
pub(crate) unsafe fn create<T>(text: *mut c_char, len: usize, body: impl FnOnce() -> Result<T>) -> *mut T {
    // SAFETY: the caller vouches for the room.
    let made = guard(body).inspect_err(|failure| _ = unsafe { failure.report(text, len) });
    made.map_or(std::ptr::null_mut(), |handle| Box::into_raw(Box::new(handle)))
}

/// Frees what `create` made, or ignores null.
///
/// # Safety
/// Nothing uses the handle again.
pub(crate) unsafe fn destroy<T>(handle: *mut T) {
    if !handle.is_null() {
        // SAFETY: `create` made the box. A panic has been reported already.
        let _ = catch_unwind(AssertUnwindSafe(|| drop(unsafe { Box::from_raw(handle) })));
    }
}

/// Writes an output that the caller may not want.
///
/// # Safety
/// `output` is null or can be written.
#[inline]
pub(crate) unsafe fn write_output<T>(output: *mut T, value: T) {
    if !output.is_null() {
        // SAFETY: the caller vouches for the pointer.
        unsafe { output.write_unaligned(value) };
    }
}
