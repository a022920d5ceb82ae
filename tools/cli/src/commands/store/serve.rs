//! `spinlane store serve`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use spinlane::Device;
use spinlane::store::{Event, Server, ServerConfig, StoreConfig};
use spinlane_bench::parse_size;

use super::parse_seconds;
use crate::commands::daemon::{parse_user, stop_signals, with_log};
use crate::terminal;

/// Run the daemon that owns the memory, until SIGTERM or Ctrl-C
#[derive(clap::Args)]
pub struct Serve {
    /// The socket to listen at
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
    /// Where the memory lies: cpu or cuda:N
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// The most memory to hand out, such as 64GiB [default: all of the device's]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    capacity: Option<usize>,
    /// The pause before an allocation that found no memory is tried again
    #[arg(long, value_name = "SECONDS", default_value = "0.5", value_parser = parse_seconds, allow_hyphen_values = true)]
    retry_interval: Duration,
    /// How long to keep trying; inf is for ever
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = parse_seconds, allow_hyphen_values = true)]
    retry_timeout: Duration,
    /// Keep the committed layout until the next commit, so that a writer's crash loses nothing
    #[arg(long)]
    keep_last_commit: bool,
    /// Admit this user too, by name or id; it can read and replace everything
    #[arg(long, value_name = "USER", value_parser = parse_user, value_delimiter = ',')]
    allow_user: Vec<u32>,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        // First, so that the driver's threads inherit the mask.
        let stop = stop_signals().context("cannot watch for signals")?;
        let store = StoreConfig::new()
            .device(self.device)
            .capacity_bytes(self.capacity.unwrap_or(usize::MAX))
            .retry_interval(self.retry_interval)
            .retry_timeout(Some(self.retry_timeout));
        let config = ServerConfig::new().store(store).keep_last_commit(self.keep_last_commit);
        let server = Server::bind(&self.socket, &self.allow_user.into_iter().fold(config, ServerConfig::allow_user))?;
        with_log(|log| {
            log.print(format_args!("serving {} memory at {}", self.device, self.socket.display()));
            Ok(server.run(stop, |event| log.print(describe(event)))?)
        })
    }
}

fn describe(event: &Event) -> String {
    match event.kind.as_str() {
        "rw_connected" => "a writer entered".into(),
        "rw_aborted" => "the writer left without committing".into(),
        "allocations_cleared" => format!("cleared {}", terminal::count(event.allocation_count, "allocation")),
        "allocation_oom" => "an allocation found no memory".into(),
        other => other.into(),
    }
}
