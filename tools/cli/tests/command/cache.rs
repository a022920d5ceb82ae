//! `spinlane cache`, and what `top` and `metrics` show of it.

use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;
use spinlane::cache;
use spinlane_tests::{PATIENCE, eventually};
use tempfile::TempDir;

use crate::running::{Running, Start, spinlane};

/// A folder for a cache's socket and its disk tier.
struct CacheFolder {
    socket: PathBuf,
    folder: TempDir,
}

impl CacheFolder {
    fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("spinlane é ").tempdir().unwrap();
        Self { socket: folder.path().join("my cache"), folder }
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = spinlane(&["cache"]);
        command.args(arguments).arg("--socket").arg(&self.socket).current_dir(&self.folder);
        command
    }

    fn serve(&self, options: &[&str]) -> Running {
        let daemon = self.command(&["serve"]).args(options).start();
        eventually("the daemon answers", || cache::status(&self.socket, PATIENCE).is_ok());
        daemon
    }

    fn listing(&self) -> Value {
        serde_json::from_str(&self.command(&["ls", "--json"]).start().succeeds()).unwrap()
    }
}

#[test]
fn a_daemon_says_what_it_serves_and_leaves_no_socket() {
    let folder = CacheFolder::new();
    let daemon = folder.serve(&["--capacity", "1.5Mi"]);
    assert_eq!(folder.listing()["memory"]["capacity_bytes"], 3 << 19);
    daemon.signal(Signal::TERM);
    assert!(daemon.succeeds().ends_with("my cache: memory 0 B of 1.5 MiB\n"));
    assert!(!folder.socket.exists());
}

#[test]
fn bad_commands_name_their_cause() {
    let folder = CacheFolder::new();
    let fails_with = |arguments: &[&str], cause| folder.command(arguments).start().fails_with(cause);
    fails_with(&["ls"], "no cache listens");
    fails_with(&["serve", "--capacity", "15T"], "cgroup");
    fails_with(&["serve", "--capacity", "1"], "capacity");
    fails_with(&["serve", "--capacity", "1M", "--numa-node", "999"], "NUMA node");
    let daemon = folder.serve(&["--capacity", "1M"]);
    fails_with(&["serve", "--capacity", "1M"], "my cache");
    fails_with(&["clear"], "--all");
    fails_with(&["clear", "misspelt"], "no namespace \"misspelt\"");
    daemon.signal(Signal::STOP);
    fails_with(&["ls", "--timeout", "50ms"], "silent");
}
