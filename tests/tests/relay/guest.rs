//! The process is someone else's: the engine leaves it as it was, and lives within its limits.

use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use spinlane::{Engine, ErrorKind};
use spinlane_tests::*;

use crate::fixtures::*;

on_both_drivers!(
    nothing_is_left_once_the_engine_is_dropped,
    peers_that_come_and_go_leave_nothing,
    signals_mask_and_environment_stay_as_they_were,
    the_hosts_signals_disturb_no_wait,
    a_program_that_is_executed_inherits_nothing,
    a_low_locked_memory_limit_is_reported,
    running_out_of_descriptors_is_an_error_that_passes,
);

/// The descriptors, the number of shared mappings and the number of threads.
fn possessions() -> (Vec<String>, usize, usize) {
    (procfs::descriptors(), procfs::mappings(std::process::id(), "memfd:").len(), procfs::threads().len())
}

/// Uses every form with a new peer, and kills the peer with work in flight.
fn work_with_a_doomed_peer(node: &mut Node, driver: Driver) {
    let (peer, mut child) = node.spawn_peer(driver, (), |node, peer, parent, ()| {
        node.lane.publish(1, peer, shareable(1, 5000), 1, &FOREVER).unwrap();
        parent.tell(put(node, 2, 5000, &FOREVER).1);
        echo(node, peer, parent, ());
    });
    let loan = borrow(node, peer);
    node.get(&child.hear()).unwrap();
    node.lane.publish(3, peer, shareable(3, 5000), 3, &patient()).unwrap();
    node.success(3);
    send(node, peer, 4, 5000, &FOREVER);
    child.kill();
    assert_eq!(node.completion(4).status, Err(ErrorKind::PeerGone));
    drop(loan);
}

fn nothing_is_left_once_the_engine_is_dropped(driver: Driver) {
    isolated(driver, |_, driver| {
        let before = possessions();
        let mut node = Node::open(driver);
        work_with_a_doomed_peer(&mut node, driver);
        let (peer, child) = node.spawn_peer(driver, (), echo);
        node.send_payload(peer, 1, 5000);
        let survivors = (borrow(&mut node, peer), reserved(&mut node, 2, 5000));
        put(&mut node, 3, 5000, &FOREVER);
        node.lane.connect(4, node.endpoint, &unique_address(), &FOREVER).unwrap();
        assert_ne!(possessions(), before);
        drop((node, survivors, child));
        // A thread that has been joined may be listed a moment longer.
        eventually("the threads have gone", || possessions().2 == before.2);
        assert_eq!(possessions(), before);
    });
}

fn peers_that_come_and_go_leave_nothing(driver: Driver) {
    isolated(driver, |_, driver| {
        let mut node = Node::open(driver);
        let before = possessions();
        for _ in 0..10 {
            work_with_a_doomed_peer(&mut node, driver);
            let endpoint = node.lane.open(&small_endpoint()).unwrap();
            node.lane.put_blocking(endpoint, b"unread", &FOREVER).unwrap();
            node.lane.close(endpoint).unwrap();
        }
        node.drive_until("all that the peers brought has gone", |_| possessions() == before);
    });
}

/// The child has the default action for `SIGPIPE`, so a careless write to a dead peer would end it.
fn signals_mask_and_environment_stay_as_they_were(driver: Driver) {
    isolated(driver, |_, driver| {
        let main_thread = std::process::id() as i32;
        let settings = || {
            let fields = ["SigBlk", "SigIgn", "SigCgt", "Umask", "Cpus_allowed_list"];
            let limits = std::fs::read_to_string("/proc/self/limits").unwrap();
            (fields.map(|field| procfs::status(main_thread, field)), limits, std::env::vars_os().collect::<Vec<_>>())
        };
        // The C library installs handlers of its own with the first thread.
        std::thread::spawn(|| ()).join().unwrap();
        let before = settings();
        let mut node = Node::open(driver);
        work_with_a_doomed_peer(&mut node, driver);

        let (peer, mut sleeper) = node.spawn_peer(driver, (), echo);
        assert_fails(node.lane.recv_blocking(peer, &mut [], &hasty()), ErrorKind::TimedOut, &[]);
        sleeper.kill();
        assert_fails(node.lane.send_blocking(peer, b"ring", 0, &patient()), ErrorKind::PeerGone, &[]);
        assert_eq!(settings(), before);
    });
}

