//! `send`, `recv` and `skip`.

use spinlane::{DType, ErrorKind, Label, Path, TensorInfo};
use spinlane_tests::*;

use crate::fixtures::*;

on_both_drivers!(
    every_boundary_length_arrives_whole,
    a_message_streams_through_the_smallest_pool,
    messages_that_bypass_the_caches_arrive_whole,
    a_flood_arrives_once_and_in_order,
    both_directions_stream_at_once,
    the_bytes_are_in_place_at_the_instant_of_completion,
    a_send_completes_only_once_it_is_received,
    a_receive_writes_nothing_past_the_message,
    a_short_destination_fails_and_the_message_stays,
    dtype_and_shape_travel_with_the_message,
    skip_drops_exactly_one_message,
    the_counters_add_up,
);

fn every_boundary_length_arrives_whole(driver: Driver) {
    let (mut node, peer, _child) = pair(driver, (), echo);
    for len in boundary_lengths(STREAM_BYTES) {
        let path = Some(if len <= INLINE_BYTES { Path::Inline } else { Path::HostSlot });
        let seed = u64::MAX - len as u64;
        for completion in [node.send_payload(peer, seed, len), node.expect_payload(peer, seed, len)] {
            assert_eq!((completion.len, completion.path, completion.peer), (len, path, Some(peer)));
        }
    }
    assert_pool_is_free(&mut node);
}

fn a_message_streams_through_the_smallest_pool(driver: Driver) {
    let mut node = Node::with(&driver.config(), &small_endpoint().pool_bytes(4096));
    let (peer, _child) = node.spawn_peer(driver, (), echo);
    for len in [4095, 4096, 4097, 5120, 8192, 200_001] {
        node.send_payload(peer, 1, len);
        node.expect_payload(peer, 1, len);
    }
    assert_pool_is_free(&mut node);
}

/// More messages than the ring has frames, and more bytes than the pool has, before any is read.
fn a_flood_arrives_once_and_in_order(driver: Driver) {
    const COUNT: u64 = 1500;
    fn length(seed: u64) -> usize {
        if seed < 600 { seed as usize % INLINE_BYTES } else { Rng::new(seed).pick(&[0, 100, 193, 3000, 30_000]) }
    }
    let (mut node, peer, mut child) = pair(driver, (), |node, peer, parent, ()| {
        parent.hear::<()>();
        for token in 0..COUNT {
            node.lane.recv(token, peer, blank(30_000), &patient()).unwrap();
        }
        for seed in 0..COUNT {
            let completion = node.next_completion();
            assert_eq!((completion.token, completion.tag), (seed, seed));
            assert_payload(received(&completion), seed, length(seed));
        }
        assert_fails(node.lane.recv_blocking(peer, &mut [0; 8], &hasty()), ErrorKind::TimedOut, &[]);
    });
    for seed in 0..COUNT {
        send(&mut node, peer, seed, length(seed), &patient());
    }
    node.catch_up();
    child.tell(());
    for seed in 0..COUNT {
        assert_payload(received(&node.success(seed)), seed, length(seed));
    }
    node.finish(child);
    assert_no_completion(&mut node);
    assert_pool_is_free(&mut node);
}

fn both_directions_stream_at_once(driver: Driver) {
    fn exchange(node: &mut Node, peer: spinlane::Peer, ours: u64, theirs: u64) {
        send(node, peer, ours, STREAM_BYTES, &patient());
        node.expect_payload(peer, theirs, STREAM_BYTES);
        node.success(ours);
    }
    let (mut node, peer, child) = pair(driver, (), |node, peer, _, ()| exchange(node, peer, 1, 2));
    exchange(&mut node, peer, 2, 1);
    node.finish(child);
}

/// The reader's stores bypass them for the first length, and the sender's too for the second.
fn messages_that_bypass_the_caches_arrive_whole(driver: Driver) {
    const LENGTHS: [usize; 2] = [(4 << 20) + 3, (8 << 20) + 77];
    let mut node = Node::with(&driver.config(), &small_endpoint().pool_bytes(20 << 20));
    let (peer, child) = node.spawn_peer(driver, (), |node, peer, _, ()| {
        LENGTHS.into_iter().for_each(|len| drop(node.expect_payload(peer, 1, len)));
    });
    LENGTHS.into_iter().for_each(|len| drop(node.send_payload(peer, 1, len)));
    node.finish(child);
}

/// The last bytes are the last to land, so they are looked at first.
fn the_bytes_are_in_place_at_the_instant_of_completion(driver: Driver) {
    const ROUNDS: usize = 200;
    const LEN: usize = 2 << 20;
    let payloads = [payload(0, LEN), payload(1, LEN)];
    let mut node = Node::with(&driver.config(), &small_endpoint().pool_bytes(3 * LEN));
    let (peer, mut child) = node.spawn_peer(driver, (), |node, peer, parent, ()| {
        let (payloads, mut bytes) = ([payload(0, LEN), payload(1, LEN)], vec![0; LEN]);
        for round in 0..ROUNDS {
            match round % 4 {
                0 | 1 => node.lane.recv_blocking(peer, &mut bytes, &patient()).unwrap(),
                _ => node.lane.get_blocking(node.endpoint, &parent.hear(), &mut bytes, &patient()).unwrap(),
            };
            assert!(bytes.rchunks(4096).eq(payloads[round % 2].rchunks(4096)), "round {round}");
        }
    });
    let mut sources = payloads.map(|bytes| Some(bytes.into()));
    for round in 0..ROUNDS {
        let source = sources[round % 2].take().unwrap();
        match round % 4 {
            0 | 1 => drop(node.lane.send(0, peer, source, 0, &patient()).unwrap()),
            _ => child.tell(node.lane.put(0, node.endpoint, source, &patient()).unwrap().1),
        }
        sources[round % 2] = node.success(0).buffer;
    }
    node.finish(child);
}

