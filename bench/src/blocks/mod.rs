//! `bench blocks`: scattered copies, beside one contiguous copy and the driver's own ways.
//!
//! A copy takes every other block of a cache in a random order, so no pieces merge. The floor is one contiguous copy of
//! as many bytes. `each` is a `memcpy` or `cuMemcpyAsync` for each piece, and `batch` is `cuMemcpyBatchAsync`; both get
//! their addresses ready-made.

mod c;
mod cases;
pub(crate) mod cuda;
mod product;
mod setup;

use anyhow::{Context, Result, ensure};
use spinlane::Device;

use crate::c_api::{self, CLibraryOption};
use crate::harness::{Cases, Common, DeviceOption, Report, name_of, pin, select};
use crate::{format_size, parse_size};
use cases::Case;
use setup::{CopySetup, Direction, Load, MAX_BYTES};

/// The options of `bench blocks`.
#[derive(Debug, clap::Args)]
pub struct Blocks {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    data: DeviceOption,
    #[command(flatten)]
    cases: Cases<Case>,
    /// Copy only in these directions [default: all that suit the device]
    #[arg(long, alias = "direction", value_name = "DIRECTION,...", value_delimiter = ',', ignore_case = true)]
    directions: Vec<Direction>,
    /// The sizes of a piece. With 16 tokens in a block, 4 KiB is Llama 3 70B on eight GPUs, 18 KiB
    /// DeepSeek V3, 32 KiB Llama 3 8B, and 2 MiB all layers of that
    #[arg(long, alias = "size", value_name = "SIZE,...", value_delimiter = ',', value_parser = parse_piece_size)]
    #[arg(default_value = "512,4KiB,18KiB,32KiB,256KiB,2MiB")]
    sizes: Vec<usize>,
    /// How many pieces a copy has, or as many as fit in 256 MiB [default: 8192, and on the host also 512, whose
    /// smaller copies stay in the cache]
    #[arg(long, alias = "count", value_name = "N,...", value_delimiter = ',')]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    counts: Vec<u32>,
    /// The caps on SMs that the case `kernel` tries, besides the engine's own
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "4")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    sms: Vec<u32>,
    #[command(flatten)]
    c_library: CLibraryOption,
}

fn parse_piece_size(text: &str) -> Result<usize> {
    let len = parse_size(text)?;
    ensure!((1..=MAX_BYTES).contains(&len), "sizes go from 1 B to {}", format_size(MAX_BYTES));
    Ok(len)
}

impl Blocks {
    pub(crate) fn run(mut self) -> Result<()> {
        let (cores, device) = (self.common.cores()?, self.data.device);
        let cases = select(&self.cases.asked, device)?;
        let directions = select(&self.directions, device)?;
        if self.counts.is_empty() {
            self.counts = if device == Device::Cpu { vec![512, 8192] } else { vec![8192] };
        }
        let loads = self.loads(&directions);
        let largest = loads.iter().map(Load::bytes).chain([cases::SUBMITTED_BYTES]).max().unwrap_or(0);
        let c_api = if device == Device::Cpu { self.c_library.open()? } else { None };
        let mut setup =
            CopySetup::new(device, c_api, largest, self.common.time).with_context(|| format!("cannot use {device}"))?;
        pin(cores[0])?;
        let mut report = self.common.report()?;
        self.data.describe(&mut report)?;
        if device == Device::Cpu {
            c_api::note_absence(c_api, &mut report)?;
        }
        self.run_cases(&mut setup, &cases, &directions, &loads, &mut report)
    }

    fn loads(&self, directions: &[Direction]) -> Vec<Load> {
        let mut loads = Vec::new();
        for &direction in directions {
            for &piece_bytes in &self.sizes {
                let pieces = |&count: &u32| (count as usize).min(MAX_BYTES / piece_bytes);
                loads.extend(self.counts.iter().map(|count| Load { direction, piece_bytes, pieces: pieces(count) }));
            }
        }
        loads.dedup();
        loads
    }

    fn run_cases(
        &self,
        setup: &mut CopySetup,
        cases: &[Case],
        directions: &[Direction],
        loads: &[Load],
        report: &mut Report,
    ) -> Result<()> {
        for &load in loads {
            cases::throughput(setup, load, cases, &self.sms, report)?;
        }
        report.end_tables()?;
        for &direction in directions {
            if cases.contains(&Case::Latency) {
                cases::latency(setup, direction, report)?;
            }
            if cases.contains(&Case::Submit) {
                cases::submit(setup, direction, report)?;
            }
        }
        if cases.contains(&Case::Product) {
            report.end_tables()?;
            product::run(setup, self.data.device, loads, &self.sms, report)?;
        }
        Ok(())
    }
}
