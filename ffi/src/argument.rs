//! Reading arguments and writing outputs. Everything that can refuse does so before a call acts.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::time::Duration;

use spinlane::ErrorKind;

use crate::guard::{Failure, Result};

/// No struct will grow past this, so a greater `size` was never set.
const MAX_STRUCT_BYTES: usize = 4096;
const SIZE_FIELD_BYTES: usize = size_of::<usize>();

#[cold]
pub(crate) fn null_error(name: &str) -> Failure {
    Failure::invalid(format_args!("`{name}` is null"))
}

#[cold]
pub(crate) fn unknown_value(name: &str, value: impl std::fmt::Display) -> Failure {
    Failure::invalid(format_args!("`{name}` is {value}, which is none of its constants"))
}

/// A struct that starts with its size, and may grow at the end.
///
/// # Safety
/// It is `repr(C)`, starts with a `usize`, has no padding, and any bytes are a valid value.
pub(crate) unsafe trait Growable: Copy {
    /// Its C name, for errors.
    const NAME: &str;
    // SAFETY: any bytes are a valid value.
    const ZERO: Self = unsafe { std::mem::zeroed() };

    /// Reads a struct of any release. Null, and fields that the caller lacks, read as zero.
    ///
    /// # Safety
    /// `pointer` is null, or has as many bytes as its first field says.
    #[inline]
    unsafe fn read(pointer: *const Self) -> Result<Self> {
        // SAFETY: the caller vouches for the pointer, which is not null in the second call.
        unsafe { Self::read_current(pointer).map_or_else(|| read_other_size(pointer), Ok) }
    }

    /// The same, unless the struct has another size than in this release.
    ///
    /// # Safety
    /// As for `read`.
    #[inline]
    unsafe fn read_current(pointer: *const Self) -> Option<Self> {
        if pointer.is_null() {
            return Some(Self::ZERO);
        }
        // SAFETY: every access is within the caller's size.
        unsafe { (pointer.cast::<usize>().read_unaligned() == size_of::<Self>()).then(|| pointer.read_unaligned()) }
    }

    /// Makes a struct that has its size and zeros.
    #[inline]
    fn clear(place: &mut MaybeUninit<Self>) -> &mut Self {
        // SAFETY: any bytes are a valid value, and the first field is the size.
        unsafe {
            place.as_mut_ptr().write_bytes(0, 1);
            place.as_mut_ptr().cast::<usize>().write(size_of::<Self>());
            place.assume_init_mut()
        }
    }

    /// An output that is aligned and has this release's size, so that it can be made where it lies.
    ///
    /// # Safety
    /// `pointer` is null, or as many bytes as its first field says can be written during `'a`.
    #[inline]
    unsafe fn place_if_current<'a>(pointer: *mut Self) -> Option<&'a mut MaybeUninit<Self>> {
        // SAFETY: the caller vouches for the pointer.
        unsafe {
            let is_current =
                !pointer.is_null() && pointer.is_aligned() && pointer.cast::<usize>().read() == size_of::<Self>();
            is_current.then(|| &mut *pointer.cast())
        }
    }
}

/// # Safety
/// `pointer` has as many bytes as its first field says.
#[cold]
unsafe fn read_other_size<T: Growable>(pointer: *const T) -> Result<T> {
    let mut value = T::ZERO;
    // SAFETY: every access is within the caller's size.
    unsafe {
        let bytes = std::slice::from_raw_parts(pointer.cast::<u8>(), stated_size(pointer)?);
        let (known, newer) = bytes.split_at(bytes.len().min(size_of::<T>()));
        if newer.iter().any(|&byte| byte != 0) {
            let text = format_args!("{} sets a field that this library does not have; upgrade it", T::NAME);
            return Err(Failure::new(ErrorKind::Incompatible, text));
        }
        (&raw mut value).cast::<u8>().copy_from_nonoverlapping(known.as_ptr(), known.len());
    }
    Ok(value)
}

/// # Safety
/// The struct's first field can be read.
#[inline]
unsafe fn stated_size<T: Growable>(pointer: *const T) -> Result<usize> {
    // SAFETY: the caller vouches for it.
    let size = unsafe { pointer.cast::<usize>().read_unaligned() };
    if size == size_of::<T>() || ((SIZE_FIELD_BYTES..=MAX_STRUCT_BYTES).contains(&size) && size % 4 == 0) {
        return Ok(size);
    }
    Err(Failure::invalid(format_args!("{0}.size is {size}; set it to sizeof({0})", T::NAME)))
}

/// Where a plain value goes on success.
pub(crate) struct Output<T>(Option<NonNull<T>>);

impl<T> Output<T> {
    /// # Safety
    /// `pointer` is null, or can be written for the rest of the call.
    #[inline]
    pub(crate) unsafe fn optional(pointer: *mut T) -> Self {
        Self(NonNull::new(pointer))
    }

    /// # Safety
    /// As for `optional`.
    #[inline]
    pub(crate) unsafe fn required(pointer: *mut T, name: &str) -> Result<Self> {
        Ok(Self(Some(NonNull::new(pointer).ok_or_else(|| null_error(name))?)))
    }

