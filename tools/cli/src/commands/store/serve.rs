//! `spinlane store serve`.

use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use spinlane::Device;
use spinlane::bindings::{LineLog, numbered_socket};
use spinlane::store::{Event, Server, ServerConfig, StoreConfig};
use spinlane_bench::parse_size;

use super::parse_seconds;
use crate::commands::daemon::{parse_user, stop_signals, with_log};
use crate::terminal;

/// Run the daemon that owns the memory, until SIGTERM or Ctrl-C
#[derive(clap::Args)]
pub struct Serve {
    /// The socket to listen at. Each device after the first has its own: PATH.1, PATH.2 and so on
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
    /// Where the memory lies: cpu, cuda:N, several with commas between, or all for every GPU
    #[arg(long, default_value = "cpu", value_parser = parse_device, value_delimiter = ',')]
    device: Vec<DeviceChoice>,
    /// The most memory to hand out on each device, such as 64GiB [default: all of the device's]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    capacity: Option<usize>,
    /// The pause before an allocation that found no memory is tried again
    #[arg(long, value_name = "SECONDS", default_value = "0.5", value_parser = parse_seconds, allow_hyphen_values = true)]
    retry_interval: Duration,
    /// How long to keep trying; inf is for ever
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = parse_seconds, allow_hyphen_values = true)]
    retry_timeout: Duration,
    /// Keep the committed layout until the next commit, so that readers go on while a writer builds or crashes
    #[arg(long)]
    keep_last_commit: bool,
    /// Admit this user too, by name or id; it can read and replace everything
    #[arg(long, value_name = "USER", value_parser = parse_user, value_delimiter = ',')]
    allow_user: Vec<u32>,
}

#[derive(Clone, Copy)]
enum DeviceChoice {
    One(Device),
    AllGpus,
}

fn parse_device(text: &str) -> spinlane::Result<DeviceChoice> {
    match text.trim().to_ascii_lowercase().as_str() {
        "all" | "cuda:all" => Ok(DeviceChoice::AllGpus),
        _ => text.parse().map(DeviceChoice::One),
    }
}

/// One device's daemon, which shares nothing with the others.
struct DeviceServer {
    device: Device,
    socket: PathBuf,
    server: Server,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        // First, so that the driver's threads inherit the mask.
        let signals = stop_signals().context("cannot watch for signals")?;
        // The first socket is opened last, so a client that finds it finds them all.
        let numbered = self.devices()?.into_iter().enumerate().rev();
        let mut servers = numbered.map(|(position, device)| self.bind(position, device)).collect::<Result<Vec<_>>>()?;
        servers.reverse();
        with_log(|log| {
            for DeviceServer { device, socket, .. } in &servers {
                log.print(format_args!("serving {device} memory at {}", socket.display()));
            }
            match <[_; 1]>::try_from(servers) {
                Ok([only]) => Ok(only.server.run(signals, |event| log.print(describe(event)))?),
                Err(servers) => run_together(servers, &signals, log),
            }
        })
    }

    fn devices(&self) -> Result<Vec<Device>> {
        let mut devices = Vec::new();
        for &choice in &self.device {
            match choice {
                DeviceChoice::One(device) => devices.push(device),
                DeviceChoice::AllGpus => {
                    let gpus = spinlane::gpus().context("`--device all` needs a GPU")?;
                    ensure!(!gpus.is_empty(), "`--device all` needs a GPU; check CUDA_VISIBLE_DEVICES");
                    devices.extend(gpus.iter().map(|gpu| Device::Cuda(gpu.ordinal)));
                }
            }
        }
        Ok(devices)
    }

    fn bind(&self, position: usize, device: Device) -> Result<DeviceServer> {
        let store = StoreConfig::new()
            .device(device)
            .capacity_bytes(self.capacity.unwrap_or(usize::MAX))
            .retry_interval(self.retry_interval)
            .retry_timeout(Some(self.retry_timeout));
        let config = ServerConfig::new().store(store).keep_last_commit(self.keep_last_commit);
        let config = self.allow_user.iter().copied().fold(config, ServerConfig::allow_user);
        let socket = numbered_socket(&self.socket, position);
        Ok(DeviceServer { device, server: Server::bind(&socket, &config)?, socket })
    }
}

/// Gives each a thread, so that the ranks of a model load side by side. If one ends, all do.
fn run_together(servers: Vec<DeviceServer>, signals: &OwnedFd, log: &LineLog) -> Result<()> {
    /// Makes the other end readable when it is dropped, by a panic too.
    struct StopAll<'a>(&'a UnixStream);

    impl Drop for StopAll<'_> {
        fn drop(&mut self) {
            // It fails only if it has been done.
            let _ = self.0.shutdown(Shutdown::Write);
        }
    }

    let (stop, stopped) = &UnixStream::pair()?;
    std::thread::scope(|scope| {
        let stop_all = StopAll(stop);
        let start = |DeviceServer { socket, server, .. }| {
            std::thread::Builder::new().name("spinlane-store".into()).spawn_scoped(scope, move || {
                let _stop_all = StopAll(stop);
                let observe = |event: &Event| log.print(format_args!("{}: {}", socket.display(), describe(event)));
                server.run(stopped, observe).with_context(|| format!("cannot serve {}", socket.display()))
            })
        };
        let threads = servers.into_iter().map(start).collect::<Result<Vec<_>, _>>().context("cannot start a thread")?;
        let mut watched = [PollFd::new(signals, PollFlags::IN), PollFd::new(stopped, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
        drop(stop_all);
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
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
