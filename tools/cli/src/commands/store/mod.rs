//! `spinlane store`.

mod dump;
mod load;
mod ls;
mod serve;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use spinlane::ErrorKind;
use spinlane::store::{self, Client, ClientConfig, Lock, Manifest, Status};

use super::daemon::raise_descriptor_limit;
use super::parse_seconds;
use crate::terminal;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_PERIOD: Duration = Duration::from_millis(20);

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
        // Each host allocation and each shard takes a descriptor.
        raise_descriptor_limit();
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
    /// How long to wait for the store's lock or an answer, and if given, for a daemon that starts late [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, allow_hyphen_values = true)]
    timeout: Option<Duration>,
}

impl Target {
    fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }

    /// It waits for a daemon only if asked to, so that a mistyped path fails at once.
    fn status(&self) -> Result<Status> {
        let (start, patience) = (Instant::now(), self.timeout.unwrap_or_default());
        let mut hint = Some(format!("waiting for a store at {}", self.socket.display()));
        loop {
            match store::status_within(&self.socket, self.timeout()) {
                Err(error) if error.kind() == ErrorKind::Unreachable && start.elapsed() < patience => {
                    hint.take().into_iter().for_each(terminal::hint);
                    std::thread::sleep(CONNECT_PERIOD);
                }
                other => return Ok(other?),
            }
        }
    }

    fn connect(&self, lock: Lock) -> Result<Client> {
        match connect(&self.socket, lock, Duration::ZERO) {
            Err(error) if error.kind() == ErrorKind::TimedOut && !self.timeout().is_zero() => {
                terminal::hint(format_args!("waiting for the lock of {}", self.socket.display()));
                Ok(connect(&self.socket, lock, self.timeout())?)
            }
            other => Ok(other?),
        }
    }
}

fn connect(socket: &Path, lock: Lock, timeout: Duration) -> spinlane::Result<Client> {
    Client::connect(socket, &ClientConfig::new().lock(lock).timeout(timeout).accept_views(true))
}

/// What the tensors take in the store, where those that overlap count once.
fn data_bytes(manifest: &Manifest) -> u64 {
    let mut places: Vec<_> = manifest.tensors().iter().collect();
    places.sort_by_key(|tensor| (tensor.allocation, tensor.offset));
    let add = |(total, covered): (usize, (usize, usize)), tensor: &&store::Tensor| {
        let (start, end) = ((tensor.allocation, tensor.offset), (tensor.allocation, tensor.offset + tensor.len));
        (total + end.1.saturating_sub(start.max(covered).1), covered.max(end))
    };
    places.iter().fold((0, (0, 0)), add).0 as u64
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
