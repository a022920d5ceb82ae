//! A store's daemon in a process of its own.

use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use spinlane::Device;
use spinlane::store::{Client, ClientConfig, Lock, Server, ServerConfig, StoreConfig};
use tempfile::TempDir;

use crate::harness::{ControlSocket, Partner, pin};

pub(super) const ROLE: &str = "daemon";

pub(super) struct Daemon {
    pub(super) socket: PathBuf,
    process: Partner,
    _folder: TempDir,
}

impl Daemon {
    pub(super) fn start(core: Option<usize>) -> Result<Self> {
        let folder = tempfile::tempdir().context("cannot make a folder for the store's socket")?;
        let (socket, process) = (folder.path().join("store"), Partner::spawn(ROLE)?);
        process.control_socket.swap::<_, ()>(&(&socket, core))?;
        Ok(Self { socket, process, _folder: folder })
    }

    pub(super) fn connect(&self, lock: Lock) -> Result<Client> {
        Ok(Client::connect(&self.socket, &ClientConfig::new().lock(lock))?)
    }

    /// Its heap and stack, which leaves out the allocations themselves.
    pub(super) fn private_bytes(&self) -> Option<usize> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).ok()?;
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"))?;
        Some(line.trim_end_matches("kB").trim().parse::<usize>().ok()? << 10)
    }
}

/// Runs until the parent hangs up.
pub(super) fn serve(control_socket: &ControlSocket, device: Device) -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let (socket, core): (PathBuf, Option<usize>) = control_socket.recv()?;
    let store = StoreConfig::new().device(device).retry_timeout(Some(std::time::Duration::from_secs(5)));
    let server = Server::bind(socket, &ServerConfig::new().store(store))?;
    core.map(pin).transpose()?;
    control_socket.send(&())?;
    Ok(server.run(std::io::stdin().as_fd(), |_| {})?)
}
