//! The type of a tensor's elements, with the byte order that DLPack leaves out.

use std::fmt;

use spinlane::DType;

use crate::dtype;

/// In a message's label, this bit of the dtype's code marks big-endian elements. DLPack has no such
/// code, so a receiver that does not know the bit takes the message as bytes of an unknown type.
const BIG_ENDIAN: u8 = 0x80;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Element {
    dtype: DType,
    is_big_endian: bool,
}

impl Element {
    pub(crate) fn native(dtype: DType) -> Self {
        Self { dtype, is_big_endian: false }
    }

    /// For a format of the `struct` module.
    pub(crate) fn of_format(format: &[u8], item_bytes: usize) -> Option<Self> {
        match format {
            [b'>' | b'!', letters @ ..] => {
                Some(Self { dtype: dtype::of_format(letters, item_bytes)?, is_big_endian: item_bytes > 1 })
            }
            _ => dtype::of_format(format, item_bytes).map(Self::native),
        }
    }

    pub(crate) fn from_label(labelled: DType) -> Self {
        let dtype = DType { code: labelled.code & !BIG_ENDIAN, ..labelled };
        Self { dtype, is_big_endian: dtype != labelled }
    }

    pub(crate) fn to_label(self) -> DType {
        DType { code: self.dtype.code | if self.is_big_endian { BIG_ENDIAN } else { 0 }, ..self.dtype }
    }

    /// None if DLPack cannot describe it.
    pub(crate) fn dtype(self) -> Option<DType> {
        (!self.is_big_endian).then_some(self.dtype)
    }

    /// Whether receiving `sent` into these elements is surely meant. Plain bytes and integers of the
    /// same width are the usual ways to hold a type that a framework lacks.
    pub(crate) fn can_hold(self, sent: Self) -> bool {
        let is_integer = [DType::I8.code, DType::U8.code].contains(&self.dtype.code);
        let has_same_layout = self.dtype.bits == sent.dtype.bits && self.is_big_endian == sent.is_big_endian;
        self == sent || self.dtype == DType::U8 || (is_integer && has_same_layout)
    }
}

impl fmt::Display for Element {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(if self.is_big_endian { "big-endian " } else { "" })?;
        match dtype::name_of(self.dtype) {
            Some(name) => out.write_str(name),
            None => write!(out, "DLPack's type {} of {} bits", self.dtype.code, self.dtype.bits),
        }
    }
}
