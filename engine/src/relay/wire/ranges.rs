//! The memory that an agent has registered.

use crate::memory::Span;

pub(crate) const MAX_RANGES: usize = 4096;

/// One registration.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RegisteredRange {
    pub(crate) span: Span,
    /// The edition in which it was made.
    pub(crate) edition: u32,
}

/// Registrations, sorted and disjoint. No piece of a read may run from one into the next.
#[derive(Clone, Debug, Default)]
pub(crate) struct RegisteredRanges {
    ranges: Vec<RegisteredRange>,
    edition: u32,
}

impl RegisteredRanges {
    /// Ranges of the first edition. None unless the spans are sorted, disjoint and within memory.
    pub(crate) fn checked(spans: Vec<Span>) -> Option<Self> {
        Self { ranges: spans.into_iter().map(|span| RegisteredRange { span, edition: 0 }).collect(), edition: 0 }
            .if_sound()
    }

    /// Adds the ranges of later editions, up to this one. None if that breaks the rules.
    pub(crate) fn with_later(mut self, edition: u32, later: Vec<RegisteredRange>) -> Option<Self> {
        let are_later = later.iter().all(|range| (1..=edition).contains(&range.edition));
        self.ranges.extend(later);
        self.ranges.sort_by_key(|range| range.span.address);
        Self { edition, ..self }.if_sound().filter(|_| are_later)
    }

    fn if_sound(self) -> Option<Self> {
        let end = |start, &RegisteredRange { span, .. }: &RegisteredRange| {
            span.address.checked_add(span.len).filter(|_| span.address >= start && span.len > 0)
        };
        self.ranges.iter().try_fold(0, end).map(|_| self)
    }

    pub(crate) fn all(&self) -> &[RegisteredRange] {
        &self.ranges
    }

    /// How often memory has been unregistered.
    #[inline]
    pub(crate) fn edition(&self) -> u32 {
        self.edition
    }

    /// Those that a peer without the feature `EDITIONS` knows of.
    pub(crate) fn of_first_edition(&self) -> Self {
        Self { ranges: self.ranges.iter().filter(|range| range.edition == 0).copied().collect(), edition: 0 }
    }

    /// The position of the first range that ends after `address`.
    #[inline]
    fn first_after(&self, address: usize) -> usize {
        self.ranges.partition_point(|range| range.span.address + range.span.len <= address)
    }

    /// How many bytes there are from `address` to the end of its registration, and the edition of that.
    #[inline]
    pub(crate) fn room(&self, address: usize, on_gpu: bool) -> Option<(usize, u32)> {
        let &RegisteredRange { span, edition } = self.ranges.get(self.first_after(address))?;
        (span.address <= address && span.on_gpu == on_gpu).then(|| (span.address + span.len - address, edition))
    }

    /// The ranges that have a byte of `span`.
    pub(crate) fn overlapping(&self, span: Span) -> &[RegisteredRange] {
        let rest = &self.ranges[self.first_after(span.address)..];
        &rest[..rest.partition_point(|range| range.span.overlaps(span))]
    }

    /// Starts a new edition without those ranges, and returns them.
    pub(crate) fn remove(&mut self, span: Span) -> Vec<RegisteredRange> {
        let (first, count) = (self.first_after(span.address), self.overlapping(span).len());
        self.edition += 1;
        self.ranges.drain(first..first + count).collect()
    }

    pub(crate) fn covers(&self, mut span: Span) -> bool {
        while span.len > 0 {
            let Some((room, _)) = self.room(span.address, span.on_gpu) else { return false };
            (span.address, span.len) = (span.address + room, span.len.saturating_sub(room));
        }
        true
    }

    /// The first part of `span` that is in no range.
    pub(crate) fn first_gap(&self, span: Span) -> Option<Span> {
        let (mut start, mut end) = (span.address, span.address + span.len);
        for RegisteredRange { span: range, .. } in &self.ranges[self.first_after(start)..] {
            if range.address > start {
                end = end.min(range.address);
                break;
            }
            start = range.address + range.len;
        }
        (start < end).then(|| Span { address: start, len: end - start, ..span })
    }

    pub(crate) fn insert(&mut self, gap: Span) {
        self.ranges.insert(self.first_after(gap.address), RegisteredRange { span: gap, edition: self.edition });
    }

    /// Grows with every change, since an edition only gains ranges.
    pub(crate) fn version(&self) -> (u32, usize) {
        (self.edition, self.ranges.len())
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
        let spans: Vec<_> = ranges.all().iter().map(|range| (range.span.address, range.span.len)).collect();
        assert_eq!(spans, [(90, 10), (100, 50), (150, 50), (200, 10), (210, 10)]);
        assert_eq!(
            (ranges.room(149, false), ranges.room(149, true), ranges.room(220, false)),
            (Some((1, 0)), None, None)
        );
        assert!(!ranges.covers(span(89, 2)) && !ranges.covers(span(219, 2)));
    }

    #[test]
    fn what_is_registered_after_a_removal_has_a_new_edition() {
        let mut ranges = RegisteredRanges::checked(vec![span(10, 10), span(20, 5), span(25, 5), span(30, 1)]).unwrap();
        assert_eq!(ranges.remove(span(20, 10)).len(), 2);
        assert!(ranges.overlapping(span(20, 10)).is_empty() && ranges.overlapping(span(15, 0)).is_empty());
        ranges.insert(span(22, 8));
        assert_eq!([19, 21, 22].map(|address| ranges.room(address, false)), [Some((1, 0)), None, Some((8, 1))]);
        let (first, later) = (ranges.of_first_edition(), ranges.overlapping(span(22, 1)).to_vec());
        assert!(!first.covers(span(22, 1)) && first.clone().with_later(1, later.clone()).unwrap().covers(span(22, 9)));
        assert!(first.with_later(0, later.clone()).is_none() && ranges.with_later(1, later).is_none());
    }

    #[test]
    fn a_peers_ranges_must_be_in_order_and_within_memory() {
        assert!(RegisteredRanges::checked(vec![span(1, 2), span(3, 1)]).is_some());
        for spans in [vec![span(1, 3), span(3, 1)], vec![span(usize::MAX, 1)], vec![span(1, 0)]] {
            assert!(RegisteredRanges::checked(spans).is_none());
        }
    }
}
