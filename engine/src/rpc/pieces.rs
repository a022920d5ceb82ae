//! Arithmetic on the bytes of a reply: where each goes, and which have been sent early. Nothing here does
//! I/O or touches the bytes.

use std::ops::Range;

use arrayvec::ArrayVec;

/// Pieces past this many separate ones are not recorded, and so go out again with the rest.
pub(super) const MAX_PIECES: usize = 64;

/// Cuts `bytes` of a reply where its ranges end. Each cut is the range's number, the offset in
/// that range, and the bytes of the reply that go there.
#[inline]
pub(super) fn cuts(
    lens: impl Iterator<Item = u32>,
    bytes: Range<u32>,
) -> impl Iterator<Item = (usize, u32, Range<u32>)> {
    let mut end = 0;
    lens.enumerate().filter_map(move |(index, len)| {
        let start = end;
        end += len;
        let cut = bytes.start.max(start)..bytes.end.min(end);
        (!cut.is_empty()).then(|| (index, cut.start - start, cut))
    })
}

/// Splits `bytes` into stretches that are `most` long at most.
#[inline]
pub(super) fn chunks(mut bytes: Range<u32>, most: u32) -> impl Iterator<Item = Range<u32>> {
    std::iter::from_fn(move || {
        let chunk = bytes.start..bytes.end.min(bytes.start.saturating_add(most));
        bytes.start = chunk.end;
        (!chunk.is_empty()).then_some(chunk)
    })
}

/// The pieces of a reply that have gone out before its answer, sorted and merged.
#[derive(Default)]
pub(super) struct SentPieces(ArrayVec<Range<u32>, MAX_PIECES>);

impl SentPieces {
    #[inline]
    pub(super) fn clear(&mut self) {
        self.0.clear();
    }

    pub(super) fn insert(&mut self, mut piece: Range<u32>) {
        let first = self.0.partition_point(|known| known.end < piece.start);
        let last = self.0.partition_point(|known| known.start <= piece.end);
        for known in self.0.drain(first..last) {
            piece = piece.start.min(known.start)..piece.end.max(known.end);
        }
        let _unrecorded = self.0.try_insert(first, piece);
    }

    /// What they leave out of the first `len` bytes.
    #[inline]
    pub(super) fn gaps(&self, len: u32) -> impl Iterator<Item = Range<u32>> {
        let starts = [0].into_iter().chain(self.0.iter().map(|piece| piece.end));
        let ends = self.0.iter().map(|piece| piece.start).chain([len]);
        starts.zip(ends).map(move |(start, end)| start..end.min(len)).filter(|gap| !gap.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

        #[test]
        fn pieces_and_gaps_cover_every_byte(early in vec((0..1000u32, 1..9u32), 0..150), len in 0..1000u32) {
            let (mut pieces, mut times) = (SentPieces::default(), vec![0; 1010]);
            for &(start, len) in &early {
                pieces.insert(start..start + len);
                times[start as usize..][..len as usize].fill(1);
            }
            for byte in pieces.gaps(len).flatten() {
                prop_assert!(byte < len);
                times[byte as usize] += 1;
            }
            let most = if early.len() <= MAX_PIECES { 1 } else { 2 };
            prop_assert!(times[..len as usize].iter().all(|times| (1..=most).contains(times)));
        }

        #[test]
        fn cuts_put_each_byte_in_its_place(lens in vec(0..9u32, 0..17), start in 0..80u32, len in 0..80u32) {
            let places = lens.iter().enumerate().flat_map(|(index, &len)| (0..len).map(move |offset| (index, offset)));
            let expected: Vec<_> = places.zip(0..).skip(start as usize).take(len as usize).collect();
            let found = cuts(lens.iter().copied(), start..start + len)
                .flat_map(|(index, offset, bytes)| (offset..).map(move |offset| (index, offset)).zip(bytes));
            prop_assert_eq!(found.collect::<Vec<_>>(), expected);
        }

        #[test]
        fn chunks_are_few_and_short_and_leave_nothing_out(start in 0..80u32, len in 0..80u32, most in 1..20u32) {
            for most in [most, u32::MAX] {
                let found: Vec<_> = chunks(start..start + len, most).collect();
                prop_assert!(found.len() as u32 == len.div_ceil(most) && found.iter().all(|chunk| chunk.len() as u32 <= most));
                prop_assert!(found.into_iter().flatten().eq(start..start + len));
            }
        }
    }
}
