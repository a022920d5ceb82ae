//! The one way in from C: it stops unwinding, checks the handle, and keeps the text of a failure.

use std::any::Any;
use std::cell::UnsafeCell;
use std::ffi::c_char;
use std::fmt::Display;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};

use spinlane::bindings::Lineage;
use spinlane::{Error, ErrorKind, Refused};

use crate::argument::null_error;
use crate::status::{SPL_OK, spl_status};

const ERROR_TEXT_BYTES: usize = 1024;

thread_local! {
    /// An array, because refusals are on the hot path, and calls may come from destructors.
    static LAST_ERROR: UnsafeCell<[u8; ERROR_TEXT_BYTES]> = const { UnsafeCell::new([0; ERROR_TEXT_BYTES]) };
}

pub(crate) fn last_error() -> *const c_char {
    LAST_ERROR.with(|text| text.get().cast_const().cast())
}

/// Makes a C string of `text`, cut between characters if it does not fit.
pub(crate) fn c_text<const BYTES: usize>(text: impl Display) -> [u8; BYTES] {
    let mut bytes = [0; BYTES];
    // The only error is that the text was cut.
    let _ = write!(&mut bytes[..BYTES - 1], "{text}");
    if let Err(cut) = std::str::from_utf8(&bytes) {
        bytes[cut.valid_up_to()..].fill(0);
    }
    bytes
}

/// A failure whose text has become the thread's last error.
#[derive(Debug)]
pub(crate) struct Failure(ErrorKind);

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

impl Failure {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, text: impl Display) -> Self {
        let text = c_text(text);
        // SAFETY: the array is this thread's, and no reference to it exists.
        LAST_ERROR.with(|last| unsafe { last.get().write(text) });
        Self(kind)
    }

    #[cold]
    pub(crate) fn invalid(text: impl Display) -> Self {
        Self::new(ErrorKind::InvalidArgument, text)
    }
}

impl From<ErrorKind> for Failure {
    fn from(kind: ErrorKind) -> Self {
        Self::new(kind, kind)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::new(error.kind(), error)
    }
}

/// For buffers that only point at memory. A reservation or a loan must be put back instead.
impl From<Refused> for Failure {
    fn from(refused: Refused) -> Self {
        refused.error.into()
    }
}

/// Runs the body of a function that has no handle.
#[inline]
pub(crate) fn guard(body: impl FnOnce() -> Result) -> spl_status {
    guard_with(&AtomicBool::new(false), body)
}

#[inline]
fn guard_with(is_poisoned: &AtomicBool, body: impl FnOnce() -> Result) -> spl_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(result) => result.map_or_else(|failure| failure.0.code(), |()| SPL_OK),
        Err(panic) => on_panic(is_poisoned, panic),
    }
}

#[cold]
fn on_panic(is_poisoned: &AtomicBool, panic: Box<dyn Any + Send>) -> spl_status {
    // Relaxed: the flag publishes nothing.
    is_poisoned.store(true, Ordering::Relaxed);
    let cause = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    let cause = cause.unwrap_or("no message");
    Failure::new(ErrorKind::Poisoned, format_args!("an internal fault, which is a bug in spinlane: {cause}")).0.code()
}

/// What an opaque pointer points at.
pub(crate) struct Handle<T> {
    value: UnsafeCell<T>,
    is_poisoned: AtomicBool,
    lineage: Lineage,
}

/// A type that the header declares and never defines. A pointer to it is one to a [`Handle`].
pub(crate) trait Opaque: Sized {
    type Value;
    /// The parameter's name, for errors.
    const NAME: &str;

    fn create(value: Self::Value) -> *mut Self {
        let (is_poisoned, lineage) = (AtomicBool::new(false), Lineage::current());
        Box::into_raw(Box::new(Handle { value: UnsafeCell::new(value), is_poisoned, lineage })).cast()
    }

    /// The value of a handle that threads share.
    ///
    /// # Safety
    /// `pointer` is null, or came from `create` and is not freed during `'a`.
    #[inline]
    unsafe fn get<'a>(pointer: *const Self) -> Result<&'a Self::Value> {
        // SAFETY: the caller vouches for the pointer.
        let handle = unsafe { pointer.cast::<Handle<Self::Value>>().as_ref() }.ok_or_else(|| null_error(Self::NAME))?;
        // SAFETY: only `with_mut` makes a mutable reference, and it has the handle to itself.
        Ok(unsafe { &*handle.checked()? })
    }

