//! A pass copies few host blocks while the lane has messages or calls, and many while it has not.

use spinlane::rpc::{Call, ClientConfig, Request, ServerConfig};
use spinlane::{EndpointConfig, Engine, Event, MemoryKind, Offer};
use spinlane_tests::*;

use crate::cache::{Cache, Geometry, Selection};
use crate::leases::{Pair, first_ids};

const HOST: MemoryKind = MemoryKind::Host;
const SHORT_STEP_BYTES: usize = 16 << 10;
const LONG_STEP_BYTES: usize = 256 << 10;
const BLOCKS: u32 = 128;
const PIECE_BYTES: usize = 4096;
/// The token of the copy or the pull.
const BULK: u64 = 1;

fn geometry() -> Geometry {
    Geometry::plain(2, BLOCKS as usize, PIECE_BYTES)
}

fn completed(node: &Node) -> usize {
    node.unread.iter().filter(|event| matches!(event, Event::Completed(done) if done.token == BULK)).count()
}

/// The most that arrives in `to` during one call of `pass`, which says whether the copy has completed.
fn longest_step(to: &Cache, mut pass: impl FnMut() -> bool) -> usize {
    let arrived = || {
        let pieces = to.buffer.as_slice().unwrap().chunks(PIECE_BYTES).zip(to.image.bytes.chunks(PIECE_BYTES));
        PIECE_BYTES * pieces.filter(|(now, before)| now[..16] != before[..16]).count()
    };
    let mut longest = 0;
    loop {
        let (before, is_done) = (arrived(), pass());
        longest = longest.max(arrived() - before);
        if is_done {
            return longest;
        }
    }
}

fn longest_step_of_a_copy(node: &mut Node) -> usize {
    let [from, mut to] = [1, 2].map(|seed| Cache::new(&mut node.lane, HOST, &geometry(), seed));
    let all = Selection::reversed(0..BLOCKS);
    node.lane.copy_blocks(BULK, &from.handle, &to.handle, &all.blocks(), &patient()).unwrap();
    let longest = longest_step(&to, || {
        node.unread.extend(node.lane.poll().unwrap());
        completed(node) == 1
    });
    assert_eq!(node.success(BULK).len, to.expect(&from.image, &all));
    longest
}

#[test]
fn a_call_in_flight_shortens_a_copys_steps() {
    let config = ServerConfig::new(format!("o1shm://{}", unique_name()), "pace");
    let (server, (keep, _kept)) = (Engine::new().unwrap().rpc_server(&config).unwrap(), std::sync::mpsc::channel());
    server.start(move |request: Request| drop(keep.send(request))).unwrap();
    // With threads, a short step is four times as long for each one that is awake.
    for (copy_threads, long_step_bytes, short_steps) in [
        (1, LONG_STEP_BYTES, [SHORT_STEP_BYTES; 2]),
        (2, geometry().len(), [4 * SHORT_STEP_BYTES, 8 * SHORT_STEP_BYTES]),
    ] {
        let mut node = Node::with(&Driver::Caller.config().copy_threads(copy_threads), &small_endpoint());
        assert_eq!(longest_step_of_a_copy(&mut node), long_step_bytes);
        let client = node.lane.rpc_open(&ClientConfig::new(&server.urls()[0], "pace")).unwrap();
        node.lane.rpc_connect_blocking(client, &patient()).unwrap();
        assert_eq!(longest_step_of_a_copy(&mut node), long_step_bytes);
        node.lane.rpc_call(2, client, Call::new(1).part(&[7; 64]), vec![0; 64].into(), &patient()).unwrap();
        assert!(short_steps.contains(&longest_step_of_a_copy(&mut node)));
    }
}

#[test]
fn so_does_a_send_a_receive_or_a_put() {
    for form in ["send", "recv", "put"] {
        let Pair { reader: mut node, peer, owner: _owner } = Pair::new(Driver::Caller);
        assert_eq!(longest_step_of_a_copy(&mut node), LONG_STEP_BYTES);
        let buffer = vec![0; 64].into();
        match form {
            "send" => node.lane.send(2, peer, buffer, 0, &patient()).map(drop),
            "recv" => node.lane.recv(2, peer, buffer, &patient()).map(drop),
            _ => node.lane.put(2, node.endpoint, buffer, &patient()).map(drop),
        }
        .unwrap();
        assert_eq!(longest_step_of_a_copy(&mut node), SHORT_STEP_BYTES, "{form}");
    }
}

/// The lane with the put makes one pass for many of the other's, so its own steps are what shows.
#[test]
fn on_either_side_pulls_share_a_short_pass() {
    let sides = [(false, false), (false, true), (true, false)];
    for (pulls, (is_direct, is_owner_busy)) in [1, 4, 16].into_iter().flat_map(|pulls| sides.map(|side| (pulls, side)))
    {
        // All rounds fit the pool whole, so that none waits, and no step is cut in two at a window's end.
        let node = || Node::with(&Driver::Caller.config(), &EndpointConfig::new().pool_bytes(16 << 20));
        let mut pair = Pair::of(node(), node());
        let make = if is_direct { Cache::direct } else { Cache::new };
        let from = make(&mut pair.owner.lane, HOST, &geometry(), 1);
        let (mut to, all) =
            (Cache::new(&mut pair.reader.lane, HOST, &geometry(), 2), Selection::new(0..BLOCKS, 0..BLOCKS));
        pair.offer(2, "key", &Offer::new(&from.handle, &first_ids(BLOCKS)), &patient());
        let busy = if is_owner_busy { &mut pair.owner } else { &mut pair.reader };
        busy.lane.put(3, busy.endpoint, vec![0; 64].into(), &patient()).unwrap();
        for first in 0..pulls {
            let ids = (first..BLOCKS).step_by(pulls as usize);
            pair.pull(BULK, "key", &to, &Selection::new(ids.clone(), ids), &patient());
        }
        let longest = longest_step(&to, || {
            let Pair { owner, reader, .. } = &mut pair;
            let (busy, other) = if is_owner_busy { (owner, reader) } else { (reader, owner) };
            busy.unread.extend(busy.lane.poll().unwrap());
            (0..8).for_each(|_| other.unread.extend(other.lane.poll().unwrap()));
            completed(&pair.reader) == pulls as usize
        });
        assert_eq!((0..pulls).map(|_| pair.reader.success(BULK).len).sum::<usize>(), to.expect(&from.image, &all));
        // Through a pool each gets 4 KiB at least, and the first to move cannot know of the others yet. A direct round
        // that ends with part of a step is followed by the next one's step.
        let most = match (pulls, is_direct) {
            (1, _) => SHORT_STEP_BYTES,
            (_, true) => 2 * SHORT_STEP_BYTES,
            (_, false) => SHORT_STEP_BYTES + pulls as usize * 4096,
        };
        assert!(
            longest <= most,
            "{longest} bytes of {pulls} pulls, direct: {is_direct}, the owner is busy: {is_owner_busy}"
        );
    }
}
