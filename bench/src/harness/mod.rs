//! What the benchmarks share. Like the rest of this crate, it promises no stable API.
//!
//! ```no_run
//! use spinlane_bench::harness::{Common, ControlSocket, Partner, Row, alternate, pin};
//!
//! fn run(common: &Common) -> anyhow::Result<()> {
//!     let cores = common.cores()?;
//!     // The second process has the same arguments, so it comes here too.
//!     if let Some((_role, control_socket)) = ControlSocket::to_parent()? {
//!         pin(cores[1])?;
//!         while let Some(number) = control_socket.recv::<Option<u32>>()? {
//!             control_socket.send(&number)?;
//!         }
//!         return Ok(());
//!     }
//!     let mut report = common.report()?;
//!     if !report.has_cores("echo", 2, &cores)? {
//!         return Ok(());
//!     }
//!     let partner = Partner::spawn("echo")?;
//!     pin(cores[0])?;
//!     let timings = alternate(common.time, 2, |_contender, count, samples| {
//!         samples.time_each(count, |_| partner.control_socket.swap::<_, u32>(&Some(7)).map(drop))
//!     })?;
//!     report.row(&Row::new("echo", 4, timings[0]).floor(timings[1]))?;
//!     partner.control_socket.send(&None::<u32>)?;
//!     partner.finish()
//! }
//! ```

mod chart;
mod contenders;
mod cores;
mod library;
mod loopback;
mod machine;
mod options;
mod process;
mod report;
mod rounds;
mod row;
mod table;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

pub(crate) use contenders::{Contenders, Results};
pub use cores::{choose_cores, pin, poll_until, spin_until};
pub(crate) use library::Library;
pub use loopback::{DEVICES_VARIABLE, local_nixl, ucx_devices};
pub use machine::describe as describe_machine;
pub use options::name_of;
pub(crate) use options::{Cases, Choice, DeviceOption, help_of, select};
pub use process::{ControlSocket, Partner};
pub use report::Report;
pub use rounds::{Samples, Timing, alternate};
pub use row::Row;
pub use table::time as format_time;

/// Of every call that is timed.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_SECONDS: f64 = 60.0;

/// The options of every benchmark, to be flattened into its own.
#[derive(Clone, Debug, clap::Args)]
pub struct Common {
    /// Print one JSON object a line, and everything else on standard error
    #[arg(long)]
    pub json: bool,
    /// Also draw the results in this file: time against size, for each case
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Run on these cores, in this order [default: a physical core for each thread]
    #[arg(long, value_name = "N,N,...", value_delimiter = ',')]
    cores: Vec<usize>,
    /// How long to measure each figure, at most 60
    #[arg(long = "seconds", value_name = "SECONDS", default_value = "0.3", value_parser = parse_case_time)]
    pub time: Duration,
}

impl Common {
    /// The cores for spinning threads, best first. Every process of a run gets the same list.
    pub fn cores(&self) -> Result<Vec<usize>> {
        choose_cores(&self.cores)
    }

    /// Starts the output, with a description of the machine.
    pub fn report(&self) -> Result<Report> {
        Report::start(self.json, self.svg.clone(), machine::describe())
    }
}

/// The options of a call that is timed. They have a timeout, since a program's should.
pub fn timed_options() -> spinlane::Options {
    spinlane::Options::new().timeout(TIMEOUT)
}

fn parse_case_time(text: &str) -> Result<Duration> {
    let time = crate::parse_seconds(text).ok().filter(|time| !time.is_zero() && time.as_secs_f64() <= MAX_SECONDS);
    time.with_context(|| format!("write a time above 0 and up to {MAX_SECONDS} s, such as 0.3 or 500ms"))
}
