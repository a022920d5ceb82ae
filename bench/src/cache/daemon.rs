//! A cache's daemon in a process of its own.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use spinlane::Device;
use spinlane::cache::{self, Client, ClientConfig, Server, ServerConfig, Status};
use tempfile::TempDir;

use crate::harness::{ControlSocket, Partner};

const TIMEOUT: Duration = Duration::from_secs(120);
const POLL_PERIOD: Duration = Duration::from_millis(10);

/// The socket and the disk tier of one daemon after another.
pub(super) struct Folder {
    sockets: TempDir,
    disk: TempDir,
}

impl Folder {
    pub(super) fn new(parent: &Path) -> Result<Self> {
        let disk = tempfile::tempdir_in(parent)
            .with_context(|| format!("cannot make a folder in {}; choose another --folder", parent.display()))?;
        Ok(Self { sockets: tempfile::tempdir().context("cannot make a folder for the cache's socket")?, disk })
    }

    /// Where a daemon keeps its files.
    pub(super) fn files(&self) -> PathBuf {
        self.disk.path().join("spinlane-cache")
    }
}

pub(super) struct Daemon {
    socket: PathBuf,
    process: Partner,
}

impl Daemon {
    /// Returns once it is ready. Its memory has room for twice `data_bytes`, and its disk for twice that.
    pub(super) fn start(folder: &Folder, data_bytes: usize, has_disk: bool) -> Result<Self> {
        let (socket, process) = (folder.sockets.path().join("cache"), Partner::spawn("daemon")?);
        let capacity_bytes = (2 * data_bytes).max(64 << 20);
        process.control_socket.swap::<_, ()>(&(&socket, capacity_bytes, has_disk.then(|| folder.disk.path())))?;
        Ok(Self { socket, process })
    }

    /// With no device, the client only looks up.
    pub(super) fn connect(&self, device: Option<Device>) -> Result<Client> {
        let client = Client::new(&self.socket, &device.into_iter().fold(ClientConfig::new(), ClientConfig::device))?;
        client.wait_ready(Some(TIMEOUT))?;
        Ok(client)
    }

    pub(super) fn status(&self) -> Result<Status> {
        Ok(cache::status(&self.socket, TIMEOUT)?)
    }

    /// Waits until the disk has `entries`.
    pub(super) fn await_disk(&self, entries: usize) -> Result<()> {
        loop {
            let disk = self.status()?.disk.context("the cache has no disk tier")?;
            if disk.unwritten == 0 {
                ensure!(disk.entries == entries as u64, "the disk took {} of {entries} entries", disk.entries);
                return Ok(());
            }
            std::thread::sleep(POLL_PERIOD);
        }
    }

    pub(super) fn stop(self) -> Result<()> {
        self.process.finish()
    }
}

/// Runs until the parent hangs up.
pub(super) fn serve(control_socket: &ControlSocket) -> Result<()> {
    let (socket, capacity_bytes, disk): (PathBuf, usize, Option<PathBuf>) = control_socket.recv()?;
    let config =
        disk.into_iter().fold(ServerConfig::new(capacity_bytes), |config, disk| config.disk(disk, 2 * capacity_bytes));
    let server = Server::bind(socket, &config)?;
    control_socket.send(&())?;
    Ok(server.run(std::io::stdin().as_fd())?)
}
