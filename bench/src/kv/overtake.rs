//! The case `overtake`: small pulls that are made after large ones, on one link.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use spinlane::Device;

use super::Run;
use super::cache::BLOCK_BYTES;
use super::node::{PATIENCE, success_in};
use super::reader::Reader;
use crate::harness::{Row, Samples, alternate, pin};

const LARGE_PULLS: usize = 4;

/// The times of one sample.
struct Times {
    /// From the first call to the last completion of a large pull.
    large: Duration,
    /// From the first call to the completion of the small pull that was made right after the large ones.
    first_small: Duration,
    /// From when it was due to its completion, for the small pull that was made while they were under way.
    later_small: Duration,
}

pub(super) fn measure(run: &Run<'_>) -> Result<()> {
    let (small, large) = (run.options.smallest(), run.options.largest());
    let mut reader = Reader::start(run, LARGE_PULLS * large + 2 * small)?;
    pin(run.cores[0])?;
    let delay = sample(&mut reader, small, large, Duration::ZERO)?.large / 4;
    let [mut large_times, mut later_times] = [(); 2].map(|()| Samples::default());
    let timings = alternate(run.options.common.time, 2, |contender, _, samples| {
        if contender == 0 {
            let times = sample(&mut reader, small, large, delay)?;
            samples.push(times.first_small);
            large_times.push(times.large);
            later_times.push(times.later_small);
            return Ok(());
        }
        let pairs = reader.chooser.choose(small);
        samples.push(reader.time_pulls(&pairs, small, |_| Ok(()))?);
        reader.node.cache.check(&pairs)
    })?;
    let (large_ns, later_ns) = (large_times.per_mille_ns(500)?, later_times.per_mille_ns(500)?);
    let row = Row::new(run.job.name(), small * BLOCK_BYTES, timings[0])
        .floor(timings[1])
        .with("share_percent", 100.0 * timings[0].p50_ns / large_ns)
        .with("later_share_percent", 100.0 * later_ns / large_ns)
        .with("large_bytes", LARGE_PULLS * large * BLOCK_BYTES)
        .with("large_ms", large_ns / 1e6)
        .with("path", reader.path_name());
    run.report(if run.options.data.device == Device::Cpu { row.with("threads", run.job.threads) } else { row })
}

/// The later small pull is made `delay` after the first call.
fn sample(reader: &mut Reader, small: usize, large: usize, delay: Duration) -> Result<Times> {
    let pairs = reader.chooser.choose(LARGE_PULLS * large + 2 * small);
    let [from, to] = [&pairs.from, &pairs.to].map(|ids| {
        let (large_ids, small_ids) = ids.split_at(LARGE_PULLS * large);
        large_ids.chunks(large).chain(small_ids.chunks(small)).collect::<Vec<_>>()
    });
    let keys = reader.have_offered(from.into_iter())?;
    let (node, later) = (&mut reader.node, LARGE_PULLS + 1);
    let (start, mut has_made_later, mut ends) = (Instant::now(), false, [None; LARGE_PULLS + 2]);
    keys.clone().zip(&to[..later]).try_for_each(|(key, ids)| node.pull(reader.peer, key, ids))?;
    while ends.contains(&None) {
        let now = start.elapsed();
        ensure!(now < 3 * PATIENCE, "a pull does not complete");
        if !has_made_later && now >= delay {
            has_made_later = true;
            node.pull(reader.peer, keys.start + later as u64, to[later])?;
        }
        if let Some(completion) = success_in(node.lane.poll()?)? {
            ends[(completion.token - keys.start) as usize] = Some(start.elapsed());
        }
    }
    reader.release(keys)?;
    reader.node.cache.check(&pairs)?;
    let ends = ends.map(Option::unwrap_or_default);
    Ok(Times {
        large: ends[..LARGE_PULLS].iter().copied().max().unwrap_or_default(),
        first_small: ends[LARGE_PULLS],
        // A request does not choose its moment, so the wait for a poll to return counts too.
        later_small: ends[later] - delay,
    })
}
