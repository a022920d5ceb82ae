//! The memory that an agent has registered.

use crate::memory::Span;

pub(crate) const MAX_RANGES: usize = 4096;

/// Registrations, sorted and disjoint. No piece of a read may run from one into the next.
#[derive(Clone, Debug, Default)]
pub(crate) struct RegisteredRanges(Vec<Span>);

impl RegisteredRanges {
    /// None unless the spans are sorted, disjoint and within memory.
    pub(crate) fn checked(spans: Vec<Span>) -> Option<Self> {
        let end =
            |start, span: &Span| span.address.checked_add(span.len).filter(|_| span.address >= start && span.len > 0);
        spans.iter().try_fold(0, end).map(|_| Self(spans))
    }

    pub(crate) fn spans(&self) -> &[Span] {
        &self.0
    }

    /// The position of the first range that ends after `address`.
    #[inline]
    fn first_after(&self, address: usize) -> usize {
        self.0.partition_point(|span| span.address + span.len <= address)
    }

    /// How many bytes there are from `address` to the end of its registration.
    #[inline]
    pub(crate) fn room(&self, address: usize, on_gpu: bool) -> Option<usize> {
        let span =
            self.0.get(self.first_after(address)).filter(|span| span.address <= address && span.on_gpu == on_gpu)?;
        Some(span.address + span.len - address)
    }

    pub(crate) fn covers(&self, mut span: Span) -> bool {
        while span.len > 0 {
            let Some(room) = self.room(span.address, span.on_gpu) else { return false };
            (span.address, span.len) = (span.address + room, span.len.saturating_sub(room));
        }
        true
    }

    /// The first part of `span` that is in no range.
    pub(crate) fn first_gap(&self, span: Span) -> Option<Span> {
        let (mut start, mut end) = (span.address, span.address + span.len);
        for range in &self.0[self.first_after(start)..] {
            if range.address > start {
                end = end.min(range.address);
                break;
            }
            start = range.address + range.len;
        }
        (start < end).then(|| Span { address: start, len: end - start, ..span })
    }

    pub(crate) fn insert(&mut self, gap: Span) {
        self.0.insert(self.first_after(gap.address), gap);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(address: usize, len: usize) -> Span {
        Span { address, len, on_gpu: false }
    }

    #[test]
    fn overlapping_registrations_fill_only_the_gaps() {
        let mut ranges = RegisteredRanges::default();
        for wanted in [span(100, 50), span(200, 10), span(110, 10), span(90, 130)] {
            while let Some(gap) = ranges.first_gap(wanted) {
                ranges.insert(gap);
            }
            assert!(ranges.covers(wanted));
        }
        let spans: Vec<_> = ranges.spans().iter().map(|span| (span.address, span.len)).collect();
        assert_eq!(spans, [(90, 10), (100, 50), (150, 50), (200, 10), (210, 10)]);
        assert_eq!((ranges.room(149, false), ranges.room(149, true), ranges.room(220, false)), (Some(1), None, None));
        assert!(!ranges.covers(span(89, 2)) && !ranges.covers(span(219, 2)));
    }

    #[test]
    fn a_peers_ranges_must_be_in_order_and_within_memory() {
        assert!(RegisteredRanges::checked(vec![span(1, 2), span(3, 1)]).is_some());
        for spans in [vec![span(1, 3), span(3, 1)], vec![span(usize::MAX, 1)], vec![span(1, 0)]] {
            assert!(RegisteredRanges::checked(spans).is_none());
        }
    }
}
