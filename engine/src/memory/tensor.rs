//! The dtype and shape that may travel with a message.

use std::fmt;

use arrayvec::ArrayVec;

use super::DType;
use crate::error::{Error, ErrorKind, Result};

/// The size of the packed form: code, bits, rank, then each extent as a LEB128 number.
pub(crate) const PACKED_BYTES: usize = 48;

/// The dtype and shape of a contiguous, row-major tensor.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct TensorInfo([u8; PACKED_BYTES]);

impl TensorInfo {
    /// The most dimensions that a shape can have.
    pub const MAX_RANK: usize = 32;

    /// Describes a tensor. It fails for too many dimensions, or a size of 2^64 bits or more.
    pub fn new(dtype: DType, shape: &[u64]) -> Result<Self> {
        if shape.len() > Self::MAX_RANK {
            return Err(Error::limit(ErrorKind::InvalidArgument, "the largest rank", shape.len(), Self::MAX_RANK));
        }
        // Counting an empty dimension as 1 also bounds the packed form: 32 extents whose product
        // is under 2^64 take at most 42 bytes.
        if shape.iter().try_fold(u64::from(dtype.bits), |bits, &extent| bits.checked_mul(extent.max(1))).unwrap_or(0)
            == 0
        {
            return Err(Error::fixed(
                ErrorKind::InvalidArgument,
                "the tensor has 2^64 bits or more, or its dtype none",
            ));
        }
        let mut packed = [0; PACKED_BYTES];
        packed[..3].copy_from_slice(&[dtype.code, dtype.bits, shape.len() as u8]);
        let mut end = 3;
        for mut extent in shape.iter().copied() {
            while extent >= 0x80 {
                packed[end] = extent as u8 | 0x80;
                (extent, end) = (extent >> 7, end + 1);
            }
            packed[end] = extent as u8;
            end += 1;
        }
        Ok(Self(packed))
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        DType { code: self.0[0], bits: self.0[1] }
    }

    /// The extents, outermost first.
    pub fn shape(&self) -> impl std::ops::Deref<Target = [u64]> + fmt::Debug + use<> {
        let mut bytes = self.0[3..].iter();
        let next_extent = |_| {
            let mut extent = 0;
            for (shift, byte) in (0..64).step_by(7).zip(&mut bytes) {
                extent |= u64::from(byte & 0x7f) << shift;
                if byte & 0x80 == 0 {
                    break;
                }
            }
            extent
        };
        (0..usize::from(self.0[2]).min(Self::MAX_RANK)).map(next_extent).collect::<ArrayVec<u64, { Self::MAX_RANK }>>()
    }

    /// The size of the tensor's data, with elements of under a byte packed.
    pub fn size_bytes(&self) -> u64 {
        (self.shape().iter().product::<u64>() * u64::from(self.dtype().bits)).div_ceil(8)
    }

    pub(crate) fn packed(&self) -> &[u8; PACKED_BYTES] {
        &self.0
    }

    /// Accepts only what `new` would make for a message of `len` bytes.
    pub(crate) fn unpack(packed: [u8; PACKED_BYTES], len: u64) -> Option<Self> {
        let unchecked = Self(packed);
        Self::new(unchecked.dtype(), &unchecked.shape())
            .ok()
            .filter(|info| *info == unchecked && info.size_bytes() == len)
    }
}

impl fmt::Debug for TensorInfo {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("TensorInfo").field("dtype", &self.dtype()).field("shape", &self.shape()).finish()
    }
}
