//! `spinlane store`.

mod dump;
mod load;
mod ls;
mod serve;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use spinlane::ErrorKind;
use spinlane::store::{self, Client, ClientConfig, Lock, Manifest, Status};

use super::parse_seconds;
use crate::terminal;

#[derive(clap::Subcommand)]
pub enum Command {
    Serve(serve::Serve),
    Load(load::Load),
    #[command(alias = "list")]
    Ls(ls::Ls),
    Dump(dump::Dump),
}

impl Command {
    pub fn run(self) -> Result<()> {
        // Each host allocation and each shard takes a descriptor. Whoever runs out is told so.
        let maximum = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        match self {
            Self::Serve(command) => command.run(),
            Self::Load(command) => command.run(),
            Self::Ls(command) => command.run(),
            Self::Dump(command) => command.run(),
        }
    }
}

/// The options of the commands that take a store's lock.
#[derive(clap::Args)]
struct Target {
    /// The store's socket
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
    /// How long to wait for the store's lock, or for an answer
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = parse_seconds, allow_hyphen_values = true)]
    timeout: Duration,
}

impl Target {
    fn status(&self) -> Result<Status> {
        Ok(store::status_within(&self.socket, self.timeout)?)
    }

    fn connect(&self, lock: Lock) -> Result<Client> {
        match connect(&self.socket, lock, Duration::ZERO) {
            Err(error) if error.kind() == ErrorKind::TimedOut && !self.timeout.is_zero() => {
                terminal::hint(format_args!("waiting for the lock of {}", self.socket.display()));
                Ok(connect(&self.socket, lock, self.timeout)?)
            }
            other => Ok(other?),
        }
    }
}

fn connect(socket: &Path, lock: Lock, timeout: Duration) -> spinlane::Result<Client> {
    Client::connect(socket, &ClientConfig::new().lock(lock).timeout(timeout))
}

fn data_bytes(manifest: &Manifest) -> u64 {
    manifest.tensors().iter().map(|tensor| tensor.len as u64).sum()
}

/// Such as `82 tensors, 336.5 MiB`.
fn summary(manifest: &Manifest) -> String {
    format!("{}, {}", terminal::count(manifest.tensors().len(), "tensor"), terminal::size(data_bytes(manifest)))
}

/// Such as `82 tensors, 336.5 MiB in 0.12 s (2.94 GB/s)`.
fn timed_summary(manifest: &Manifest, elapsed: Duration) -> String {
    format!(
        "{} in {:.2} s ({})",
        summary(manifest),
        elapsed.as_secs_f64(),
        terminal::rate(data_bytes(manifest), elapsed)
    )
}
