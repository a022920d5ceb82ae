//! `bench decode`: the tail of a decode step's small call and 4 KiB put, while KV blocks move as fast as they can.
//!
//! The caches lie on `--device`, and the small messages in host memory. Rounds with and without the load alternate.

mod load;
mod steps;

use anyhow::{Context, Result};
use spinlane::Device;

use crate::harness::{Cases, Choice, Common, ControlSocket, DeviceOption, Partner, Report, help_of, name_of, pin};
use crate::relay::Pair;
use load::{LoadedLink, StopOnDrop, ThreadFlags};
use steps::DecodeSteps;

/// In the order in which they run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Case {
    /// A call and a put while blocks are pulled from the other process, on another lane or on the same one
    Pulls,
    /// A call while the same lane copies blocks within its process
    Copies,
}

impl Choice for Case {}

impl Case {
    fn cores_needed(self) -> usize {
        if self == Self::Pulls { 5 } else { 2 }
    }
}

/// The options of `bench decode`.
#[derive(Debug, clap::Args)]
pub struct Decode {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    data: DeviceOption,
    #[command(flatten)]
    cases: Cases<Case>,
}

impl Decode {
    /// Runs the benchmark and prints its results.
    pub fn run(self) -> Result<()> {
        let (cores, device) = (self.common.cores()?, self.data.device);
        let cases = self.cases.on(device)?;
        self.data.open()?;
        let play = |control_socket: &ControlSocket, mut report: Option<&mut Report>| {
            let pair = Pair::new(control_socket, report.is_some(), &cores, self.common.time)?;
            for &case in &cases {
                if let Some(report) = &mut report {
                    report.title(help_of(case))?;
                    report.has_cores(&name_of(case), case.cores_needed(), &cores)?;
                }
                if cores.len() >= case.cores_needed() {
                    let measure = if case == Case::Pulls { pulls } else { copies };
                    measure(&pair, device, report.as_deref_mut())
                        .with_context(|| format!("the case {} failed", name_of(case)))?;
                }
            }
            Ok(())
        };
        if let Some((_, control_socket)) = ControlSocket::to_parent()? {
            return play(&control_socket, None);
        }
        let mut report = self.common.report()?;
        self.data.describe(&mut report)?;
        let partner = Partner::spawn("owner")?;
        play(&partner.control_socket, Some(&mut report))?;
        partner.finish()
    }
}

/// Each process has a thread for the steps and one for the other lane, and the server has the fifth core.
fn pulls(pair: &Pair<'_>, device: Device, report: Option<&mut Report>) -> Result<()> {
    let (loaded, mut other) =
        (LoadedLink::new(pair, device, Case::Pulls)?, LoadedLink::new(pair, device, Case::Pulls)?);
    let (mailbox, flags, other_core) = (steps::ticket_mailbox(pair)?, ThreadFlags::default(), pair.core(1));
    let play = || {
        pin(pair.core(0))?;
        let Some(report) = report else {
            let _server = steps::serve_calls(pair, pair.cores[4])?;
            return steps::get_puts(loaded, &mailbox);
        };
        let mut steps = DecodeSteps::new(pair, loaded, Some(mailbox))?;
        steps.measure(report, "other-lane", pair.time, |_, is_loaded| flags.set_load(is_loaded))?;
        steps.measure(report, "same-lane", pair.time, LoadedLink::set_load)?;
        Ok(steps.finish())
    };
    let _loaded = std::thread::scope(|scope| {
        let (driver, over) = (scope.spawn(|| flags.drive(&mut other, other_core)), StopOnDrop(&flags));
        let played = play();
        drop(over);
        driver.join().expect("the thread does not panic").and(played)
    })?;
    // Neither side may hang up while the other still polls.
    pair.control_socket.swap(&())
}

/// The second process only has the server.
fn copies(pair: &Pair<'_>, device: Device, report: Option<&mut Report>) -> Result<()> {
    let loaded = LoadedLink::new(pair, device, Case::Copies)?;
    let Some(report) = report else {
        let _server = steps::serve_calls(pair, pair.core(0))?;
        return pair.control_socket.recv();
    };
    pin(pair.core(0))?;
    DecodeSteps::new(pair, loaded, None)?.measure(report, "beside-copies", pair.time, LoadedLink::set_load)?;
    pair.control_socket.send(&())
}
