//! `spinlane cache`, and what `top` and `metrics` show of it.

use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;
use spinlane::cache::{self, Client, ClientConfig, Entries};
use spinlane::{Device, Engine, KvLayout, KvShape, LaneConfig, Options};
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

    /// Stores three blocks of 8 KiB, and looks up four.
    fn fill(&self, namespace: &str) {
        let client = Client::new(&self.socket, &ClientConfig::new().device(Device::Cpu)).unwrap();
        let (mut memory, keys) = (vec![7u8; 3 << 13], [[1; 32], [2; 32], [3; 32], [4; 32]]);
        let mut lane = Engine::new().unwrap().lane(&LaneConfig::new()).unwrap();
        let layout = KvLayout::mla(Device::Cpu, &[memory.as_mut_ptr()], KvShape { block_count: 3, piece_bytes: 8192 });
        // SAFETY: the memory outlives the lane, and nothing else touches it.
        let blocks = unsafe { lane.register(&layout.unwrap()) }.unwrap();
        let entries = Entries::new(namespace, &keys[..3], &[0, 1, 2]);
        lane.store_blocks_blocking(&client, &blocks, &entries, &Options::new().timeout(PATIENCE)).unwrap();
        assert_eq!(client.lookup(namespace, &keys), Ok(3));
        client.close();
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
    fails_with(&["serve", "--capacity", "1M", "--disk", "."], "--disk-capacity");
    let daemon = folder.serve(&["--capacity", "1M"]);
    fails_with(&["serve", "--capacity", "1M"], "my cache");
    fails_with(&["clear"], "--all");
    fails_with(&["clear", "misspelt"], "no namespace \"misspelt\"");
    daemon.signal(Signal::STOP);
    fails_with(&["ls", "--timeout", "50ms"], "silent");
}

#[test]
fn every_view_shows_the_tiers_and_namespaces_with_their_names_as_text() {
    let folder = CacheFolder::new();
    let daemon = folder.serve(&["--capacity", "4M", "--disk", "my disk", "--disk-capacity", "64M"]);
    ["a\"\x1b[2J", "a\"\x07[2J"].into_iter().for_each(|namespace| folder.fill(namespace));
    eventually("the disk has all", || folder.listing()["disk"]["entries"] == 6 && folder.listing()["hits"] == 6);
    assert_eq!(folder.listing()["namespaces"][1]["name"], "a\"\x1b[2J");

    let pid = daemon.0.id().to_string();
    let table = folder.command(&["ls"]).start().succeeds();
    let rows = Vec::from_iter(table.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")));
    assert!(rows[0].ends_with("8 keys looked up, hit rate 75.0%"), "{table}");
    assert_eq!(rows[3], "memory 48 KiB 4 MiB 6 - 0 0");
    assert!(rows[4].starts_with("disk ") && rows[7].contains("8 KiB 75.0% a\""), "{table}");
    let view = spinlane(&["top", "--pid", &pid, "-n", "1", "--interval", "0.05"]).start().succeeds();
    assert!(view.starts_with(&pid) && view.contains("memory 48 KiB of 4 MiB") && view.contains("- (ever 75.0%)"));
    let text = spinlane(&["metrics", "--pid", &pid]).start().succeeds();
    let series = |name| text.lines().filter_map(move |line| line.strip_prefix(name)?.rsplit_once("my cache\","));
    let series = |name| Vec::from_iter(series(name).map(|(_, rest)| rest));
    assert_eq!(series("spinlane_cache_entries"), ["tier=\"memory\"} 6", "tier=\"disk\"} 6"]);
    assert_eq!(
        series("spinlane_cache_lookup_hits_total"),
        [r#"namespace="a\\\"\\u{7}[2J"} 3"#, r#"namespace="a\\\"\\u{1b}[2J"} 3"#]
    );
    assert!(![table, view, text].concat().contains(['\x1b', '\x07']));
}

#[test]
fn a_clear_empties_what_it_names_for_good() {
    let (folder, options) = (CacheFolder::new(), ["--capacity", "4M", "--disk", ".", "--disk-capacity", "64M"]);
    let names =
        || Vec::from_iter(folder.listing()["namespaces"].as_array().unwrap().iter().map(|one| one["name"].clone()));
    let daemon = folder.serve(&options);
    ["one", "two"].into_iter().for_each(|namespace| folder.fill(namespace));
    eventually("the disk has all", || folder.listing()["disk"]["entries"] == 6);
    assert_eq!(folder.command(&["clear", "one"]).start().succeeds(), "cleared one\n");
    drop(daemon);
    let _daemon = folder.serve(&options);
    assert_eq!(names(), ["two"]);
    folder.command(&["clear", "--all"]).start().succeeds();
    assert_eq!((names().len(), &folder.listing()["disk"]["entries"]), (0, &0.into()));
}

#[test]
fn a_clear_takes_a_name_as_it_is_listed_and_can_be_repeated_after_a_failure() {
    let folder = CacheFolder::new();
    let _daemon = folder.serve(&["--capacity", "4M", "--disk", ".", "--disk-capacity", "64M"]);
    ["one\ttwo", "three"].into_iter().for_each(|namespace| folder.fill(namespace));
    let unreadable = folder.folder.path().join("spinlane-cache/0000000000000000.index");
    std::fs::create_dir(&unreadable).unwrap();
    let clear = |name| folder.command(&["clear", name]).start();
    eventually("the disk has all", || folder.listing()["disk"]["entries"] == 6);
    [r"one\ttwo", r"one\ttwo", "--all"].into_iter().for_each(|name| _ = clear(name).fails_with("run it again"));

    std::fs::remove_dir(unreadable).unwrap();
    assert_eq!(clear(r"one\ttwo").succeeds(), "cleared one\\ttwo\n");
    clear("three").succeeds();
    clear("three").fails_with("no namespace");
}
