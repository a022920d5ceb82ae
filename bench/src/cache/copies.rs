//! Stores and loads in memory, beside one contiguous copy.

use std::time::{Duration, Instant};

use anyhow::Result;
use spinlane::{Buffer, Device};

use super::daemon::{Daemon, Folder};
use super::node::{Node, chain};
use crate::blocks::cuda::{self, Queue};
use crate::harness::{Report, Row, Samples, alternate};

pub(super) fn measure(folder: &Folder, mut node: Node, time: Duration, report: &mut Report) -> Result<()> {
    let device = node.memory.device();
    let mut floor = Floor::new(device, node.bytes())?;
    let daemon = Daemon::start(folder, 2 * node.bytes(), false)?;
    let client = daemon.connect(Some(device))?;
    if device != Device::Cpu {
        report.row(&measure_pinning(&daemon, device)?)?;
    }

    // Every store has new keys, so all but the first few evict.
    let (blocks, mut number) = (node.blocks(), 0);
    let mut next_keys = || {
        number += 1;
        chain(number, blocks)
    };
    let stores = alternate(time, 2, |contender, _, samples| {
        let keys = next_keys();
        samples.time_each(1, |_| if contender == 0 { node.store(&client, &keys) } else { floor.read(&node.memory) })
    })?;
    report.row(&node.row("store", stores[0], stores[1]))?;

    let keys = next_keys();
    node.mark(7)?;
    node.store(&client, &keys)?;
    node.mark(8)?;
    node.load(&client, &keys, 1)?;
    node.check_mark(7)?;
    let loads = alternate(time, 2, |contender, _, samples| {
        samples
            .time_each(1, |_| if contender == 0 { node.load(&client, &keys, 1) } else { floor.write(&mut node.memory) })
    })?;
    report.row(&node.row("load", loads[0], loads[1]))
}

/// Times a further client, since the first also waits for the daemon to fill the memory.
fn measure_pinning(daemon: &Daemon, device: Device) -> Result<Row> {
    let (status, mut samples, start) = (daemon.status()?, Samples::default(), Instant::now());
    let _client = daemon.connect(Some(device))?;
    samples.push(start.elapsed());
    let (bytes, timing) = (status.memory.capacity_bytes as usize, samples.timing()?);
    let per_gib_s = timing.p50_ns / 1e9 * f64::from(1 << 30) / bytes as f64;
    Ok(Row::new("pin", bytes, timing).with("per_gib_s", per_gib_s).with("huge_pages", status.huge_pages))
}

/// One copy between the start of an engine's memory and a buffer on the host, which is pinned beside a GPU.
struct Floor {
    queue: Option<Queue>,
    host: Buffer,
}

impl Floor {
    fn new(device: Device, len: usize) -> Result<Self> {
        let Device::Cuda(ordinal) = device else { return Ok(Self { queue: None, host: vec![2; len].into() }) };
        cuda::enter(ordinal)?;
        Ok(Self { queue: Some(Queue::new(false)?), host: Buffer::pinned(device, len)? })
    }

    fn read(&mut self, memory: &Buffer) -> Result<()> {
        self.copy(&self.host, memory)
    }

    fn write(&self, memory: &mut Buffer) -> Result<()> {
        self.copy(memory, &self.host)
    }

    fn copy(&self, to: &Buffer, from: &Buffer) -> Result<()> {
        let (len, to, from) = (to.len().min(from.len()), to.as_ptr(), from.as_ptr());
        let Some(queue) = &self.queue else {
            // SAFETY: these are two buffers of host memory, and the caller has the destination to itself.
            unsafe { std::ptr::copy_nonoverlapping(from, to, len) };
            return Ok(());
        };
        // SAFETY: both buffers outlive the wait for the copy.
        unsafe { queue.copy(to as u64, from as u64, len) }?;
        queue.mark_end()?;
        queue.await_end()
    }
}