fn the_hosts_signals_disturb_no_wait(driver: Driver) {
    static ON_MAIN_THREAD: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: libc::c_int) {
        assert_eq!(rustix::thread::gettid(), rustix::process::getpid(), "an engine's thread took a signal");
        ON_MAIN_THREAD.fetch_add(1, Ordering::Relaxed);
    }
    let (mut node, peer, mut child) = pair(driver, (), |node, peer, parent, ()| {
        // SAFETY: the handler only counts. Without `SA_RESTART`, it interrupts system calls.
        unsafe {
            let action = libc::sigaction { sa_sigaction: count as *const () as usize, ..std::mem::zeroed() };
            assert_eq!(libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut()), 0);
        }
        for (thread, name) in procfs::threads().into_iter().skip(1) {
            assert!(
                [libc::SIGINT, libc::SIGUSR1].iter().all(|&signal| procfs::has_signal(thread, "SigBlk", signal)),
                "{name}"
            );
        }
        parent.tell(());
        echo(node, peer, parent, ());
        assert!(ON_MAIN_THREAD.load(Ordering::Relaxed) > 0);
    });
    child.hear::<()>();
    for seed in 0..20 {
        assert_fails(
            node.lane.recv_blocking(peer, &mut [], &FOREVER.timeout(PATIENCE / 30_000)),
            ErrorKind::TimedOut,
            &[],
        );
        // SAFETY: the call takes no pointer, and the process is our child.
        assert_eq!(unsafe { libc::kill(child.id() as i32, libc::SIGUSR1) }, 0);
        assert_echoes(&mut node, peer, seed);
    }
    drop(node);
    child.finish();
}

fn a_program_that_is_executed_inherits_nothing(driver: Driver) {
    isolated(driver, |_, driver| {
        let inherited = || Child::spawn((), |parent, ()| parent.tell(procfs::descriptors().len())).hear::<usize>();
        let before = inherited();
        let (mut node, peer, _child) = pair(driver, (), echo);
        node.lane.publish(1, peer, shareable(1, 5000), 1, &patient()).unwrap();
        let _region = node.success(1).buffer;
        assert_eq!(inherited(), before);
    });
}

fn a_low_locked_memory_limit_is_reported(driver: Driver) {
    isolated(driver, |_, driver| {
        const LIMIT_BYTES: u64 = 32 << 10;
        setrlimit(Resource::Memlock, Rlimit { current: Some(LIMIT_BYTES), maximum: Some(LIMIT_BYTES) }).unwrap();
        if rustix::process::geteuid().is_root() {
            become_user(NOBODY);
        }
        let mut node = Node::open(driver);
        assert!(!node.info().locked);
        let (_, ticket) = put(&mut node, 1, POOL_BYTES, &patient());
        assert_payload(&node.get(&ticket).unwrap(), 1, POOL_BYTES);

        let insistent = small_endpoint().address(unique_address()).must_lock(true);
        let mentions = ["RLIMIT_MEMLOCK", "ulimit -l", &LIMIT_BYTES.to_string(), &POOL_BYTES.to_string()];
        assert_fails(node.lane.open(&insistent), ErrorKind::OutOfMemory, &mentions);
        let endpoint = node.lane.open(&insistent.pool_bytes(4096)).unwrap();
        assert!(node.lane.endpoint_info(endpoint).unwrap().locked);
    });
}

/// Each round allows one descriptor more, so every step of set-up is the one that fails once.
fn running_out_of_descriptors_is_an_error_that_passes(driver: Driver) {
    let mut listener = Node::open(Driver::Worker);
    let child = Child::spawn((driver, listener.address.clone()), |_, (driver, address)| {
        let (before, generous) = (possessions(), getrlimit(Resource::Nofile));
        let set_up = || {
            let mut lane = Engine::new()?.lane(&driver.config())?;
            let endpoint = lane.open(&small_endpoint())?;
            lane.connect_blocking(endpoint, &address, &patient())
        };
        let is_enough = |limit: &u64| {
            setrlimit(Resource::Nofile, Rlimit { current: Some(*limit), ..generous }).unwrap();
            let result = set_up();
            setrlimit(Resource::Nofile, generous).unwrap();
            eventually("a failed set-up has left nothing", || possessions() == before);
            result.map_err(|error| assert_fails(Err::<(), _>(error), ErrorKind::System, &["ulimit -n"])).is_ok()
        };
        assert!((1..100).find(is_enough).unwrap() > 10);
    });
    listener.finish(child);
}
