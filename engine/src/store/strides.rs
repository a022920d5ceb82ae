//! Where the elements of a tensor lie, when that is not in row-major order.

use std::ops::Range;

use super::Tensor;
use super::manifest::MAX_TENSOR_BYTES;
use crate::memory::DType;

/// The elements of a tensor that has strides.
#[derive(Debug)]
pub struct StridedElements<'a> {
    element_bytes: usize,
    /// In elements, of which each may hold two 4-bit numbers.
    extents: Vec<u64>,
    strides: &'a [u64],
}

impl<'a> StridedElements<'a> {
    /// None for a tensor without strides.
    pub fn of(tensor: &'a Tensor) -> Option<Self> {
        Self::new(DType::from_short_name(&tensor.dtype)?, &tensor.shape, tensor.strides.as_deref()?)
    }

    /// None unless the strides step over whole elements of a tensor that has some.
    pub(super) fn new(dtype: DType, shape: &[u64], strides: &'a [u64]) -> Option<Self> {
        let (element_bytes, mut extents) = (element_bytes(dtype), shape.to_vec());
        if !dtype.bits.is_multiple_of(8) {
            *extents.last_mut().filter(|last| dtype.bits == 4 && last.is_multiple_of(2))? /= 2;
        }
        let bytes = extents.iter().try_fold(element_bytes as u64, |bytes, &extent| bytes.checked_mul(extent))?;
        let are_whole = strides.iter().all(|stride| stride.is_multiple_of(element_bytes as u64));
        let is_valid = are_whole && strides.len() == shape.len() && (1..=MAX_TENSOR_BYTES as u64).contains(&bytes);
        is_valid.then_some(Self { element_bytes, extents, strides })
    }

    /// From the first byte to the last, or `usize::MAX`.
    pub(super) fn spanned_bytes(&self) -> usize {
        let steps = self.extents.iter().zip(self.strides).map(|(extent, &stride)| (extent - 1).saturating_mul(stride));
        steps.fold(self.element_bytes as u64, u64::saturating_add) as usize
    }

    /// The size of a contiguous copy.
    pub fn row_major_bytes(&self) -> usize {
        self.extents.iter().product::<u64>() as usize * self.element_bytes
    }

    /// Each element's place among the bytes that the tensor spans, in row-major order.
    pub fn row_major(&self) -> impl Iterator<Item = Range<usize>> {
        let mut position = vec![0; self.extents.len()];
        let next_offset = move |&offset: &u64| {
            let mut offset = offset;
            for ((index, &extent), &stride) in position.iter_mut().zip(&self.extents).zip(self.strides).rev() {
                if *index + 1 < extent {
                    *index += 1;
                    return Some(offset + stride);
                }
                offset -= std::mem::take(index) * stride;
            }
            None
        };
        std::iter::successors(Some(0), next_offset).map(|offset| offset as usize..offset as usize + self.element_bytes)
    }
}

/// What a framework steps over, and aligns to.
pub(super) fn element_bytes(dtype: DType) -> usize {
    usize::from(dtype.bits).div_ceil(8).max(1)
}

/// Gives each range the union of all that overlap it, directly or through others. An empty one stays alone.
pub fn unions_of_overlapping(ranges: &[Range<usize>]) -> Vec<Range<usize>> {
    let mut sorted: Vec<_> = ranges.iter().filter(|range| !range.is_empty()).cloned().collect();
    sorted.sort_unstable_by_key(|range| range.start);
    sorted.dedup_by(|next, union| {
        let overlaps = next.start < union.end;
        if overlaps {
            union.end = union.end.max(next.end);
        }
        overlaps
    });
    let union_of = |range: &Range<usize>| match range.is_empty() {
        true => range.clone(),
        false => sorted[sorted.partition_point(|union| union.end <= range.start)].clone(),
    };
    ranges.iter().map(union_of).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offsets(dtype: &str, shape: &[u64], strides: &[u64]) -> Option<(Vec<usize>, usize)> {
        let elements = StridedElements::new(DType::from_short_name(dtype)?, shape, strides)?;
        Some((elements.row_major().map(|place| place.start).collect(), elements.spanned_bytes()))
    }

    #[test]
    fn elements_are_visited_in_row_major_order() {
        assert_eq!(offsets("F16", &[2, 3], &[2, 4]), Some((vec![0, 4, 8, 2, 6, 10], 12)));
        assert_eq!(offsets("F4", &[2, 4], &[1, 2]), Some((vec![0, 2, 1, 3], 4)));
        assert_eq!(offsets("U8", &[2, 1, 2], &[0, u64::MAX, 5]), Some((vec![0, 5, 0, 5], 6)));
        for (dtype, shape, stride) in [("F16", 2, 3), ("F4", 3, 1), ("U8", 0, 1), ("U8", u64::MAX, 0)] {
            assert_eq!(offsets(dtype, &[shape], &[stride]), None);
        }
    }

    #[test]
    fn only_ranges_that_overlap_are_joined() {
        let unions = unions_of_overlapping(&[8..12, 0..4, 12..16, 3..9, 5..5, 1..2]);
        assert_eq!(unions, [0..12, 0..12, 12..16, 0..12, 5..5, 0..12]);
    }
}
