//! `spinlane cache serve`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use spinlane::cache::{Server, ServerConfig};
use spinlane_bench::parse_size;

use super::describe_use;
use crate::commands::daemon::{parse_user, raise_descriptor_limit, stop_signals, with_log};

/// Run the daemon that owns the cache, until SIGTERM or Ctrl-C
#[derive(clap::Args)]
pub struct Serve {
    /// The socket to listen at
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
    /// How much host memory to take, such as 200G
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    capacity: usize,
    /// Keep entries in this folder too, where they outlive every process
    #[arg(long, value_name = "FOLDER", requires = "disk_capacity")]
    disk: Option<PathBuf>,
    /// The most that the folder holds, such as 2T
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true, requires = "disk")]
    disk_capacity: Option<usize>,
    /// Take the memory from this NUMA node, such as that of the GPUs
    #[arg(long, value_name = "N")]
    numa_node: Option<u32>,
    /// Admit this user too, by name or id; it can read and replace every entry
    #[arg(long, value_name = "USER", value_parser = parse_user, value_delimiter = ',')]
    allow_user: Vec<u32>,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        // First, so that the daemon's threads inherit the mask.
        let stop = stop_signals().context("cannot watch for signals")?;
        raise_descriptor_limit();
        let mut config = self.allow_user.into_iter().fold(ServerConfig::new(self.capacity), ServerConfig::allow_user);
        if let Some((folder, capacity_bytes)) = self.disk.zip(self.disk_capacity) {
            config = config.disk(folder, capacity_bytes);
        }
        if let Some(node) = self.numa_node {
            config = config.numa_node(node);
        }
        let server = Server::bind(&self.socket, &config)?;
        with_log(|log| {
            log.print(format_args!("serving at {}: {}", self.socket.display(), describe_use(&server.status())));
            Ok(server.run(stop)?)
        })
    }
}
