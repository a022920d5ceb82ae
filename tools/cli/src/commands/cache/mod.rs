//! `spinlane cache`.

mod clear;
mod ls;
mod serve;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use spinlane::cache::{self, Status, TierStatus};

use super::parse_seconds;
use crate::terminal::size;

#[derive(clap::Subcommand)]
pub enum Command {
    Serve(serve::Serve),
    #[command(alias = "list")]
    Ls(ls::Ls),
    Clear(clear::Clear),
}

impl Command {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Serve(command) => command.run(),
            Self::Ls(command) => command.run(),
            Self::Clear(command) => command.run(),
        }
    }
}

/// The options of the commands that ask a daemon.
#[derive(clap::Args)]
struct Target {
    /// The cache's socket
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
    /// How long to wait for an answer
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = parse_seconds, allow_hyphen_values = true)]
    timeout: Duration,
}

impl Target {
    fn status(&self) -> Result<Status> {
        Ok(cache::status(&self.socket, self.timeout)?)
    }
}

/// Such as `memory 1.5 GiB of 8 GiB, disk 20 GiB of 1 TiB`.
pub(super) fn describe_use(status: &Status) -> String {
    let describe = |(name, tier): (&str, &TierStatus)| {
        format!("{name} {} of {}", size(tier.used_bytes), size(tier.capacity_bytes))
    };
    status.tiers().map(describe).collect::<Vec<_>>().join(", ")
}

/// Such as `97.5%`, or `-` before the first attempt.
pub(super) fn hit_rate(hits: u64, misses: u64) -> String {
    match hits as f64 + misses as f64 {
        0.0 => "-".into(),
        attempts => format!("{:.1}%", 100.0 * hits as f64 / attempts),
    }
}
