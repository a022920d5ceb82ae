//! What a lane's counters say, to its own process and to others.

use spinlane::metrics::{LaneMetrics, on_host, prometheus};
use spinlane::{ErrorKind, Path};
use spinlane_tests::*;

use crate::fixtures::*;

on_both_drivers!(traffic_is_counted_by_path_and_seen_from_outside, a_put_can_release_its_source_early);

fn lanes_of(pid: u32) -> Vec<LaneMetrics> {
    on_host().unwrap().into_iter().filter(|lane| lane.pid == pid).collect()
}

/// Operations, bytes and timed operations.
fn traffic(lane: &LaneMetrics, path: Path) -> Option<(u64, u64, u64)> {
    let found = lane.paths.iter().find(|found| found.path == Some(path))?;
    Some((found.operations, found.bytes, found.latency.count()))
}

fn traffic_is_counted_by_path_and_seen_from_outside(driver: Driver) {
    let (mut node, peer, mut child) = pair(driver, (), |node, peer, parent, ()| {
        (0..61).for_each(|seed| drop(node.expect_payload(peer, seed, 64)));
        (0..3).for_each(|seed| drop(node.expect_payload(peer, seed, 20_000)));
        parent.tell(());
        parent.hear::<()>();
    });
    (0..61).for_each(|seed| drop(node.send_payload(peer, seed, 64)));
    (0..3).for_each(|seed| drop(node.send_payload(peer, seed, 20_000)));
    child.hear::<()>();
    assert_fails(node.lane.recv_blocking(peer, &mut [0], &hasty()), ErrorKind::TimedOut, &[]);
    put(&mut node, 0, 1000, &FOREVER);
    node.await_credit(1024);

    let [own, other] = [node.lane.metrics().unwrap(), lanes_of(child.id()).remove(0)];
    for lane in [&own, &other] {
        assert_eq!(traffic(lane, Path::Inline), Some((61, 61 * 64, 61)));
        assert_eq!(traffic(lane, Path::HostSlot), Some((3, 60_000, 3)));
        assert_eq!(lane.peers, 1);
    }
    assert_eq!((own.credit_bytes, &own.errors[..]), (1024, &[(ErrorKind::TimedOut, 1)][..]));
    // A worker may time another poll between the readings of the two.
    eventually("the histogram has the longest poll", || {
        let LaneMetrics { polls, longest_poll_ns, .. } = node.lane.metrics().unwrap();
        longest_poll_ns > 0 && polls.quantile_ns(1.0) > Some(longest_poll_ns)
    });
    child.kill();
    assert!(lanes_of(child.id()).is_empty());
}

fn a_put_can_release_its_source_early(driver: Driver) {
    let (mut node, mut reader) = (Node::open(driver), Reader::spawn(driver));
    let (_, ticket) = put(&mut node, 7, 20_000, &FOREVER.release_early());
    node.released(7).unwrap().as_mut_slice().unwrap().fill(0);
    assert_no_completion(&mut node);
    reader.get(&mut node, ticket, 7).unwrap();
    assert!(node.success(7).buffer.is_none());
}

#[test]
fn a_process_name_stays_inside_its_label() {
    isolated((), |_, ()| {
        std::fs::write("/proc/self/comm", b"a\"} 1\n\\\x1b\xff").unwrap();
        let text = prometheus(&[Node::open(Driver::Caller).lane.metrics().unwrap()]);
        assert!(text.contains("process=\"a\\\"} 1\u{fffd}\\\\\u{fffd}\u{fffd}\""), "{text}");
        assert!(text.lines().all(|line| line.starts_with("# ") || line.starts_with("spinlane_")), "{text}");
    });
}
