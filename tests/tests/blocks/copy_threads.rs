//! Host copies that a lane shares with its copy threads.

use spinlane::{ErrorKind, MemoryKind, Path};
use spinlane_tests::*;

use crate::cache::{Cache, Geometry, Selection};
use crate::copies::{Way, check_random_layouts, check_random_pieces};
use crate::heap::check_copies;
use crate::scenario::shuffled;

on_both_drivers!(
    shared_copies_match_the_reference,
    large_copies_match_the_reference,
    shared_copies_do_not_allocate,
    threads_wake_only_for_large_copies_and_end_with_their_lane,
);

const HOST: MemoryKind = MemoryKind::Host;

fn node_with(driver: Driver, copy_threads: usize) -> Node {
    Node::with(&driver.config().copy_threads(copy_threads), &small_endpoint())
}

fn shared_copies_match_the_reference(driver: Driver) {
    let (lane, way) = (&mut node_with(driver, 3).lane, Way([HOST; 2], patient(), Some(Path::Cpu)));
    check_random_layouts(lane, way, 0..150);
    check_random_pieces(lane, way, 0..40);
}

/// Each takes several steps and has streaming stores. Their pieces are aligned, odd, tiny, and longer than a step.
fn large_copies_match_the_reference(driver: Driver) {
    for copy_threads in [1, 2, 9] {
        let lane = &mut node_with(driver, copy_threads).lane;
        for (layers, blocks, piece_bytes) in [(4, 80, 32 << 10), (3, 170, 20_011), (2, 40_000, 70), (1, 2, 9_000_001)] {
            let (geometry, mut rng) = (Geometry::plain(layers, blocks, piece_bytes), Rng::new(blocks as u64));
            let [from, mut to] = [1, 2].map(|seed| Cache::new(lane, HOST, &geometry, seed));
            let mut ids = || shuffled(&mut rng, blocks).into_iter().skip(1);
            let selection = Selection::new(ids(), ids());
            let copied = lane.copy_blocks_blocking(&from.handle, &to.handle, &selection.blocks(), &patient()).unwrap();
            assert_eq!(copied.len, to.expect(&from.image, &selection));
        }
    }
}

fn shared_copies_do_not_allocate(driver: Driver) {
    isolated(driver, |_, driver| check_copies(&mut node_with(driver, 3), [HOST; 2], &patient()));
}

fn copy_thread_ids() -> Vec<i32> {
    procfs::threads().into_iter().filter(|(_, name)| name == "spinlane-copy").map(|(id, _)| id).collect()
}

/// How often the copy threads have gone to sleep, once all of them are.
fn sleeps() -> u64 {
    let (ids, mut seen) = (copy_thread_ids(), None);
    let count = |&id: &i32| procfs::status(id, "voluntary_ctxt_switches").parse::<u64>().unwrap();
    eventually("the copy threads sleep", || {
        let sleeps = ids.iter().all(|&id| procfs::status(id, "State").starts_with('S'));
        let now = sleeps.then(|| ids.iter().map(count).sum());
        now.is_some() & (std::mem::replace(&mut seen, now) == now)
    });
    seen.unwrap()
}

fn threads_wake_only_for_large_copies_and_end_with_their_lane(driver: Driver) {
    isolated(driver, |_, driver| {
        let mut node = node_with(driver, 4);
        eventually("the threads have their names", || copy_thread_ids().len() == 3);
        for id in copy_thread_ids() {
            assert!(procfs::has_signal(id, "SigBlk", libc::SIGINT));
            let [theirs, ours] = [id, std::process::id() as i32].map(|id| procfs::status(id, "Cpus_allowed_list"));
            assert_eq!(theirs, ours);
        }
        let geometry = Geometry::plain(2, 64, 32 << 10);
        let [from, mut to] = [1, 2].map(|seed| Cache::new(&mut node.lane, HOST, &geometry, seed));
        let mut copy = |node: &mut Node, blocks| {
            let selection = Selection::reversed(0..blocks);
            node.lane.copy_blocks_blocking(&from.handle, &to.handle, &selection.blocks(), &patient()).unwrap();
            to.expect(&from.image, &selection);
        };
        let at_start = sleeps();
        copy(&mut node, 4);
        assert_eq!(sleeps(), at_start);
        copy(&mut node, 64);
        assert!(sleeps() >= at_start + 3);
        assert_idle();

        // SAFETY: the child only makes calls that must work after a fork, and ends with `_exit`.
        unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                assert_eq!(node.lane.poll().unwrap_err().kind(), ErrorKind::Forked);
                drop(node);
                libc::_exit(0);
            }
            assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
        }
        copy(&mut node, 63);
        drop(node);
        eventually("the copy threads have ended", || copy_thread_ids().is_empty());
    });
}
