//! A daemon with a disk. The tier's own tests are beside it, and `spinlane soak --cache` kills it at random.

use std::fs::{self, File};
use std::ops::Range;
use std::path::PathBuf;

use rustix::fs::{CWD, FileType, Mode};
use rustix::process::{Resource, Rlimit, setrlimit};
use spinlane::ErrorKind;
use spinlane::cache::{self, Server, ServerConfig, TierStatus};
use spinlane_tests::*;

use crate::fixtures::*;
use crate::raw::*;

const MEMORY_SLOTS: u64 = 32;
const MEMORY_BYTES: usize = MEMORY_SLOTS as usize * STRIDE;

/// A daemon whose disk lies beside its socket.
struct DiskDaemon(Daemon);

impl DiskDaemon {
    fn start() -> Self {
        let socket = unique_socket();
        Self(Daemon::ready(Self::spawn(&socket, MEMORY_BYTES, None), socket))
    }

    /// With `max_file_bytes`, the disk is full at that size.
    fn spawn(socket: &str, memory_bytes: usize, max_file_bytes: Option<u64>) -> Child {
        Child::spawn(
            (socket.to_owned(), memory_bytes, max_file_bytes.unwrap_or(0)),
            |parent, (socket, memory_bytes, limit)| {
                let config = ServerConfig::new(memory_bytes).disk(format!("{socket}.disk"), 64 * MIB);
                let server = Server::bind(&socket, &config).unwrap();
                if limit > 0 {
                    setrlimit(Resource::Fsize, Rlimit { current: Some(limit), maximum: Some(limit) }).unwrap();
                }
                parent.tell(());
                server.run(std::io::stdin()).unwrap();
            },
        )
    }

    /// The daemon has ended. The next one waits for nobody's memory.
    fn start_again(&mut self, memory_bytes: usize, max_file_bytes: Option<u64>) -> Raw {
        let _ = fs::remove_file(&self.0.socket);
        self.0.process = Self::spawn(&self.0.socket, memory_bytes, max_file_bytes);
        self.0.process.hear::<()>();
        Raw::join(&self.0.socket)
    }

    fn restart(&mut self) -> Raw {
        self.0.process.kill();
        self.start_again(MEMORY_BYTES, None)
    }

    fn await_written(&self) -> TierStatus {
        eventually("all is written", || self.0.status().disk.unwrap().unwritten == 0);
        self.0.status().disk.unwrap()
    }

    /// Stores chains of eight, each once the last is on disk.
    fn store(&self, client: &mut Raw, keys: Range<u64>) -> TierStatus {
        for start in keys.step_by(8) {
            client.store(start..start + 8);
            self.await_written();
        }
        self.await_written()
    }

    fn chunks_file(&self) -> PathBuf {
        let files = fs::read_dir(format!("{}.disk/spinlane-cache", self.0.socket)).unwrap();
        files.map(|file| file.unwrap().path()).find(|path| path.extension().unwrap() == "chunks").unwrap()
    }
}

impl Drop for DiskDaemon {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(format!("{}.disk", self.0.socket));
    }
}

#[test]
fn what_memory_has_evicted_is_loaded_from_disk() {
    let daemon = DiskDaemon::start();
    let mut client = Raw::join(&daemon.0.socket);
    let disk = daemon.store(&mut client, 0..96);
    assert_eq!((disk.entries, disk.stores, disk.used_bytes), (96, 96, 96 * STRIDE as u64));

    // The second is half in memory, and the third takes all of it.
    assert!(client.load(0..8) && client.load(4..12) && client.load(32..32 + MEMORY_SLOTS));
    for (keys, cause) in [(0..MEMORY_SLOTS + 1, "its memory has no room"), (90..97, "lacks")] {
        let (kind, reason) = client.hold(keys).unwrap_err();
        assert!(kind == ErrorKind::Stale && reason.contains(cause), "{kind:?}: {reason}");
    }
    let (status, disk) = (daemon.0.status(), daemon.await_written());
    assert_eq!((status.memory.hits, disk.hits, disk.misses, disk.stores, disk.errors), (4, 44, 1, 96, 0));
    assert_eq!((status.memory.pending_bytes, status.namespaces[0].disk_entries), (0, 96));
}

#[test]
fn a_look_up_reads_its_chain_ahead() {
    let mut daemon = DiskDaemon::start();
    daemon.store(&mut Raw::join(&daemon.0.socket), 0..16);
    let mut client = daemon.restart();
    client.send(LOOKED_UP, 0, &[text("model"), [u32::MAX, 0].map(u32::to_le_bytes).concat(), key(13)].concat());
    eventually("the chain is in memory", || daemon.0.status().memory.entries == 6);
    assert!(client.load(8..14));
    assert_eq!((daemon.0.status().memory.hits, daemon.await_written().hits), (6, 6));
}

#[test]
fn reading_a_tail_ahead_does_not_evict_its_head() {
    let daemon = DiskDaemon::start();
    let mut client = Raw::join(&daemon.0.socket);
    daemon.store(&mut client, 0..MEMORY_SLOTS);
    client.store(100..104);
    daemon.await_written();
    client.send(LOOKED_UP, 0, &[text("model"), [8, 0].map(u32::to_le_bytes).concat(), key(7)].concat());
    assert!(client.load(0..8));
    assert_eq!(daemon.await_written().hits, 4);
}

