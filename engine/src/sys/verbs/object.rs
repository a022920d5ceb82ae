//! Owning what libibverbs makes, and reporting its failures.

use std::io;
use std::ptr::NonNull;

use spinlane_ring::fork::Lineage;

use crate::error::{Error, ErrorKind, Result};

#[cold]
fn failed(function: &str, cause: io::Error) -> Error {
    match cause.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE) => Error::system(format_args!("call {function}"), cause),
        Some(libc::ENOMEM) => Error::new(ErrorKind::OutOfMemory, format!("{function} failed: {cause}")),
        _ => Error::new(ErrorKind::Rdma, format!("{function} failed: {cause}")),
    }
}

/// For the calls that return an error number.
#[inline]
pub(super) fn check(function: &str, status: libc::c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(failed(function, io::Error::from_raw_os_error(status.abs()))) }
}

/// An object of libibverbs, and the function that destroys it.
pub(super) struct VerbsObject<T> {
    raw: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> libc::c_int,
    lineage: Lineage,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl<T> Send for VerbsObject<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for VerbsObject<T> {}

impl<T> VerbsObject<T> {
    /// Takes what `function` has just returned.
    ///
    /// # Safety
    /// `raw` is null, or a new object that `destroy` frees. What it was made from outlives it.
    pub(super) unsafe fn new(
        function: &str,
        raw: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> libc::c_int,
    ) -> Result<Self> {
        let raw = NonNull::new(raw).ok_or_else(|| failed(function, io::Error::last_os_error()))?;
        Ok(Self { raw, destroy, lineage: Lineage::current() })
    }

    #[inline]
    pub(super) fn get(&self) -> *mut T {
        self.raw.as_ptr()
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.lineage.is_inherited()
    }
}

impl<T> Drop for VerbsObject<T> {
    fn drop(&mut self) {
        // A child shares the kernel's object with its parent.
        // SAFETY: we own the object.
        if !self.lineage.is_inherited() && unsafe { (self.destroy)(self.get()) } != 0 {
            tracing::warn!(object = std::any::type_name::<T>(), "a verbs object was not freed");
        }
    }
}