fn a_send_completes_only_once_it_is_received(driver: Driver) {
    let (mut node, peer, mut child) = pair(driver, (), |node, peer, parent, ()| {
        for len in WAYS {
            parent.hear::<()>();
            node.expect_payload(peer, 1, len);
        }
    });
    for len in WAYS {
        send(&mut node, peer, 1, len, &patient());
        assert_no_completion(&mut node);
        child.tell(());
        node.success(1);
    }
    node.finish(child);
}

fn a_receive_writes_nothing_past_the_message(driver: Driver) {
    let (mut node, peer, _child) = pair(driver, (), echo);
    for len in (0..=INLINE_BYTES + 9).chain(WAYS) {
        node.send_payload(peer, 3, len);
        // The odd start makes every word unaligned.
        let mut bytes = vec![0xa5; len + 65];
        assert_eq!(node.lane.recv_blocking(peer, &mut bytes[1..], &patient()).unwrap().len, len);
        assert_payload(&bytes[1..=len], 3, len);
        assert_eq!((bytes[0], &bytes[len + 1..]), (0xa5, &[0xa5; 64][..]), "{len} bytes");
    }
}

fn a_short_destination_fails_and_the_message_stays(driver: Driver) {
    let (mut node, peer, _child) = pair(driver, (), echo);
    for len in WAYS {
        node.send_payload(peer, 5, len);
        node.lane.recv(0, peer, blank(len - 1), &patient()).unwrap();
        let short = node.completion(0);
        assert_eq!((short.status, short.len, short.tag), (Err(ErrorKind::TooSmall), len, 5));
        assert_eq!(short.buffer.unwrap().into_vec().unwrap(), vec![0; len - 1]);

        let result = node.lane.recv_blocking(node.endpoint, &mut vec![0; len - 1], &patient());
        assert_fails(result, ErrorKind::TooSmall, &[&len.to_string(), &(len - 1).to_string()]);
        node.expect_payload(peer, 5, len);
    }
}

fn dtype_and_shape_travel_with_the_message(driver: Driver) {
    /// Each is followed by a message that has none, and must not inherit one.
    fn tensors() -> impl Iterator<Item = Option<TensorInfo>> {
        let shapes: [(DType, &[u64]); 7] = [
            (DType::F32, &[]),
            (DType::I64, &[1 << 40, 0]),
            (DType::BF16, &[2, 48]),
            (DType { code: 17, bits: 4 }, &[3, 3]),
            (DType::BOOL, &[1; TensorInfo::MAX_RANK]),
            (DType::F8_E4M3FN, &[1, 127, 128]),
            (DType::F16, &[3, 700, 300]),
        ];
        shapes.into_iter().flat_map(|(dtype, shape)| [Some(TensorInfo::new(dtype, shape).unwrap()), None])
    }
    fn length(tensor: Option<TensorInfo>) -> usize {
        tensor.map_or(16, |tensor| tensor.size_bytes() as usize)
    }
    let (mut node, peer, child) = pair(driver, (), |node, peer, _, ()| {
        for tensor in tensors() {
            let label = tensor.map_or(Label::new(9), |tensor| Label::new(9).tensor(tensor));
            node.lane.send_blocking(peer, &payload(9, length(tensor)), label, &patient()).unwrap();
        }
    });
    for tensor in tensors() {
        if length(tensor) > 0 {
            // A receiver learns from this what to allocate.
            node.lane.recv(0, peer, blank(0), &patient()).unwrap();
            let probe = node.completion(0);
            assert_eq!((probe.status, probe.tensor), (Err(ErrorKind::TooSmall), tensor));
        }
        assert_eq!(node.expect_payload(peer, 9, length(tensor)).tensor, tensor);
    }
    node.finish(child);
}

fn skip_drops_exactly_one_message(driver: Driver) {
    let (mut node, peer, child) = pair(driver, (), |node, peer, _, ()| {
        for len in WAYS {
            node.lane.skip(0, peer, &patient()).unwrap();
            let skipped = node.success(0);
            assert_eq!((skipped.tag, skipped.len), (1, len));
            node.expect_payload(peer, 2, len);
        }
    });
    for len in WAYS {
        send(&mut node, peer, 1, len, &patient());
        send(&mut node, peer, 2, len, &patient());
        assert_eq!(node.completion(1).status, if len <= INLINE_BYTES { Ok(()) } else { Err(ErrorKind::Declined) });
        node.success(2);
    }
    node.finish(child);
    assert_pool_is_free(&mut node);
}

fn the_counters_add_up(driver: Driver) {
    let (mut node, peer, _child) = pair(driver, (), echo);
    assert_echoes(&mut node, peer, 1);
    assert_fails(node.lane.recv_blocking(peer, &mut [0; 8], &hasty()), ErrorKind::TimedOut, &[]);
    let stats = node.lane.stats();
    assert_eq!((stats.submitted, stats.succeeded, stats.failed), (7, 6, 1));
    assert_eq!(stats.bytes, 2 * WAYS.iter().sum::<usize>() as u64);
}
