//! Cursors over scattered bytes, and the record of which parts of a reply have gone out early.
//! Nothing here does I/O or touches the bytes.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::MAX_PARTS;

/// A request's parts that are sent from where they lie, and a run of its slot around each.
pub(super) const MAX_RUNS: usize = 2 * MAX_PARTS + 1;
/// Pieces past this many separate ones are not recorded, and so go out again with the rest.
pub(super) const MAX_PIECES: usize = 64;

/// Host memory that someone else keeps alive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Run {
    pub(super) address: usize,
    pub(super) len: usize,
}

impl Run {
    #[inline(always)]
    pub(super) fn advance(&mut self, len: usize) {
        (self.address, self.len) = (self.address + len, self.len - len);
    }
}

/// What is left of one message. No run in it is empty.
#[derive(Default)]
pub(super) struct Runs {
    runs: ArrayVec<Run, MAX_RUNS>,
    next: usize,
}

impl Runs {
    #[inline(always)]
    pub(super) fn push(&mut self, run: Run) {
        if run.len > 0 {
            self.runs.push(run);
        }
    }

    #[inline(always)]
    pub(super) fn rest(&self) -> &[Run] {
        &self.runs[self.next..]
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    #[inline(always)]
    pub(super) fn advance(&mut self, mut len: usize) {
        while len > 0 {
            let run = &mut self.runs[self.next];
            let step = len.min(run.len);
            run.advance(step);
            len -= step;
            self.next += usize::from(run.len == 0);
        }
        if self.next == self.runs.len() {
            self.runs.clear();
            self.next = 0;
        }
    }
}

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
#[inline(always)]
pub(super) fn chunks(mut bytes: Range<u32>, most: u32) -> impl Iterator<Item = Range<u32>> {
    std::iter::from_fn(move || {
        let chunk = bytes.start..bytes.end.min(bytes.start.saturating_add(most));
        bytes.start = chunk.end;
        (!chunk.is_empty()).then_some(chunk)
    })
}

/// Sorted stretches that do not touch.
#[derive(Default)]
pub(super) struct Pieces(ArrayVec<Range<u32>, MAX_PIECES>);

impl Pieces {
    #[inline(always)]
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
            let (mut pieces, mut times) = (Pieces::default(), vec![0; 1010]);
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

        #[test]
        fn a_cursor_visits_each_byte_once(lens in vec(0..9usize, 0..MAX_RUNS), step in 1..20usize) {
            let bytes = |runs: &[Run]| runs.iter().flat_map(|run| run.address..run.address + run.len).collect::<Vec<_>>();
            let all: Vec<_> = lens.iter().enumerate().map(|(index, &len)| Run { address: 100 * index, len }).collect();
            let mut runs = Runs::default();
            all.iter().for_each(|&run| runs.push(run));
            for expected in bytes(&all).chunks(step) {
                prop_assert!(bytes(runs.rest()).starts_with(expected));
                runs.advance(expected.len());
            }
            prop_assert!(runs.is_empty());
        }
    }
}
