//! Keeps a pass short while much is waiting.
//!
//! Nothing says which of many links that are not dormant, or of many waiting gets, can move. So a pass looks at a part
//! of them, and the next pass goes on from there. It looks at all of them before the lane sleeps and
//! before an operation times out, and a lane that is seldom polled does so in every pass.

use crate::sys::now_ns;

/// Up to this many items, a pass looks at them all.
const MIN_ITEMS: usize = 32;
/// A pass looks at one item for each such time since the last. A look takes about a tenth of that.
const NS_PER_ITEM: u64 = 200;
/// For how many passes a link stays due after it has had work.
const RECENT_PASSES: u8 = 64;

/// What all the scans of one endpoint share.
pub(crate) struct ScanPolicy {
    pub(crate) min_items: usize,
    pub(crate) ns_per_item: u64,
    /// Nothing may be left out now.
    pub(crate) is_thorough: bool,
    /// Something has been left out since the last thorough pass.
    pub(crate) has_skipped: bool,
}

impl Default for ScanPolicy {
    fn default() -> Self {
        Self { min_items: MIN_ITEMS, ns_per_item: NS_PER_ITEM, is_thorough: false, has_skipped: false }
    }
}

impl ScanPolicy {
    /// How many of `count` items to look at, or None for all. `scanned_ns` is the time of their last scan.
    #[inline]
    pub(crate) fn part_of(&mut self, count: usize, scanned_ns: &mut u64) -> Option<usize> {
        if count <= self.min_items || self.is_thorough {
            return None;
        }
        self.part_at(count, scanned_ns, now_ns())
    }

    fn part_at(&mut self, count: usize, scanned_ns: &mut u64, now_ns: u64) -> Option<usize> {
        let elapsed_ns = now_ns - std::mem::replace(scanned_ns, now_ns);
        let part = Some(self.min_items.max((elapsed_ns / self.ns_per_item) as usize)).filter(|&part| part < count);
        self.has_skipped |= part.is_some();
        part
    }
}

/// The links that a partial pass visits: those that have had work lately, and the next few of the others.
#[derive(Default)]
pub(crate) struct DueLinks {
    /// Their order lasts from pass to pass, so that they can take turns.
    links: Vec<u16>,
    /// By a link's index. It is zero unless the link is due.
    passes_left: Vec<u8>,
}

impl DueLinks {
    pub(crate) fn make_room(&mut self, links: usize) {
        self.passes_left.resize(links, 0);
        self.links.reserve(links);
    }

    pub(crate) fn as_slice(&self) -> &[u16] {
        &self.links
    }

    pub(crate) fn add_recent(&mut self, link: u16) {
        self.add(link, RECENT_PASSES);
    }

    pub(crate) fn add_for_this_pass(&mut self, link: u16) {
        self.add(link, 1);
    }

    fn add(&mut self, link: u16, passes: u8) {
        let left = &mut self.passes_left[usize::from(link)];
        if *left == 0 {
            self.links.push(link);
        }
        *left = passes.max(*left);
    }

    pub(crate) fn remove(&mut self, link: u16) {
        self.passes_left[usize::from(link)] = 0;
        self.links.retain(|&other| other != link);
    }

    /// Forgets the links whose passes are used up.
    pub(crate) fn begin_pass(&mut self) {
        self.links.retain(|&link| {
            let left = &mut self.passes_left[usize::from(link)];
            *left -= 1;
            *left > 0
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spinning_lane_looks_at_as_few_of_ten_times_as_many() {
        for count in [1000, 10_000] {
            let mut policy = ScanPolicy::default();
            assert_eq!(policy.part_at(count, &mut 5000, 6000), Some(MIN_ITEMS));
            assert!(policy.has_skipped);
        }
    }

    #[test]
    fn a_lane_that_is_seldom_polled_or_about_to_sleep_looks_at_all() {
        let mut policy = ScanPolicy::default();
        assert_eq!(policy.part_at(10_000, &mut 0, 20_000_000), None);
        policy.is_thorough = true;
        assert_eq!(policy.part_of(10_000, &mut now_ns()), None);
        assert!(!policy.has_skipped);
    }

    #[test]
    fn a_link_stays_due_for_a_while_after_its_work() {
        let mut due = DueLinks::default();
        due.make_room(3);
        due.add_recent(2);
        [1, 2].into_iter().for_each(|link| due.add_for_this_pass(link));
        assert_eq!(due.as_slice(), [2, 1]);
        (1..RECENT_PASSES).for_each(|_| due.begin_pass());
        assert_eq!(due.as_slice(), [2]);
        due.begin_pass();
        assert_eq!(due.as_slice(), []);
    }
}
