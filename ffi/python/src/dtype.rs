//! Element types and shapes as Python's frameworks give them. The names are in the engine's table.
//!
//! One element of a framework is at least a byte, so torch packs two 4-bit numbers into one, along
//! the last dimension. The engine counts the numbers. [`describe`] and [`shape_of`] convert.

use spinlane::{DType, TensorInfo};

use crate::errors::{Failure, Result};

/// DLPack's code for complex numbers.
pub(crate) const COMPLEX: u8 = 5;

/// Takes `float32`, `torch.float32` and `F32` alike.
pub(crate) fn named(name: &str) -> Option<DType> {
    let name = name.trim().trim_start_matches("torch.");
    // To numpy's users `f4` means 4 bytes, and not safetensors' 4 bits.
    let by_short_name = || DType::from_short_name(&name.to_ascii_uppercase()).filter(|dtype| dtype.bits >= 8);
    DType::from_name(&name.to_ascii_lowercase()).or_else(by_short_name)
}

pub(crate) fn parse(name: &str) -> Result<DType> {
    named(name).ok_or_else(|| Failure::invalid(format_args!("{name:?} is not a dtype, such as float32 or bfloat16")))
}

pub(crate) fn name_of(dtype: DType) -> Option<&'static str> {
    dtype.name()
}

/// How many numbers make one element of a framework. DLPack calls this the lanes.
pub(crate) fn packing(dtype: DType) -> u16 {
    if dtype.bits == 4 && dtype.name().is_some() { 2 } else { 1 }
}

/// Describes a framework's tensor of this shape.
pub(crate) fn describe(dtype: DType, shape: &[u64]) -> Result<TensorInfo> {
    Ok(match packing(dtype) {
        1 => TensorInfo::new(dtype, shape),
        packing => {
            let (last, outer) = shape.split_last().unwrap_or((&1, &[]));
            TensorInfo::new(dtype, &[outer, &[last.saturating_mul(packing.into())]].concat())
        }
    }?)
}

/// Whether a framework has the dtype, and whole elements of it in each row.
pub(crate) fn is_viewable(info: &TensorInfo) -> bool {
    let packing = u64::from(packing(info.dtype()));
    info.dtype().name().is_some() && (packing == 1 || info.shape().last().is_some_and(|last| last % packing == 0))
}

/// The shape that a framework gives the tensor.
pub(crate) fn shape_of(info: &TensorInfo) -> Vec<u64> {
    let mut shape = info.shape().to_vec();
    if let Some(last) = shape.last_mut().filter(|_| is_viewable(info)) {
        *last /= u64::from(packing(info.dtype()));
    }
    shape
}

/// For a format of the `struct` module, in this machine's byte order.
pub(crate) fn of_format(format: &[u8], item_bytes: usize) -> Option<DType> {
    let letters = match format {
        [b'@' | b'=' | b'<', rest @ ..] => rest,
        _ => format,
    };
    let code = match letters {
        b"b" | b"h" | b"i" | b"l" | b"q" | b"n" => 0,
        b"B" | b"H" | b"I" | b"L" | b"Q" | b"N" | b"c" => 1,
        b"e" | b"f" | b"d" => 2,
        b"Zf" | b"Zd" => COMPLEX,
        b"?" => 6,
        _ => return None,
    };
    Some(DType { code, bits: u8::try_from(item_bytes * 8).ok()? })
}
