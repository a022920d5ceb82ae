//! `bench relay`: the same-host relay between two pinned processes.
//!
//! A round trip is copy in, copy out, and the completion seen by the sender. Every contender of a
//! case has the same cores and the same source and destination.

mod cases;
pub(crate) mod floor;
pub(crate) mod forms;
pub(crate) mod gpu;
pub(crate) mod pair;
pub(crate) mod payload;
mod stream;
pub(crate) mod usage;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use spinlane::{Buffer, Device, Engine};

use crate::harness::{Common, ControlSocket, Partner, Report, name_of, pin};
use crate::{format_size, parse_size};
use cases::Case;
pub use pair::{Carrier, Pair, Rival};
pub use payload::Payload;

const MAX_BYTES: usize = 1 << 30;

/// The options of `bench relay`.
#[derive(Debug, clap::Args)]
pub struct Relay {
    #[command(flatten)]
    common: Common,
    /// Where the tensors lie: cpu or cuda:N
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// Run only these cases [default: all that suit the device]
    #[arg(long, alias = "case", value_name = "CASE,...", value_delimiter = ',', ignore_case = true)]
    cases: Vec<Case>,
    /// The message sizes of `copy` and `busy`, from 16 B to 1 GiB
    #[arg(long, alias = "size", value_name = "SIZE,...", value_delimiter = ',', value_parser = parse_message_size)]
    #[arg(default_value = "64,4KiB,64KiB,1MiB,16MiB")]
    sizes: Vec<usize>,
}

pub(crate) fn parse_message_size(text: &str) -> Result<usize> {
    let (len, limits) = (parse_size(text)?, payload::MIN_BYTES..=MAX_BYTES);
    ensure!(limits.contains(&len), "sizes go from {} to {}", format_size(*limits.start()), format_size(MAX_BYTES));
    Ok(len)
}

impl Relay {
    /// Runs the benchmark and prints its results.
    pub fn run(self, rival: Option<Rival>) -> Result<()> {
        let cores = self.common.cores()?;
        if let Some(&case) = self.cases.iter().find(|case| !case.runs_on(self.device)) {
            bail!("the case {} does not run on {}; change --device", name_of(case), self.device);
        }
        // Now, so that a bad device is reported once, and the driver's threads are not pinned.
        Buffer::zeroed(self.device, 1).with_context(|| format!("cannot use {}", self.device))?;
        if let Some((_, control_socket)) = ControlSocket::to_parent()? {
            return self.run_cases(&control_socket, &cores, rival, None);
        }
        let mut report = self.common.report()?;
        if let Device::Cuda(ordinal) = self.device {
            let gpu = spinlane::gpus()?.into_iter().find(|gpu| gpu.ordinal == ordinal);
            report.note(format_args!("{}: {}", self.device, gpu.map(|gpu| gpu.name).unwrap_or_default()))?;
        }
        if let [sender, receiver, ..] = cores[..] {
            report.note(format_args!("Round trips from core {sender} to core {receiver}, with the bytes checked"))?;
        }
        let receiver = Partner::spawn("receiver")?;
        self.run_cases(&receiver.control_socket, &cores, rival, Some(&mut report))?;
        receiver.finish()
    }

    /// The sender is the process that has the report.
    fn run_cases(
        &self,
        control_socket: &ControlSocket,
        cores: &[usize],
        rival: Option<Rival>,
        mut report: Option<&mut Report>,
    ) -> Result<()> {
        let pair =
            Pair { control_socket, is_sender: report.is_some(), engine: Engine::new()?, cores, time: self.common.time };
        if let Device::Cuda(ordinal) = self.device {
            gpu::enter(ordinal)?;
        }
        let is_wanted =
            |case: &&Case| case.runs_on(self.device) && (self.cases.is_empty() || self.cases.contains(case));
        for &case in Case::value_variants().iter().filter(is_wanted) {
            let has_cores = match &mut report {
                Some(report) => report.has_cores(&name_of(case), case.cores_needed(), cores)?,
                None => cores.len() >= case.cores_needed(),
            };
            if has_cores {
                pin(pair.core(0))?;
                let mut print = |row| report.as_mut().map_or(Ok(()), |report| report.row(&row));
                case.run(&pair, self.device, &self.sizes, rival, &mut print)
                    .with_context(|| format!("the case {} failed", name_of(case)))?;
            }
        }
        Ok(())
    }
}
