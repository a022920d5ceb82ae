//! The cases `pull`, `busy` and `many`: pulls of offers that are open, beside the floor.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use spinlane::Device;

use super::cache::BLOCK_BYTES;
use super::floor::Floor;
use super::owner::Order;
use super::reader::Reader;
use super::{Case, PathKind, Run};
use crate::harness::{Row, Samples, alternate, pin};
use crate::relay::usage::cpu_time_of;

/// A round of one contender lasts at least this long.
const ROUND_TIME: Duration = Duration::from_millis(3);
/// After this long, threads that had nothing to do have parked.
const PARKING_TIME: Duration = Duration::from_millis(1);
/// About how long a GPU runs one process before it turns to another.
const TIME_SLICE: Duration = Duration::from_millis(2);
/// What must come between one check and the next copy takes less than this, though it may wait for a time slice.
const PREPARATION_TIME: Duration = Duration::from_millis(4);
/// The fractional parts of its multiples are spread evenly, however few they are.
const GOLDEN_RATIO: f64 = 1.618_033_988_749_895;

#[derive(Clone, Copy, PartialEq)]
enum Contender {
    Pull,
    Floor,
    /// A pull that must wake the owner's lane.
    ParkedOwner,
}

struct Comparison<'a> {
    /// First, since it uses the reader's memory.
    floor: Floor,
    reader: Reader,
    run: &'a Run<'a>,
    leases: usize,
    /// When this process last had the GPU.
    checked_at: Instant,
}

/// Reports a row for each size, with this many leases at once.
pub(super) fn measure(run: &Run<'_>, leases: usize, sizes: &[usize]) -> Result<()> {
    let largest = sizes.iter().copied().max().unwrap_or(1);
    let mut reader = Reader::start(run, largest * leases.max(2))?;
    let floor = Floor::new(run, &mut reader)?;
    pin(run.cores[0])?;
    let mut comparison = Comparison { floor, reader, run, leases, checked_at: Instant::now() };
    sizes.iter().try_for_each(|&blocks| run.report(comparison.row(blocks)?))
}

impl Comparison<'_> {
    fn row(&mut self, blocks: usize) -> Result<Row> {
        let (job, is_on_host) = (self.run.job, self.run.options.data.device == Device::Cpu);
        let mut contenders = vec![Contender::Pull, Contender::Floor];
        if !is_on_host && (job.case, job.path) == (Case::Pull, PathKind::Direct) {
            contenders.push(Contender::ParkedOwner);
        }
        self.floor.tune(&mut self.reader, self.leases * blocks)?;
        if job.case == Case::Busy {
            self.reader.tell::<()>(&Order::StartKernels)?;
        }
        let (mut counts, mut cpu_times) = ([0; 3], [(); 3].map(|()| Samples::default()));
        let timings = alternate(self.run.options.common.time, contenders.len(), |index, _, samples| {
            let round = Instant::now();
            loop {
                counts[index] += 1;
                let (time, cpu_time) = self.sample(contenders[index], blocks, counts[index])?;
                samples.push(time);
                cpu_times[index].push(cpu_time);
                if round.elapsed() > ROUND_TIME {
                    return Ok(());
                }
            }
        })?;

        let mut row = Row::new(job.name(), self.leases * blocks * BLOCK_BYTES, timings[0]).floor(timings[1]);
        if let Some(&parked) = timings.get(2) {
            row = row.beside("parked_owner", parked);
        }
        row = row.with("blocks", blocks).with("path", self.reader.path_name());
        if job.case == Case::Many {
            row = row.with("leases", self.leases);
        }
        if job.case == Case::Busy {
            row = row.with("owner_kernels", self.reader.tell::<usize>(&Order::StopKernels)?);
        }
        if is_on_host {
            row = row.with("threads", job.threads).with("cpu_ms", cpu_times[0].per_mille_ns(500)? / 1e6);
            row = row.with("floor_cpu_ms", cpu_times[1].per_mille_ns(500)? / 1e6);
        }
        Ok(self.floor.describe(row))
    }

    /// Copies new blocks and checks them. Returns the time, and on the host the CPU time of both processes.
    fn sample(&mut self, contender: Contender, blocks: usize, number: u32) -> Result<(Duration, Duration)> {
        let pairs = self.reader.chooser.choose(self.leases * blocks);
        // Beside a busy owner, every contender starts at the same moments of the owner's time slice.
        let pause = PREPARATION_TIME + TIME_SLICE.mul_f64((f64::from(number) * GOLDEN_RATIO).fract());
        let start_at = if self.run.job.case == Case::Busy { self.checked_at + pause } else { self.checked_at };
        let cpu_before = self.cpu_time_at_rest()?;
        let time = match contender {
            Contender::Floor => self.floor.time_copy(&self.reader, &pairs, || spin_till(start_at))?,
            Contender::Pull => self.reader.time_pulls(&pairs, blocks, |reader| {
                while Instant::now() < start_at {
                    reader.renew_last()?;
                }
                Ok(())
            })?,
            Contender::ParkedOwner => self.reader.time_pulls(&pairs, blocks, |_| {
                spin_till(Instant::now() + PARKING_TIME);
                Ok(())
            })?,
        };
        let cpu_time = self.cpu_time_at_rest()?.saturating_sub(cpu_before);
        let culprit = if contender == Contender::Floor { "by the floor" } else { "by a pull" };
        self.reader.node.cache.check(&pairs).context(culprit)?;
        self.checked_at = Instant::now();
        Ok((time, cpu_time))
    }

    /// The system counts a running thread's time only now and then, so this waits for the threads to park.
    fn cpu_time_at_rest(&self) -> Result<Duration> {
        if self.run.options.data.device != Device::Cpu {
            return Ok(Duration::ZERO);
        }
        std::thread::sleep(PARKING_TIME);
        Ok(cpu_time_of(self.reader.owner.id())? + cpu_time_of(std::process::id())?)
    }
}

fn spin_till(moment: Instant) {
    while Instant::now() < moment {
        std::hint::spin_loop();
    }
}