#[test]
fn entries_and_their_format_outlive_the_daemon_until_they_are_cleared() {
    let mut daemon = DiskDaemon::start();
    let mut client = Raw::join(&daemon.0.socket);
    daemon.store(&mut client, 0..8);
    client.namespace = "other";
    daemon.store(&mut client, 0..8);

    let mut client = daemon.restart();
    let names = Vec::from_iter(daemon.0.status().namespaces.into_iter().map(|namespace| namespace.name));
    assert_eq!(names, ["model", "other"]);
    let reserve_larger = |client: &mut Raw| client.call(RESERVE, &[key_list("model", 6000, 0..1), vec![0; 2]].concat());
    assert_eq!(reserve_larger(&mut client).unwrap_err().0, ErrorKind::Mismatch);
    assert_eq!(client.call(HOLD, &key_list("other", 6000, 0..1)).unwrap_err().0, ErrorKind::Mismatch);
    assert!(client.load(0..8));

    cache::clear(&daemon.0.socket, Some("model"), PATIENCE).unwrap();
    let mut client = daemon.restart();
    assert!(!client.load(0..1) && reserve_larger(&mut client).is_ok());
    client.namespace = "other";
    assert!(client.load(0..8));
}

#[test]
fn a_daemon_writes_what_it_has_adopted_even_if_it_is_stopped_at_once() {
    let mut daemon = DiskDaemon(Daemon::start(16 * MIB));
    let mut client = Raw::join(&daemon.0.socket);
    client.store(0..1000);
    daemon.0.process.kill();
    daemon.0.process = DiskDaemon::spawn(&daemon.0.socket, 16 * MIB, None);
    drop(Raw::join_with(&daemon.0.socket, &client.arena));
    daemon.0.process.hear::<()>();
    daemon.0.shut_down();
    assert!(daemon.start_again(16 * MIB, None).load(0..1000));
}

#[test]
fn a_damaged_entry_is_a_miss_and_can_be_stored_again() {
    let mut daemon = DiskDaemon::start();
    daemon.store(&mut Raw::join(&daemon.0.socket), 0..8);
    let mut bytes = fs::read(daemon.chunks_file()).unwrap();
    bytes[3 * STRIDE + CHUNK_BYTES - 1] ^= 1;
    fs::write(daemon.chunks_file(), bytes).unwrap();

    let mut client = daemon.restart();
    assert!(!client.load(0..8) && client.load(0..3) && client.load(4..8));
    assert_eq!((daemon.await_written().errors, daemon.0.status().memory.pending_bytes), (1, 0));
    daemon.store(&mut client, 0..8);
    assert!(daemon.restart().load(0..8));
}

#[test]
fn a_full_disk_keeps_the_newest_entries_that_fit() {
    let mut daemon = DiskDaemon::start();
    daemon.0.process.kill();
    let mut client = daemon.start_again(MEMORY_BYTES, Some(18 * STRIDE as u64));
    let disk = daemon.store(&mut client, 0..64);
    assert!((16..=18).contains(&disk.entries) && disk.errors > 0 && client.load(56..64), "{disk:?}");
    assert!(daemon.restart().load(56..64));
}

#[test]
fn a_deleted_folder_costs_only_the_disks_hits_until_a_restart() {
    let mut daemon = DiskDaemon::start();
    let mut client = Raw::join(&daemon.0.socket);
    daemon.store(&mut client, 0..16);
    fs::remove_dir_all(format!("{}.disk", daemon.0.socket)).unwrap();
    let disk = daemon.store(&mut client, 16..24);
    assert!(disk.stores == 16 && disk.errors > 0 && client.load(0..24), "{disk:?}");

    daemon.0.process.kill();
    daemon.0.process = DiskDaemon::spawn(&daemon.0.socket, MEMORY_BYTES, None);
    drop(Raw::join_with(&daemon.0.socket, &client.arena));
    daemon.0.process.hear::<()>();
    eventually("the new folder has all", || daemon.0.status().disk.unwrap().entries == 24);
    assert!(daemon.restart().load(0..24));
}

#[test]
fn a_disk_that_hangs_delays_only_the_loads_that_need_it() {
    let mut daemon = DiskDaemon::start();
    daemon.store(&mut Raw::join(&daemon.0.socket), 0..16);
    let (waiting, chunks) = (daemon.restart(), daemon.chunks_file());
    // Opening it for reading never returns.
    fs::remove_file(&chunks).unwrap();
    rustix::fs::mknodat(CWD, &chunks, FileType::Fifo, Mode::RWXU, 0).unwrap();
    let leaving = Raw::join(&daemon.0.socket);
    [&waiting, &leaving].into_iter().for_each(|client| client.send(HOLD, 1, &key_list("model", CHUNK_BYTES, 0..8)));
    daemon.0.await_pending_bytes(8 * STRIDE);
    drop(leaving);

    let mut other = Raw::join(&daemon.0.socket);
    other.namespace = "other";
    assert_eq!(daemon.store(&mut other, 0..8).stores, 8);
    assert!(other.load(0..8));
    assert_eq!(waiting.receive().unwrap().unwrap_err().0, ErrorKind::Stale);
    daemon.0.await_pending_bytes(0);
    other.namespace = "model";
    assert!(!other.load(8..16));
    assert_eq!(daemon.await_written().entries, 24);
    daemon.0.shut_down();
}

#[test]
fn a_folder_serves_one_daemon() {
    let daemon = DiskDaemon::start();
    let bind = |folder: &str, bytes| Server::bind(unique_socket(), &ServerConfig::new(MIB).disk(folder, bytes));
    let folder = format!("{}.disk", daemon.0.socket);
    assert_refused(bind(&folder, MIB), ErrorKind::AddressInUse, "another daemon");
    assert_refused(bind(&folder, 1), ErrorKind::InvalidArgument, "the disk's capacity");
    File::create(format!("{folder}/file")).unwrap();
    assert_refused(bind(&format!("{folder}/file"), MIB), ErrorKind::InvalidArgument, "Not a directory");
}
