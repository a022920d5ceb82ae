//! The tag, dtype and shape that travel with a channel's message.

use spinlane::{DType, Label, TensorInfo};

use crate::argument::{Growable, Output, array};
use crate::guard::{Failure, Result, guard};
use crate::status::spl_status;

/// An element type: DLPack's `DLDataTypeCode` times 256, plus the width in bits. Any type that DLPack
/// has can be named so. Zero means none.
pub type spl_dtype = u32;

/// Signed integers of 8 bits.
pub const SPL_DTYPE_I8: spl_dtype = 0x0008;
/// Signed integers of 16 bits.
pub const SPL_DTYPE_I16: spl_dtype = 0x0010;
/// Signed integers of 32 bits.
pub const SPL_DTYPE_I32: spl_dtype = 0x0020;
/// Signed integers of 64 bits.
pub const SPL_DTYPE_I64: spl_dtype = 0x0040;
/// Unsigned integers of 8 bits.
pub const SPL_DTYPE_U8: spl_dtype = 0x0108;
/// Unsigned integers of 16 bits.
pub const SPL_DTYPE_U16: spl_dtype = 0x0110;
/// Unsigned integers of 32 bits.
pub const SPL_DTYPE_U32: spl_dtype = 0x0120;
/// Unsigned integers of 64 bits.
pub const SPL_DTYPE_U64: spl_dtype = 0x0140;
/// IEEE floats of 16 bits.
pub const SPL_DTYPE_F16: spl_dtype = 0x0210;
/// IEEE floats of 32 bits.
pub const SPL_DTYPE_F32: spl_dtype = 0x0220;
/// IEEE floats of 64 bits.
pub const SPL_DTYPE_F64: spl_dtype = 0x0240;
/// Brain floats of 16 bits.
pub const SPL_DTYPE_BF16: spl_dtype = 0x0410;
/// Booleans of 8 bits.
pub const SPL_DTYPE_BOOL: spl_dtype = 0x0608;
/// E4M3 floats, with no infinity, of 8 bits.
pub const SPL_DTYPE_F8_E4M3FN: spl_dtype = 0x0a08;
/// E5M2 floats of 8 bits.
pub const SPL_DTYPE_F8_E5M2: spl_dtype = 0x0c08;

/// The most dimensions that a shape can have.
pub const SPL_MAX_RANK: usize = 32;

/// What travels with a channel's message.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_label {
    /// `sizeof(spl_label)`.
    pub size: usize,
    /// A number for the receiver. It plays no part in matching.
    pub tag: u64,
    /// The element type, if the message is a contiguous, row-major tensor. With the shape, it must
    /// agree with the message's length.
    pub dtype: spl_dtype,
    /// How many extents there are: 0 for a scalar.
    pub rank: u32,
    /// The extents, outermost first.
    pub shape: *const u64,
}

// SAFETY: it starts with its size, and is integers and pointers with no padding.
unsafe impl Growable for spl_label {
    const NAME: &str = "spl_label";
}

#[inline]
pub(crate) const fn from_dtype(dtype: DType) -> spl_dtype {
    u16::from_be_bytes([dtype.code, dtype.bits]) as spl_dtype
}

#[inline]
pub(crate) fn to_dtype(dtype: spl_dtype) -> Result<DType> {
    match u16::try_from(dtype).map(u16::to_be_bytes) {
        Ok([code, bits @ 1..=u8::MAX]) => Ok(DType { code, bits }),
        _ => Err(Failure::invalid(format_args!("`dtype` is {dtype:#x}, which is not a code and a width"))),
    }
}

/// # Safety
/// The pointer keeps the header's conventions during `'a`.
#[inline]
pub(crate) unsafe fn read_shape<'a>(rank: u32, shape: *const u64) -> Result<&'a [u64]> {
    if rank as usize > SPL_MAX_RANK {
        return Err(Failure::invalid(format_args!("`rank` is {rank}, and the limit is {SPL_MAX_RANK}")));
    }
    // SAFETY: the caller vouches for the pointer.
    unsafe { array(shape, rank as usize, "shape") }
}

/// # Safety
/// The pointer keeps the header's conventions.
#[inline]
unsafe fn read_tensor(dtype: spl_dtype, rank: u32, shape: *const u64) -> Result<TensorInfo> {
    // SAFETY: the caller vouches for the pointer.
    Ok(TensorInfo::new(to_dtype(dtype)?, unsafe { read_shape(rank, shape) }?)?)
}

/// # Safety
/// The pointer keeps the header's conventions.
#[inline]
pub(crate) unsafe fn read_label(label: *const spl_label) -> Result<Label> {
    // SAFETY: the caller vouches for the pointer, and for the one inside.
    unsafe {
        Ok(match Growable::read(label)? {
            spl_label { tag, dtype: 0, rank: 0, .. } => Label::new(tag),
            spl_label { tag, dtype, rank, shape, .. } => Label::new(tag).tensor(read_tensor(dtype, rank, shape)?),
        })
    }
}

/// The tag of a label that has nothing else. None also for a struct of another release.
///
/// # Safety
/// The pointer keeps the header's conventions.
#[inline]
pub(crate) unsafe fn only_tag(label: *const spl_label) -> Option<u64> {
    // SAFETY: the caller vouches for the pointer.
    let spl_label { tag, dtype, rank, .. } = unsafe { Growable::read_current(label) }?;
    (dtype | rank == 0).then_some(tag)
}

/// Gives the length in bytes of a tensor's data, with elements of under a byte packed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_tensor_len(dtype: spl_dtype, rank: u32, shape: *const u64, len: *mut usize) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    guard(|| unsafe { Output::required(len, "len")?.finish(read_tensor(dtype, rank, shape)?.size_bytes() as usize) })
}

const _: () = assert!(
    SPL_MAX_RANK == TensorInfo::MAX_RANK
        && SPL_DTYPE_I8 == from_dtype(DType::I8)
        && SPL_DTYPE_I16 == from_dtype(DType::I16)
        && SPL_DTYPE_I32 == from_dtype(DType::I32)
        && SPL_DTYPE_I64 == from_dtype(DType::I64)
        && SPL_DTYPE_U8 == from_dtype(DType::U8)
        && SPL_DTYPE_U16 == from_dtype(DType::U16)
        && SPL_DTYPE_U32 == from_dtype(DType::U32)
        && SPL_DTYPE_U64 == from_dtype(DType::U64)
        && SPL_DTYPE_F16 == from_dtype(DType::F16)
        && SPL_DTYPE_F32 == from_dtype(DType::F32)
        && SPL_DTYPE_F64 == from_dtype(DType::F64)
        && SPL_DTYPE_BF16 == from_dtype(DType::BF16)
        && SPL_DTYPE_BOOL == from_dtype(DType::BOOL)
        && SPL_DTYPE_F8_E4M3FN == from_dtype(DType::F8_E4M3FN)
        && SPL_DTYPE_F8_E5M2 == from_dtype(DType::F8_E5M2)
);
