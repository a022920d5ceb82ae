//! `bench relay`: the same-host relay between two pinned processes.
//!
//! A message is copied in and out, and its acknowledgement is the completion that the sender sees. Every contender of a
//! case has the same cores and the same source and destination.

mod cases;
mod copies;
pub(crate) mod floor;
mod forms;
pub(crate) mod gpu;
pub(crate) mod link;
pub(crate) mod pair;
pub(crate) mod payload;
pub(crate) mod ping_pong;
mod rival;
pub(crate) mod slot;
mod stream;
pub(crate) mod usage;

use anyhow::{Context, Result, ensure};
use spinlane::Device;

use crate::blocks::cuda;
use crate::c_api::{self, CLibraryOption};
use crate::harness::{Cases, Common, ControlSocket, DeviceOption, Partner, Report, help_of, name_of, pin};
use crate::{format_size, parse_size};
use cases::{Case, Run};
pub use copies::Copies;
pub use pair::Pair;
pub use payload::Payload;
pub use ping_pong::Duplex;
pub use rival::Rival;

const MAX_BYTES: usize = 1 << 30;

/// The options of `bench relay`.
#[derive(Debug, clap::Args)]
pub struct Relay {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    data: DeviceOption,
    #[command(flatten)]
    cases: Cases<Case>,
    /// The message sizes of `copy`, `busy` and the ping-pongs, from 16 B to 1 GiB
    #[arg(long, alias = "size", value_name = "SIZE,...", value_delimiter = ',', value_parser = parse_message_size)]
    #[arg(default_value = "64,4KiB,64KiB,1MiB,16MiB")]
    sizes: Vec<usize>,
    #[command(flatten)]
    c_library: CLibraryOption,
}

pub(crate) fn parse_message_size(text: &str) -> Result<usize> {
    let (len, limits) = (parse_size(text)?, payload::MIN_BYTES..=MAX_BYTES);
    ensure!(limits.contains(&len), "sizes go from {} to {}", format_size(*limits.start()), format_size(MAX_BYTES));
    Ok(len)
}

impl Relay {
    /// Runs the benchmark and prints its results.
    pub fn run(self, rival: Option<Rival>) -> Result<()> {
        let (cores, device) = (self.common.cores()?, self.data.device);
        let (cases, is_on_host) = (self.cases.on(device)?, device == Device::Cpu);
        self.data.open()?;
        let (c_api, rival) = if is_on_host { (self.c_library.open()?, rival) } else { (None, None) };
        // The sender is the process that has the report.
        let play = |control_socket: &ControlSocket, mut report: Option<&mut Report>| {
            let pair = Pair::new(control_socket, report.is_some(), &cores, self.common.time)?;
            let run = Run { pair, device, c_api, rival };
            if let Device::Cuda(ordinal) = device {
                cuda::enter(ordinal)?;
            }
            cases.iter().try_for_each(|&case| self.run_case(&run, case, report.as_deref_mut()))
        };
        if let Some((_, control_socket)) = ControlSocket::to_parent()? {
            return play(&control_socket, None);
        }
        let mut report = self.common.report()?;
        self.data.describe(&mut report)?;
        if let [sender, receiver, ..] = cores[..] {
            report.note(format_args!("From core {sender} to core {receiver}, with the bytes checked"))?;
        }
        if is_on_host {
            c_api::note_absence(c_api, &mut report)?;
        }
        let receiver = Partner::spawn("receiver")?;
        play(&receiver.control_socket, Some(&mut report))?;
        receiver.finish()
    }

    fn run_case(&self, run: &Run<'_>, case: Case, mut report: Option<&mut Report>) -> Result<()> {
        if let Some(report) = &mut report {
            report.title(help_of(case))?;
            report.has_cores(&name_of(case), case.cores_needed(), run.pair.cores)?;
        }
        if run.pair.cores.len() < case.cores_needed() {
            return Ok(());
        }
        pin(run.pair.core(0))?;
        run.measure(case, &self.sizes, |row| report.as_mut().map_or(Ok(()), |report| report.row(&row)))
            .with_context(|| format!("the case {} failed", name_of(case)))
    }
}
