//! What is measured on an otherwise idle device.

use std::time::Instant;

use anyhow::Result;
use spinlane::{Device, Path};

use super::name_of;
use super::setup::{CopySetup, Direction, Load, Method};
use crate::harness::{Choice, Report, alternate};

const PIECE_BYTES: usize = 4096;
/// 256 blocks in 32 layers.
const SUBMITTED_PIECES: usize = 256 * 32;
pub(super) const SUBMITTED_BYTES: usize = SUBMITTED_PIECES * PIECE_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Case {
    /// The engine's own choice, beside one contiguous copy (the floor), a copy for each piece, and the driver's batch
    Default,
    /// The gather kernel, with each cap on SMs
    Kernel,
    /// The copy engines
    CopyEngine,
    /// One 4 KiB copy, beside a bare copy with a polled event
    Latency,
    /// The CPU time of submitting 256 blocks in 32 layers
    Submit,
    /// How much each method slows a matrix product down. It needs cuBLAS
    Product,
}

impl Choice for Case {
    fn suits(self, device: Device) -> bool {
        device != Device::Cpu || matches!(self, Self::Default | Self::Latency | Self::Submit)
    }
}

impl Case {
    /// The lane's settings in this case, each with the name of its row.
    pub(super) fn settings(self, caps: &[u32]) -> Vec<(String, Method)> {
        let kernel = |cap| Method::Lane(Some(Path::Kernel), cap);
        match self {
            Self::Default => vec![(name_of(self), Method::Lane(None, None))],
            Self::Kernel => {
                let capped = caps.iter().map(|&cap| (format!("kernel-{cap}-sms"), kernel(Some(cap))));
                [(name_of(self), kernel(None))].into_iter().chain(capped).collect()
            }
            Self::CopyEngine => vec![(name_of(self), Method::Lane(Some(Path::CopyEngine), None))],
            Self::Latency | Self::Submit | Self::Product => Vec::new(),
        }
    }
}

pub(super) fn throughput(
    setup: &mut CopySetup,
    load: Load,
    cases: &[Case],
    caps: &[u32],
    report: &mut Report,
) -> Result<()> {
    let mut settings: Vec<_> = cases.iter().flat_map(|case| case.settings(caps)).collect();
    if setup.has_c_api() && cases.contains(&Case::Default) {
        settings.push((name_of(Case::Default), Method::C));
    }
    if settings.is_empty() {
        return Ok(());
    }
    let (scatter, peers) = (setup.scatter(load)?, setup.peers());
    let mut methods: Vec<_> = settings.iter().map(|setting| setting.1).chain(peers.iter().map(|peer| peer.1)).collect();
    let paths = methods.iter().map(|&method| setup.check(&scatter, method).map(|()| setup.path));
    let paths = paths.collect::<Result<Vec<_>>>()?;
    methods.push(Method::Contiguous);
    let timings = setup.race(&scatter, &methods)?;
    let floor = timings[methods.len() - 1];
    for (((name, method), &timing), path) in settings.iter().zip(&timings).zip(paths) {
        let mut row = load.row(name, timing).floor(floor);
        for ((name, _), &timing) in peers.iter().zip(&timings[settings.len()..]) {
            row = row.beside(name, timing);
        }
        let row =
            if *method == Method::C { row.through_c() } else { row.with("path", path.map(|path| path.to_string())) };
        let row = row.with("gb_per_s", load.bytes() as f64 / timing.p50_ns);
        report.row(&row.with_in_json("of_floor_percent", 100.0 * floor.p50_ns / timing.p50_ns))?;
    }
    Ok(())
}

pub(super) fn latency(setup: &mut CopySetup, direction: Direction, report: &mut Report) -> Result<()> {
    let (load, method) = (Load { direction, piece_bytes: PIECE_BYTES, pieces: 1 }, Method::Lane(None, None));
    let scatter = setup.scatter(load)?;
    setup.check(&scatter, method)?;
    let timings = setup.race(&scatter, &[method, Method::Contiguous])?;
    report.row(&load.row(&name_of(Case::Latency), timings[0]).floor(timings[1]))
}

/// The floor is the call that queues one contiguous copy, with its event. The CPU has none.
pub(super) fn submit(setup: &mut CopySetup, direction: Direction, report: &mut Report) -> Result<()> {
    let load = Load { direction, piece_bytes: PIECE_BYTES, pieces: SUBMITTED_PIECES };
    let methods = [Method::Lane(None, None), Method::Contiguous];
    let scatter = setup.scatter(load)?;
    setup.check(&scatter, methods[0])?;
    let timings =
        alternate(setup.time, 1 + usize::from(direction != Direction::WithinHost), |contender, count, samples| {
            (0..count).try_for_each(|_| {
                let start = Instant::now();
                setup.start(&scatter, methods[contender])?;
                samples.push(start.elapsed());
                setup.finish(methods[contender])
            })
        })?;
    let row = load.row(&name_of(Case::Submit), timings[0]);
    report.row(&timings[1..].iter().fold(row, |row, &floor| row.floor(floor)))
}