    /// The last step of a call that has succeeded.
    #[inline]
    pub(crate) fn finish(self, value: T) -> Result {
        if let Some(pointer) = self.0 {
            // SAFETY: the constructor's caller vouched for the pointer.
            unsafe { pointer.write_unaligned(value) };
        }
        Ok(())
    }
}

/// Where a growable struct goes on success, with the size that the caller gave it.
pub(crate) struct StructOutput<T>(Option<(NonNull<T>, usize)>);

impl<T: Growable> StructOutput<T> {
    /// # Safety
    /// `pointer` is null, or as many bytes as its first field says can be written during the call.
    #[inline]
    pub(crate) unsafe fn optional(pointer: *mut T) -> Result<Self> {
        let Some(start) = NonNull::new(pointer) else { return Ok(Self(None)) };
        // SAFETY: the caller vouches for the pointer.
        Ok(Self(Some((start, unsafe { stated_size(pointer) }?))))
    }

    /// # Safety
    /// As for `optional`.
    #[inline]
    pub(crate) unsafe fn required(pointer: *mut T, name: &str) -> Result<Self> {
        // SAFETY: the caller vouches for the pointer.
        if pointer.is_null() { Err(null_error(name)) } else { unsafe { Self::optional(pointer) } }
    }

    /// The size that the caller gave the struct, which is the stride of an array of them.
    pub(crate) fn size(&self) -> usize {
        self.0.map_or(0, |(_, size)| size)
    }

    /// # Safety
    /// This is the first of an array that has such an element, which can be written during the call.
    pub(crate) unsafe fn element(&self, index: usize) -> Self {
        // SAFETY: the caller vouches for the array.
        Self(self.0.map(|(start, size)| (unsafe { start.byte_add(index * size) }, size)))
    }

    /// [`finish`](Self::finish) for a large struct, which `fill` makes out of zeros. If the caller's struct is this
    /// release's, it is made where it lies.
    #[inline]
    pub(crate) fn finish_with(self, fill: impl FnOnce(&mut T)) -> Result {
        let mut spare = MaybeUninit::uninit();
        // SAFETY: the constructor's caller vouched for the pointer.
        let in_place = self.0.and_then(|(start, _)| unsafe { T::place_if_current(start.as_ptr()) });
        let is_in_place = in_place.is_some();
        let value = T::clear(in_place.unwrap_or(&mut spare));
        fill(value);
        if is_in_place { Ok(()) } else { self.finish(*value) }
    }

    /// The last step of a call that has succeeded. It keeps the caller's `size`, and zeroes the
    /// fields of later releases.
    #[inline]
    pub(crate) fn finish(self, value: T) -> Result {
        let Some((start, size)) = self.0 else { return Ok(()) };
        // SAFETY: every write is within the size that the constructor's caller vouched for.
        unsafe {
            if size == size_of::<T>() {
                start.write_unaligned(value);
            } else {
                start.cast::<u8>().write_bytes(0, size);
                start.cast::<u8>().copy_from_nonoverlapping(NonNull::from(&value).cast(), size.min(size_of::<T>()));
            }
            start.cast::<usize>().write_unaligned(size);
        }
        Ok(())
    }
}

/// Refuses an array that cannot exist. An empty one may be null, so this returns a pointer that is not.
#[inline]
pub(crate) fn check_array<T>(start: *const T, count: usize, name: &str) -> Result<*mut T> {
    if count == 0 {
        return Ok(std::ptr::dangling_mut());
    }
    if start.is_null() {
        return Err(null_error(name));
    }
    let end = count.checked_mul(size_of::<T>()).and_then(|bytes| bytes.checked_add(start.addr()));
    if !start.is_aligned() || end.is_none_or(|end| end > isize::MAX as usize) {
        return Err(Failure::invalid(format_args!("`{name}` cannot be {count} long at {start:p}")));
    }
    Ok(start.cast_mut())
}

/// # Safety
/// `start` is null, or `count` values there stay as they are during `'a`.
#[inline]
pub(crate) unsafe fn array<'a, T>(start: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    // SAFETY: the caller vouches for what the check cannot see.
    Ok(unsafe { std::slice::from_raw_parts(check_array(start, count, name)?, count) })
}

/// # Safety
/// `start` is null, or a C string that stays as it is during `'a`.
pub(crate) unsafe fn text<'a>(start: *const c_char, name: &str) -> Result<&'a str> {
    if start.is_null() {
        return Err(null_error(name));
    }
    // SAFETY: the caller vouches for the string.
    unsafe { CStr::from_ptr(start) }.to_str().map_err(|_| Failure::invalid(format_args!("`{name}` is not UTF-8")))
}

/// A timeout that is passed as an argument.
#[inline]
pub(crate) fn timeout(timeout_ns: u64) -> Option<Duration> {
    (timeout_ns != crate::lane::SPL_FOREVER).then(|| Duration::from_nanos(timeout_ns))
}

/// Applies a builder's setter, unless the field is zero and so asks for the default.
pub(crate) fn set_if_given<C>(config: C, value: usize, set: impl FnOnce(C, usize) -> C) -> C {
    if value == 0 { config } else { set(config, value) }
}