    /// Runs the body of a function of a shared handle.
    ///
    /// # Safety
    /// As for `get`.
    unsafe fn with(pointer: *const Self, body: impl FnOnce(&Self::Value) -> Result) -> spl_status {
        // SAFETY: the caller vouches for the pointer, and the reference is shared.
        unsafe { enter(pointer, |value| body(&*value)) }
    }

    /// Runs the body of a function that changes its handle.
    ///
    /// # Safety
    /// As for `get`, and no other call is using the handle.
    #[inline]
    unsafe fn with_mut(pointer: *mut Self, body: impl FnOnce(&mut Self::Value) -> Result) -> spl_status {
        // SAFETY: the caller vouches for the pointer, and has it to itself.
        unsafe { enter(pointer, |value| body(&mut *value)) }
    }

    /// The same for a body that either succeeds or changes nothing. None means the latter, or a null or poisoned
    /// handle. The body must itself refuse a value that has come through a fork.
    ///
    /// # Safety
    /// As for `with_mut`.
    #[inline(always)]
    unsafe fn try_mut(pointer: *mut Self, body: impl FnOnce(&mut Self::Value) -> Option<()>) -> Option<spl_status> {
        // SAFETY: the caller vouches for the pointer.
        let handle = unsafe { pointer.cast::<Handle<Self::Value>>().as_ref() }?;
        if handle.is_poisoned.load(Ordering::Relaxed) {
            return None;
        }
        let value = handle.value.get();
        let run = AssertUnwindSafe(
            #[inline(always)]
            || {
                // SAFETY: the caller has the handle to itself.
                body(unsafe { &mut *value })
            },
        );
        match catch_unwind(run) {
            Ok(result) => result.map(|()| SPL_OK),
            Err(panic) => Some(on_panic(&handle.is_poisoned, panic)),
        }
    }

    /// # Safety
    /// As for `with_mut`, and the pointer is not used again.
    unsafe fn free(pointer: *mut Self) {
        let handle = pointer.cast::<Handle<Self::Value>>();
        // In a child it is the parent's, and another thread may have been in the middle of it.
        // SAFETY: the caller vouches for the pointer.
        if unsafe { handle.as_ref() }.is_some_and(|handle| !handle.lineage.is_inherited()) {
            guard(|| {
                // SAFETY: `create` made the box.
                drop(unsafe { Box::from_raw(handle) });
                Ok(())
            });
        }
    }
}

/// # Safety
/// As for [`Opaque::get`].
#[inline]
unsafe fn enter<T: Opaque>(pointer: *const T, body: impl FnOnce(*mut T::Value) -> Result) -> spl_status {
    // SAFETY: the caller vouches for the pointer.
    match unsafe { pointer.cast::<Handle<T::Value>>().as_ref() } {
        Some(handle) => guard_with(&handle.is_poisoned, || body(handle.checked()?)),
        None => null_error(T::NAME).0.code(),
    }
}

impl<T> Handle<T> {
    #[inline]
    fn checked(&self) -> Result<*mut T> {
        if self.lineage.is_inherited() {
            return Err(ErrorKind::Forked.into());
        }
        if self.is_poisoned.load(Ordering::Relaxed) {
            return Err(Failure::new(ErrorKind::Poisoned, "the handle had an internal fault, and can only be freed"));
        }
        Ok(self.value.get())
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    struct Counter;

    impl Opaque for Counter {
        type Value = u32;
        const NAME: &str = "counter";
    }

    fn last_text() -> String {
        // SAFETY: the last error is a C string.
        unsafe { CStr::from_ptr(last_error()) }.to_str().unwrap().into()
    }

    #[test]
    fn a_panic_poisons_its_handle_alone() {
        let (broken, other) = (Counter::create(7), Counter::create(0));
        // SAFETY: the handles are live, and this thread's.
        unsafe {
            assert_eq!(Counter::with_mut(broken, |count| panic!("count is {count}")), ErrorKind::Poisoned.code());
            assert!(last_text().ends_with("count is 7"));
            assert_eq!(Counter::with_mut(broken, |_| Ok(())), ErrorKind::Poisoned.code());
            assert!(Counter::get(broken).is_err());
            assert_eq!(Counter::with_mut(other, |_| Ok(())), SPL_OK);
            Counter::free(broken);
            Counter::free(other);
        }
    }

    #[test]
    fn long_text_is_cut_between_characters() {
        Failure::invalid("é".repeat(ERROR_TEXT_BYTES));
        assert_eq!(last_text(), "é".repeat(ERROR_TEXT_BYTES / 2 - 1));
    }
}
