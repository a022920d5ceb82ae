//! Another process's counters, for [`crate::fuzzing`].

use super::{LaneMetrics, prometheus};
use crate::fuzzing::Target;
use crate::ops::counters::CounterPage;

pub(crate) const TARGETS: &[Target] = &[Target { name: "counters", samples, parse }];

const WORDS: usize = size_of::<CounterPage>() / 8;

/// A page is mostly zeros, so the input lists the others: each word's index in 2 bytes, and its value in 8.
fn samples() -> Vec<Vec<u8>> {
    let word = |offset: usize, value: u64| [&(offset as u16 / 8).to_le_bytes()[..], &value.to_le_bytes()].concat();
    let words = [
        word(std::mem::offset_of!(CounterPage, paths), 2),
        word(std::mem::offset_of!(CounterPage, errors) + 8, 3),
        word(std::mem::offset_of!(CounterPage, latencies), 2),
    ];
    vec![words.concat()]
}

fn parse(bytes: &[u8]) -> bool {
    let mut words = [0u64; WORDS];
    for [low, high, value @ ..] in bytes.as_chunks::<10>().0 {
        words[usize::from(u16::from_le_bytes([*low, *high])) % WORDS] = u64::from_le_bytes(*value);
    }
    // SAFETY: a page is atomics alone, and has this size.
    let page = unsafe { std::mem::transmute::<[u64; WORDS], CounterPage>(words) };
    let lane = LaneMetrics::read(&page, 0);
    for times in lane.paths.iter().map(|path| &path.latency).chain([&lane.polls]) {
        assert_eq!(times.quantile_ns(0.99).is_some(), times.count() > 0);
    }
    prometheus(&[lane]);
    true
}
