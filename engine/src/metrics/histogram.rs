//! Times, counted in buckets.

use crate::ops::counters::{Buckets, bucket_end_ns};

/// A count of times, in buckets that are at most a quarter wider at their end than at their start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Histogram(Vec<u64>);

impl Histogram {
    pub(super) fn read(buckets: &Buckets) -> Self {
        Self(buckets.0.iter().map(|count| count.get()).collect())
    }

    /// How many times it has.
    pub fn count(&self) -> u64 {
        self.running_counts().last().map_or(0, |(_, count)| count)
    }

    /// A time that this share of them, from 0 to 1, lie below. None if it is empty.
    pub fn quantile_ns(&self, share: f64) -> Option<u64> {
        let rank = ((self.count() as f64 * share).ceil() as u64).min(self.count()).max(1);
        self.running_counts().find(|&(_, count)| count >= rank).map(|(end_ns, _)| end_ns)
    }

    /// What has been added since an earlier reading.
    pub fn since(&self, earlier: &Self) -> Self {
        Self(self.0.iter().zip(&earlier.0).map(|(now, then)| now.saturating_sub(*then)).collect())
    }

    /// Each bucket's end, with how many times lie below it.
    pub(super) fn running_counts(&self) -> impl Iterator<Item = (u64, u64)> {
        self.0.iter().enumerate().scan(0u64, |sum, (bucket, &count)| {
            *sum = sum.saturating_add(count);
            Some((bucket_end_ns(bucket), *sum))
        })
    }

    /// Their sum, with each taken at the middle of its bucket.
    pub(super) fn estimated_sum_ns(&self) -> f64 {
        let middle =
            |bucket: usize| (bucket.checked_sub(1).map_or(0, bucket_end_ns) + bucket_end_ns(bucket)) as f64 / 2.0;
        self.0.iter().enumerate().map(|(bucket, &count)| middle(bucket) * count as f64).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_go_by_nearest_rank() {
        let (earlier, later) = (Histogram(vec![0, 98, 0, 0]), Histogram(vec![0, 98, 1, 1]));
        assert_eq!([0.0, 0.98, 0.99, 1.0].map(|share| later.quantile_ns(share)), [2, 2, 3, 4].map(Some));
        assert_eq!(later.since(&earlier).quantile_ns(0.5), Some(3));
        assert_eq!(later.since(&later).quantile_ns(0.5), None);
    }
}
