//! `spinlane store`.

mod bench;
mod folders;
mod models;
mod serve;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use spinlane::store::{self, Client, ClientConfig, Lock};
use spinlane_tests::{PATIENCE, eventually};
use tempfile::TempDir;

use crate::running::{Running, Start, spinlane};

/// A folder for a store's socket, and for files.
struct Site {
    socket: PathBuf,
    folder: TempDir,
}

impl Site {
    fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("spinlane é ").tempdir().unwrap();
        Self { socket: folder.path().join("my store"), folder }
    }

    /// The path of a file, whose folder then exists.
    fn file(&self, name: &str) -> PathBuf {
        let path = self.folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = spinlane(&["store"]);
        command.args(arguments).arg("--socket").arg(&self.socket);
        command
    }

    fn serve(&self, options: &[&str]) -> Running {
        let daemon = self.command(&["serve"]).args(options).start();
        eventually("the daemon answers", || store::status(&self.socket).is_ok());
        daemon
    }

    fn load(&self, model: &Path) -> Running {
        self.command(&["load"]).arg(model).start()
    }

    fn dump(&self, out: &Path) -> Running {
        self.command(&["dump"]).arg("--out").arg(out).start()
    }

    fn listing(&self) -> Value {
        serde_json::from_str(&self.command(&["ls", "--json"]).start().succeeds()).unwrap()
    }

    fn connect(&self, lock: Lock) -> Client {
        Client::connect(&self.socket, &ClientConfig::new().lock(lock).timeout(PATIENCE)).unwrap()
    }
}
