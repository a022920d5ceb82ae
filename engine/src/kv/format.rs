//! What the bytes of a region's pieces mean, as far as the caller has said.

use std::fmt;
use std::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::memory::DType;

/// The most dimensions of a piece that a format tells apart.
pub(super) const MAX_AXES: usize = 8;

/// Which of an attention piece's two outer dimensions is outermost. A head's values for one token are innermost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HeadOrder {
    /// `[token, head, content]`.
    TokenMajor,
    /// `[head, token, content]`.
    HeadMajor,
}

mod kind {
    pub(super) const BYTES: u8 = 0;
    pub(super) const ELEMENTS: u8 = 1;
    pub(super) const TOKEN_MAJOR: u8 = 2;
    pub(super) const HEAD_MAJOR: u8 = 3;
}

/// These bytes travel between peers. The default is plain bytes, which match any piece of their length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct PieceFormat {
    kind: u8,
    dtype_code: u8,
    dtype_bits: u8,
    reserved: u8,
    /// Of attention: the tokens, the first head, and the count of heads.
    ///
    /// Of elements, from the lowest bit and the outermost dimension: three bits for its place among the
    /// caller's, five for the logarithm of its extent, and the extent's bits below its highest. Zeros follow.
    /// The logarithms of a piece that is not too large add up to 32 at most, so all of that fits.
    numbers: [u32; 4],
}

/// A piece whose heads and tokens are known, so that a part of them can be picked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Attention {
    pub(super) order: HeadOrder,
    pub(super) tokens: u32,
    /// Numbered through the whole model, across its tensor-parallel ranks.
    pub(super) heads: Range<u32>,
}

impl PieceFormat {
    /// Elements in dimensions of unknown meaning. Each of `dimensions` is an extent from 2 up with its place
    /// among the caller's, from the outermost in memory. There are at most `MAX_AXES`, and places are below that.
    pub(super) fn elements(dtype: DType, dimensions: &[(u32, u8)]) -> Self {
        let packed = dimensions.iter().rev().fold(0, |inner: u128, &(extent, axis)| {
            let log = extent.ilog2();
            (inner << log | u128::from(extent - (1 << log))) << 8 | u128::from(log << 3 | u32::from(axis))
        });
        let numbers = zerocopy::transmute!(packed);
        Self { kind: kind::ELEMENTS, dtype_code: dtype.code, dtype_bits: dtype.bits, reserved: 0, numbers }
    }

    /// The piece's length is a multiple of its tokens times its heads.
    pub(super) fn attention(dtype: DType, Attention { order, tokens, heads }: Attention) -> Self {
        let kind = if order == HeadOrder::TokenMajor { kind::TOKEN_MAJOR } else { kind::HEAD_MAJOR };
        let numbers = [tokens, heads.start, heads.len() as u32, 0];
        Self { kind, dtype_code: dtype.code, dtype_bits: dtype.bits, reserved: 0, numbers }
    }

    pub(super) fn dtype(&self) -> Option<DType> {
        (self.kind != kind::BYTES).then_some(DType { code: self.dtype_code, bits: self.dtype_bits })
    }

    /// None for any other format, and for numbers that a peer has made up.
    pub(super) fn as_attention(&self) -> Option<Attention> {
        let order = match self.kind {
            kind::TOKEN_MAJOR => HeadOrder::TokenMajor,
            kind::HEAD_MAJOR => HeadOrder::HeadMajor,
            _ => return None,
        };
        let [tokens, first_head, heads, _] = self.numbers;
        (tokens > 0 && heads > 0).then_some(Attention {
            order,
            tokens,
            heads: first_head..first_head.checked_add(heads)?,
        })
    }

    /// Whether the two hold the same type. Small integers stand in for any type of their width,
    /// since that is how numpy keeps bfloat16 and vLLM keeps fp8.
    pub(super) fn has_dtype_of(&self, other: &Self) -> bool {
        let stands_in = |dtype: DType| [DType::I8, DType::U8, DType::I16, DType::U16].contains(&dtype);
        self.dtype()
            .zip(other.dtype())
            .is_none_or(|(one, other)| one == other || (one.bits == other.bits && (stands_in(one) || stands_in(other))))
    }

