//! Options that several benchmarks have, to be flattened into their own.

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use spinlane::{Buffer, Device};

use super::Report;

/// The option `--device`.
#[derive(Clone, Copy, Debug, clap::Args)]
pub(crate) struct DeviceOption {
    /// Where the data lies: cpu or cuda:N
    #[arg(long, default_value = "cpu")]
    pub(crate) device: Device,
}

impl DeviceOption {
    /// Makes the CUDA context. Call it before pinning, since the driver's threads would inherit the core, and before
    /// starting another process, so that a bad device is reported once.
    pub(crate) fn open(self) -> Result<()> {
        Buffer::zeroed(self.device, 1).with_context(|| format!("cannot use {}", self.device)).map(drop)
    }

    /// Names the GPU in the report. It makes no CUDA context.
    pub(crate) fn describe(self, report: &mut Report) -> Result<()> {
        let Device::Cuda(ordinal) = self.device else { return Ok(()) };
        let gpus = spinlane::gpus().with_context(|| format!("cannot use {}", self.device))?;
        let gpu = gpus.into_iter().find(|gpu| gpu.ordinal == ordinal);
        let gpu = gpu.with_context(|| format!("cannot use {}: there is no such GPU", self.device))?;
        report.note(format_args!("{}: {}", self.device, gpu.name))
    }
}

/// A case, or another thing that a benchmark does for each of a list.
pub(crate) trait Choice: ValueEnum + Copy + PartialEq + Send + Sync + 'static {
    fn suits(self, _device: Device) -> bool {
        true
    }
}

/// The option `--cases`.
#[derive(Debug, clap::Args)]
pub(crate) struct Cases<C: Choice> {
    /// Run only these cases [default: all that suit the other options]
    #[arg(long = "cases", alias = "case", value_name = "CASE,...", value_delimiter = ',', ignore_case = true)]
    pub(crate) asked: Vec<C>,
}

impl<C: Choice> Cases<C> {
    /// Those to run, in the order of their type.
    pub(crate) fn on(&self, device: Device) -> Result<Vec<C>> {
        let selected = select(&self.asked, device)?;
        Ok(C::value_variants().iter().copied().filter(|case| selected.contains(case)).collect())
    }
}

/// Those that were asked for, or else all that suit the device.
pub(crate) fn select<C: Choice>(asked: &[C], device: Device) -> Result<Vec<C>> {
    if let Some(&choice) = asked.iter().find(|choice| !choice.suits(device)) {
        bail!("{} does not run on {device}; change --device", name_of(choice));
    }
    let listed = if asked.is_empty() { C::value_variants() } else { asked };
    Ok(listed.iter().copied().filter(|choice| choice.suits(device)).collect())
}

/// How a case, or another value of an option, is written on the command line.
pub fn name_of(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

/// What `--help` says of it.
pub(crate) fn help_of(value: impl ValueEnum) -> String {
    value.to_possible_value().and_then(|value| value.get_help().map(ToString::to_string)).unwrap_or_default()
}
