//! `spinlane check`.
//!
//! Two sides meet, tell each other what they have, and go through the same cases in step. One listens and the other
//! connects; otherwise they are alike, and each can write the whole report.
//!
//! | File | Is about |
//! |---|---|
//! | `address.rs`, `side.rs`, `meeting.rs` | Where the sides meet, what each sets up beforehand, and how they connect |
//! | `link.rs`, `profile.rs` | What they say to each other |
//! | `cases.rs`, `pair.rs` | What is checked, when it is skipped, and the loop over it |
//! | `relay.rs`, `rpc.rs`, `memory.rs` | One case, and its bytes |
//! | `report.rs` | The table and the file |

mod address;
mod cases;
mod link;
mod meeting;
mod memory;
mod pair;
mod profile;
mod relay;
mod report;
mod rpc;
mod side;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use spinlane::Device;
use spinlane_bench::harness::{ControlSocket, DEVICES_VARIABLE, Partner};

use super::doctor;
use crate::terminal::warn;
use crate::transfer::{Network, TOKEN_VARIABLE};
use crate::unique_name;
use address::Address;
use cases::GROUPS;
use report::Report;
use side::{Settings, Side};

const REPORT_FILE: &str = "spinlane-check.txt";
const PEER_TIMEOUT: Duration = Duration::from_secs(5);
/// Starting CUDA and NIXL takes seconds on a machine with many devices.
const START_TIMEOUT: Duration = Duration::from_secs(60);
const LAST_WORDS_TIMEOUT: Duration = Duration::from_millis(500);

/// Check the bytes and the speed of every path between two processes, GPUs or hosts, and write a report
///
/// At a network address both sides need the same token. Besides PORT, UCX listens on free ports of every device that
/// UCX_NET_DEVICES allows, and the side with --listen serves rpc echoes, which have no token, on a free port of HOST.
///
/// At any address, --peer-timeout limits one transfer, and the other side may be silent for twice as long.
#[derive(clap::Args)]
pub struct Check {
    /// Where the two sides meet: nixl://HOST:PORT, shm://NAME or shm:///PATH [default: start a second process here]
    address: Option<String>,
    /// Wait at ADDRESS for the other side, rather than connect to it
    #[arg(long, requires = "address")]
    listen: bool,
    /// The GPU to check besides host memory, for a second process too: cuda:N, or cpu for none
    /// [default: the first, and for a second process the second]
    #[arg(long)]
    device: Option<Device>,
    /// The report to write [default: spinlane-check.txt, or none with --listen]
    #[arg(long, short, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    network: Network,
}

impl Check {
    pub fn run(self) -> Result<()> {
        if let Some((address, parent)) = ControlSocket::to_parent()? {
            return self.run_second_process(&address, &parent);
        }
        let address = self.address.clone().unwrap_or_else(|| format!("shm://{}", unique_name()));
        let settings = self.settings(&address, self.listen || self.address.is_none(), 0)?;
        let path = self.out.as_deref().or((!self.listen).then_some(Path::new(REPORT_FILE)));
        let mut report = Report::new(path)?.also_on_stdout();
        let result = self.check(settings, &mut report);
        report.finish(result)
    }

    fn check(&self, settings: Settings, report: &mut Report) -> Result<()> {
        let findings = profile::findings(doctor::findings(settings.device)?);
        report.findings("This side", &findings)?;
        let side = Side::open(settings, findings)?;
        let address = side.address()?;
        if self.listen {
            if side.settings.address.shm_place().is_none() {
                warn("UCX and rpc listen on free ports too, so let the other host reach those");
            }
            warn(format_args!("waiting for the other side, which runs: spinlane check {address}"));
        }
        let second_process = self.address.is_none().then(|| start_second_process(&address)).transpose()?;
        let result = side.meet(second_process.is_none()).and_then(|pair| pair.run(GROUPS, report));
        result.map_err(|error| match second_process.as_ref().and_then(last_words) {
            Some(cause) => anyhow!("{error:#}. The second process said: {cause}"),
            None => error,
        })
    }

    /// The first process has the same results and the same machine, and reports them.
    fn run_second_process(&self, address: &str, parent: &ControlSocket) -> Result<()> {
        let side = Side::open(self.settings(address, false, 1)?, Vec::new())?;
        parent.send(&())?;
        if let Err(error) = side.meet(false).and_then(|pair| pair.run(GROUPS, &mut Report::default())) {
            // This fails only if the first process has ended, and nobody is left to tell.
            let _ = parent.send(&format!("{error:#}"));
        }
        Ok(())
    }

    /// Without `--device`, it takes the GPU `usual_ordinal`, or the last if there are too few.
    fn settings(&self, address: &str, is_listener: bool, usual_ordinal: usize) -> Result<Settings> {
        let (address, mut nixl) = (Address::parse(address)?, self.network.nixl()?);
        ensure!(
            address.shm_place().is_some() || self.network.has_token(),
            "a peer over NIXL can write this process's memory, so give both sides the same secret: \
             set {TOKEN_VARIABLE}, or use --token-file"
        );
        let is_ucx = self.network.backend.as_ref().is_none_or(|name| name.trim().eq_ignore_ascii_case("UCX"));
        if address.stays_on_this_host() && is_ucx && !self.network.sets(DEVICES_VARIABLE) {
            nixl = nixl.parameter(DEVICES_VARIABLE, "lo");
        }
        let device = self.device.unwrap_or_else(|| {
            let gpus = spinlane::gpus().unwrap_or_default();
            gpus.get(usual_ordinal).or(gpus.last()).map_or(Device::Cpu, |gpu| Device::Cuda(gpu.ordinal))
        });
        let timeout = self.network.peer_timeout.unwrap_or(PEER_TIMEOUT);
        ensure!(timeout >= Duration::from_secs(1), "--peer-timeout must be at least 1s");
        Ok(Settings { address, is_listener, device, nixl, timeout })
    }
}

/// Runs this program again with the same options, and returns when that is ready to connect. It ends with this one.
fn start_second_process(address: &str) -> Result<Partner> {
    let partner = Partner::spawn(address)?;
    partner.control_socket.set_timeout(START_TIMEOUT)?;
    // It has said why on the standard error.
    partner.control_socket.recv::<()>().ok().context("the second process did not start")?;
    Ok(partner)
}

/// Why the second process has ended, unless it is stopped or was killed.
fn last_words(second_process: &Partner) -> Option<String> {
    second_process.control_socket.set_timeout(LAST_WORDS_TIMEOUT).ok()?;
    second_process.control_socket.recv().ok()
}
