//! The daemon and the clients of a run, and the folder that they share.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use spinlane::Device;
use tempfile::TempDir;

use super::super::peers::{PeerProcess, this_program};
use super::{ClientRole, DISK_BYTES, LOADED, MEMORY_BYTES, SOCKET};

const DAEMON_LOG: &str = "daemon.log";
/// For the headers of the disk's files.
const DISK_ALLOWANCE_BYTES: u64 = 4096;

pub(super) struct ProcessStarter {
    pub(super) folder: TempDir,
    pub(super) device: Device,
}

impl ProcessStarter {
    pub(super) fn new(device: Device) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("spinlane-").permissions(Permissions::from_mode(0o700)).tempdir();
        let folder = folder.context("cannot create a temporary folder")?;
        let starter = Self { folder, device };
        File::create(starter.folder.path().join(LOADED))?;
        Ok(starter)
    }

    pub(super) fn socket(&self) -> PathBuf {
        self.folder.path().join(SOCKET)
    }

    /// No daemon may be running, so this is also the moment to measure the disk's files.
    pub(super) fn start_daemon(&self) -> Result<PeerProcess> {
        let disk_bytes = self.disk_bytes()?;
        ensure!(disk_bytes <= DISK_BYTES + DISK_ALLOWANCE_BYTES, "the disk's files have grown to {disk_bytes} bytes");
        let mut command = this_program()?;
        command.args(["cache", "serve", "--capacity", &MEMORY_BYTES.to_string(), "--socket"]).arg(self.socket());
        command.args(["--disk-capacity", &DISK_BYTES.to_string(), "--disk"]).arg(self.folder.path());
        PeerProcess::start(command.stdout(Stdio::null()).stderr(File::create(self.folder.path().join(DAEMON_LOG))?))
    }

    pub(super) fn start_client(&self, role: ClientRole, seed: u64) -> Result<PeerProcess> {
        let (mut command, arguments) = (this_program()?, serde_json::to_string(&(self.folder.path(), role))?);
        command.args(["soak", "--cache", "--join", &arguments, "--device", &self.device.to_string()]);
        PeerProcess::start(command.args(["--seed", &seed.to_string()]))
    }

    /// The length of a file to which clients add a byte for each thing that they count.
    pub(super) fn count(&self, file: &str) -> Result<u64> {
        Ok(fs::metadata(self.folder.path().join(file))?.len())
    }

    pub(super) fn disk_bytes(&self) -> Result<u64> {
        let files = fs::read_dir(self.folder.path().join("spinlane-cache")).into_iter().flatten();
        files.map(|file| Ok(file?.metadata()?.len())).sum()
    }

    pub(super) fn last_daemon_log(&self) -> String {
        fs::read_to_string(self.folder.path().join(DAEMON_LOG)).unwrap_or_default()
    }
}
