//! Memory that an object exports through the buffer protocol.

use std::ffi::{CStr, c_char, c_int, c_void};

use pyo3::ffi::PyObject;
use pyo3::prelude::*;

const WITH_STRIDES: c_int = 0x18;
const WITH_FORMAT: c_int = 0x4;

/// `Py_buffer`. The stable ABI names it from Python 3.11 on, and 3.10 has the same.
#[repr(C)]
struct Fields {
    data: *mut c_void,
    exporter: *mut PyObject,
    len: isize,
    item_bytes: isize,
    is_read_only: c_int,
    rank: c_int,
    format: *const c_char,
    shape: *const isize,
    strides: *const isize,
    suboffsets: *const isize,
    internal: *mut c_void,
}

unsafe extern "C" {
    fn PyObject_CheckBuffer(object: *mut PyObject) -> c_int;
    fn PyObject_GetBuffer(object: *mut PyObject, view: *mut Fields, flags: c_int) -> c_int;
    fn PyBuffer_IsContiguous(view: *const Fields, order: c_char) -> c_int;
    fn PyBuffer_Release(view: *mut Fields);
}

/// While it lives, the exporter keeps the memory where it is. Boxed, since it may point into itself.
pub(crate) struct BufferExport(Box<Fields>);

// SAFETY: the fields never change, and the release takes the GIL.
unsafe impl Send for BufferExport {}

impl BufferExport {
    pub(crate) fn is_offered_by(object: &Bound<'_, PyAny>) -> bool {
        // SAFETY: the object is live, and the GIL is held.
        unsafe { PyObject_CheckBuffer(object.as_ptr()) != 0 }
    }

    pub(crate) fn new(object: &Bound<'_, PyAny>, with_format: bool) -> PyResult<Self> {
        let mut fields = Box::<Fields>::new_uninit();
        let flags = if with_format { WITH_STRIDES | WITH_FORMAT } else { WITH_STRIDES };
        // SAFETY: the GIL is held, and success fills every field.
        unsafe {
            match PyObject_GetBuffer(object.as_ptr(), fields.as_mut_ptr(), flags) {
                0 => Ok(Self(fields.assume_init())),
                _ => Err(PyErr::fetch(object.py())),
            }
        }
    }

    pub(crate) fn address(&self) -> usize {
        self.0.data as usize
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len as usize
    }

    pub(crate) fn item_bytes(&self) -> usize {
        self.0.item_bytes as usize
    }

    pub(crate) fn is_read_only(&self) -> bool {
        self.0.is_read_only != 0
    }

    pub(crate) fn is_contiguous(&self) -> bool {
        // SAFETY: the view is filled.
        unsafe { PyBuffer_IsContiguous(&*self.0, b'C' as c_char) != 0 }
    }

    pub(crate) fn format(&self) -> &[u8] {
        // SAFETY: a format is a C string that lasts as long as the view.
        if self.0.format.is_null() { b"" } else { unsafe { CStr::from_ptr(self.0.format) }.to_bytes() }
    }

    pub(crate) fn shape(&self) -> &[isize] {
        self.for_each_dimension(self.0.shape)
    }

    /// In bytes. They may be missing if the memory is contiguous.
    pub(crate) fn strides(&self) -> &[isize] {
        self.for_each_dimension(self.0.strides)
    }

    fn for_each_dimension(&self, numbers: *const isize) -> &[isize] {
        // SAFETY: each array has an entry for each dimension, and lasts as long as the view.
        if numbers.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(numbers, self.0.rank as usize) } }
    }
}

impl Drop for BufferExport {
    fn drop(&mut self) {
        // SAFETY: the view is released once, under the GIL. With no interpreter left it is leaked.
        Python::try_attach(|_| unsafe { PyBuffer_Release(&mut *self.0) });
    }
}