    /// Whether two pieces of one length have their elements in the same order. A shape matches one
    /// that merges some of its dimensions, and two matrices match if both could be merges of one shape.
    pub(super) fn has_order_of(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.outer_counts(), other.outer_counts());
        let is_within = |one: &[u64], other: &[u64]| one.iter().all(|count| *count == 1 || other.contains(count));
        let is_transposed = [self.kind, other.kind] == [kind::ELEMENTS; 2]
            && self.numbers != other.numbers
            && self.callers_shape() == other.callers_shape();
        (is_within(&ours, &theirs) || is_within(&theirs, &ours) || self.is_other_merge_than(other)) && !is_transposed
    }

    /// Such as `[tokens * heads, content]` and `[tokens, heads * content]`, but no matrix and its transpose.
    fn is_other_merge_than(&self, other: &Self) -> bool {
        let matrix = |format: &Self| match format.callers_shape() {
            [rows @ (1..), columns @ (1..), 0, ..]
                if format.kind == kind::ELEMENTS && format.dimensions().is_sorted_by_key(|(_, axis)| axis) =>
            {
                Some((rows, columns))
            }
            _ => None,
        };
        matrix(self).zip(matrix(other)).is_some_and(|((rows, columns), (other_rows, _))| {
            rows.max(other_rows).is_multiple_of(rows.min(other_rows)) && columns != other_rows
        })
    }

    /// Into how many parts each boundary between two dimensions cuts the piece.
    fn outer_counts(&self) -> [u64; MAX_AXES - 1] {
        let mut outer = [1; MAX_AXES - 1];
        match self.as_attention() {
            Some(Attention { order: HeadOrder::TokenMajor, tokens, heads }) => {
                (outer[0], outer[1]) = (tokens, heads.len() as u32);
            }
            Some(Attention { tokens, heads, .. }) => (outer[0], outer[1]) = (heads.len() as u32, tokens),
            None => {
                let not_innermost = self.dimensions().zip(self.dimensions().skip(1));
                outer.iter_mut().zip(not_innermost).for_each(|(slot, ((extent, _), _))| *slot = extent);
            }
        }
        let mut count = 1u64;
        outer.map(|extent| {
            count = count.saturating_mul(extent.into());
            count
        })
    }

    fn dimensions(&self) -> impl Iterator<Item = (u32, usize)> {
        let mut packed: u128 = zerocopy::transmute!(self.numbers);
        let next = move || {
            let (axis, log, low_bits) = (packed as usize & 7, packed as u32 >> 3 & 31, (packed >> 8) as u32);
            packed >>= 8 + log;
            (log > 0).then_some((1 << log | low_bits & ((1 << log) - 1), axis))
        };
        std::iter::from_fn(next).take(MAX_AXES)
    }

    fn callers_shape(&self) -> [u32; MAX_AXES] {
        let mut shape = [0; MAX_AXES];
        self.dimensions().for_each(|(extent, axis)| shape[axis] = extent);
        shape
    }
}

impl fmt::Display for PieceFormat {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(dtype) = self.dtype() else { return out.write_str("plain bytes") };
        match dtype.name() {
            Some(name) => out.write_str(name),
            None => write!(out, "DLPack type {} of {} bits", dtype.code, dtype.bits),
        }?;
        if let Some(Attention { order, tokens, heads }) = self.as_attention() {
            let outer = if order == HeadOrder::TokenMajor { "token" } else { "head" };
            return write!(out, " with {tokens} tokens of the heads {heads:?}, by {outer}");
        }
        let (extents, axes): (Vec<_>, Vec<_>) = self.dimensions().unzip();
        write!(out, " laid out as {extents:?}")?;
        if axes.is_sorted() { Ok(()) } else { write!(out, " (the dimensions {axes:?} of a block)") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shapes_match_where_they_can_be_one_order_of_elements() {
        let format = |shape: &[u32]| PieceFormat::elements(DType::F16, &Vec::from_iter(shape.iter().copied().zip(0..)));
        for (one, other, is_match) in [
            (&[16, 4, 8][..], &[512][..], true),
            (&[16, 4, 8], &[64, 8], true),
            (&[64, 8], &[16, 32], true),
            (&[16, 32], &[32, 16], false),
            (&[6, 4], &[8, 3], false),
            (&[16, 4, 8], &[4, 16, 8], false),
            (&[16, 4, 8], &[32, 2, 8], false),
        ] {
            let (one, other) = (format(one), format(other));
            assert_eq!([one.has_order_of(&other), other.has_order_of(&one)], [is_match; 2], "{one} and {other}");
        }
    }
}
