//! What a daemon needs to start, whom it admits, and where its memory lies.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use spinlane::ErrorKind;
use spinlane::cache::{self, Server, ServerConfig};
use spinlane_tests::*;

use crate::adoption::follow;
use crate::fixtures::*;
use crate::raw::*;

#[test]
fn a_live_daemons_socket_is_not_taken_even_if_it_is_stopped() {
    let (mut daemon, config) = (Daemon::start(MIB), ServerConfig::new(MIB));
    daemon.process.stop();
    assert_refused(Server::bind(&daemon.socket, &config), ErrorKind::AddressInUse, "another process listens");
    daemon.process.resume();
    daemon.status();
    daemon.shut_down();
    assert_refused(cache::status(&daemon.socket, PATIENCE), ErrorKind::Unreachable, "spinlane cache serve");

    std::fs::File::create_new(&daemon.socket).unwrap();
    assert_refused(Server::bind(&daemon.socket, &config), ErrorKind::AddressInUse, "is not a socket");
}

#[test]
fn what_the_machine_lacks_is_refused_and_leaves_no_socket() {
    let socket = unique_socket();
    for (config, kind, cause) in [
        (ServerConfig::new(16 << 40), ErrorKind::OutOfMemory, "have only"),
        (ServerConfig::new(usize::MAX), ErrorKind::InvalidArgument, "capacity"),
        (ServerConfig::new(0), ErrorKind::InvalidArgument, "capacity"),
        (ServerConfig::new(MIB).numa_node(1000), ErrorKind::InvalidArgument, "no NUMA node 1000"),
    ] {
        assert_refused(Server::bind(&socket, &config), kind, cause);
        assert!(!Path::new(&socket).exists());
    }
}

#[test]
fn it_takes_all_its_memory_in_the_background_and_then_idles() {
    isolated(unique_socket(), |_, socket| {
        let server = Server::bind(&socket, &ServerConfig::new(64 * MIB)).unwrap();
        let (stop, stopped) = std::os::unix::net::UnixStream::pair().unwrap();
        let daemon = std::thread::spawn(move || server.run(stopped));
        let raw = Raw::join(&socket);
        eventually("it is filled", || !procfs::threads().iter().any(|(_, name)| name == "spinlane-fill"));
        eventually("it has its memory", || raw.arena[0].metadata().unwrap().blocks() * 512 == 64 * MIB as u64);
        let mapping = procfs::mappings(std::process::id(), "spinlane-cache (deleted)").remove(0);
        let address = usize::from_str_radix(mapping.split('-').next().unwrap(), 16).unwrap();
        assert_eq!(address % (2 * MIB), 0, "no other address can have huge pages");
        assert_idle();
        drop(stop);
        daemon.join().unwrap().unwrap();
        std::fs::remove_file(socket).expect("the socket stays while a client has the arena");
    });
}

#[test]
fn its_memory_prefers_the_node_that_it_was_given() {
    let socket = unique_socket();
    match Server::bind(&socket, &ServerConfig::new(MIB).numa_node(0)) {
        Ok(_server) => {
            let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
            assert!(maps.lines().any(|line| line.contains("prefer:0") && line.contains("memfd:spinlane-cache")));
        }
        // Docker forbids the call by default.
        refused => assert_refused(refused, ErrorKind::PermissionDenied, "CAP_SYS_NICE"),
    }
}

#[test]
#[ignore = "needs root"]
fn other_users_are_admitted_only_if_allowed() {
    let (private, socket) = (Daemon::start(MIB), unique_socket());
    let serving =
        Child::spawn(socket.clone(), |parent, socket| serve(parent, &socket, &ServerConfig::new(MIB).allow_user(1001)));
    let shared = Daemon::ready(serving, socket);
    isolated((private.socket.clone(), shared.socket.clone()), |_, (private, shared)| {
        become_user(1002);
        assert_refused(cache::status(&private, PATIENCE), ErrorKind::PermissionDenied, "--allow-user");
        assert_refused(cache::clear(&shared, None, PATIENCE), ErrorKind::PermissionDenied, "--allow-user 1002");
    });
    isolated(shared.socket.clone(), |_, shared| {
        become_user(1001);
        Raw::join(&shared).store(0..1);
    });
    assert!(Raw::join(&shared.socket).load(0..1));
}

#[test]
#[ignore = "changes the machine's huge pages and cgroups, so tools/test-rdma runs it in the emulated one"]
fn huge_pages_are_used_within_the_quota_and_a_cgroups_limit_counts() {
    assert!(std::env::var_os("SOFT_ROCE_IP").is_some(), "run this under tools/with-soft-roce");
    let script = format!(
        "echo 16 >/proc/sys/vm/nr_hugepages; cd /sys/fs/cgroup; [ -e cgroup.procs ] || mount -t cgroup2 none .
         cd /sys/fs/cgroup; echo +hugetlb +memory >cgroup.subtree_control; mkdir cache
         echo 16M >cache/hugetlb.2MB.max; echo 100M >cache/memory.max; echo {} >cache/cgroup.procs",
        std::process::id()
    );
    assert!(Command::new("sh").args(["-ec", &script]).status().unwrap().success());
    let page_bytes = |raw: &Raw| rustix::fs::fstatfs(&raw.arena[0]).unwrap().f_bsize as usize;
    assert_eq!(page_bytes(&Raw::join(&Daemon::start(24 * MIB).socket)), 4 * KIB);
    let daemon = Daemon::start(16 * MIB);
    assert_eq!((page_bytes(&Raw::join(&daemon.socket)), daemon.status().huge_pages), (2 * MIB, true));
    assert_refused(Server::bind(unique_socket(), &ServerConfig::new(400 * MIB)), ErrorKind::OutOfMemory, "400 MiB");

    // There is room for only one arena. The same capacity adopts it, and another drops it.
    let mut daemon = Daemon::start(56 * MIB);
    let mut raw = Raw::join(&daemon.socket);
    raw.store(0..4);
    for (capacity_bytes, hits) in [(56 * MIB, true), (60 * MIB, false)] {
        eventually("it is filled", || raw.arena[0].metadata().unwrap().blocks() * 512 == 56 * MIB as u64);
        raw = follow(&mut daemon, capacity_bytes, &raw);
        assert_eq!(raw.load(0..4), hits);
    }
    eventually("it is filled", || raw.arena[0].metadata().unwrap().blocks() * 512 == 60 * MIB as u64);
    assert!(Command::new("umount").arg("/sys/fs/cgroup").status().unwrap().success());
}
