//! Requests and replies arrive whole, and where they belong.

use spinlane::rpc::{Backend, Call, MAX_INFLIGHT, OP_ECHO};
use spinlane::{Buffer, ErrorKind};
use spinlane_tests::*;

use crate::fixtures::*;

on_every_backend!(
    every_length_comes_back,
    sixteen_parts_of_every_kind_are_gathered_in_order,
    a_reply_fills_sixteen_ranges_in_order_and_nothing_else,
    sixty_four_calls_are_in_flight_at_once,
    calls_beyond_the_servers_grant_wait_their_turn,
    large_requests_and_replies_cross_without_deadlock,
    a_seeded_mix_is_right_at_the_instant_of_completion,
    one_worker_serves_many_connections,
);

/// The lengths straddle each threshold: inline slots, direct parts, the socket's buffer and chunks.
fn every_length_comes_back(case: Case) {
    let (_service, mut caller) = case.pair();
    let mut reply = vec![0; LIMIT];
    for len in [0, 1, 64, 184, 185, 192, 193, 4095, 4096, 16_320, 16_384, 32_704, 32_705, LIMIT] {
        for op in [OP_ECHO, COPY] {
            let seed = len as u64 + u64::from(op);
            let done = caller.call(Call::new(op).generation(seed).part(&payload(seed, len)), &mut reply).unwrap();
            assert_eq!((done.tag, done.path, done.reply.unwrap().status), (seed, Some(case.path(false)), 0));
            assert_payload(&reply[..done.len], seed, len);
        }
    }
    let cut = caller.call(Call::new(OP_ECHO).part(b"abcdef"), &mut reply[..4]).unwrap();
    assert_eq!(&reply[..cut.len], b"abcd");
}

fn sixteen_parts_of_every_kind_are_gathered_in_order(case: Case) {
    let (_service, mut caller) = case.pair();
    let (whole, client, mut call) = (payload(1, LIMIT), caller.client, Call::new(COPY));
    let (mut lent, mut end) = (Vec::new(), 0);
    for (index, len) in [3, 9000, 0, 5000].into_iter().flat_map(|len| [len; 4]).enumerate() {
        let bytes = end..end + len;
        end += len;
        match index % 4 {
            0 => call.part(&whole[bytes]),
            1 => call.part_in(bytes),
            2 => {
                caller.lane.rpc_payload(client).unwrap()[bytes.clone()].copy_from_slice(&whole[bytes]);
                call.part_in_place(len)
            }
            _ => {
                lent.push(Buffer::from(whole[bytes].to_vec()));
                // SAFETY: `lent` outlives the call.
                unsafe { call.part_lent(lent.last().unwrap()) }
            }
        };
    }
    // The reply overwrites the very buffer that some parts lie in.
    caller.submit(1, call.reply_in(1..1 + end), whole.clone(), &patient());
    let done = caller.success(1);
    assert!(done.len == end && bytes_of(&done.buffer.unwrap())[1..][..end] == whole[..end]);
}

fn a_reply_fills_sixteen_ranges_in_order_and_nothing_else(case: Case) {
    let (_service, mut caller) = case.pair();
    let ranges: Vec<_> = (0..16).rev().map(|index| 5000 * index + 1..5000 * index + 1 + 301 * index).collect();
    let capacity: usize = ranges.iter().map(|range| range.len()).sum();
    for (is_registered, len) in [(false, capacity), (true, capacity), (false, 10_000), (true, 10_000)] {
        let (request, mut call) = (payload(2, len), Call::new(COPY));
        ranges.iter().fold(call.part(&request), |call, range| call.reply_in(range.clone()));
        let buffer = if is_registered { caller.registered(LIMIT) } else { vec![CANARY; LIMIT].into() };
        caller.submit(1, &call, buffer, &patient());
        let (done, mut expected) = (caller.success(1), vec![CANARY; LIMIT]);
        ranges.iter().cloned().flatten().zip(&request).for_each(|(offset, &byte)| expected[offset] = byte);
        assert_eq!((done.len, done.path), (len, Some(case.path(is_registered))));
        assert!(bytes_of(&done.buffer.unwrap()) == expected, "{len} bytes, registered: {is_registered}");
    }
}

fn sixty_four_calls_are_in_flight_at_once(case: Case) {
    let service = case.serve();
    let config = service.client_config().max_inflight(MAX_INFLIGHT).max_request_bytes(64).max_reply_bytes(100);
    let (mut caller, tokens) = (case.connect(&config), 0..MAX_INFLIGHT as u64);
    for token in tokens.clone() {
        caller.submit(token, Call::new(KEEP).generation(token), vec![0; 100], &patient());
    }
    let kept: Vec<_> = tokens.clone().map(|_| service.next_kept(&mut caller)).collect();
    let refused =
        caller.node.lane.rpc_call(99, caller.client, &Call::new(COPY), vec![7].into(), &patient()).unwrap_err();
    assert_eq!((refused.error.kind(), bytes_of(&refused.returned)), (ErrorKind::Full, &[7][..]));
    kept.into_iter().rev().for_each(fill);
    for token in tokens {
        let done = caller.next_completion();
        assert_eq!(done.token, token);
        assert_payload(received(&done), token, 100);
    }
}

fn calls_beyond_the_servers_grant_wait_their_turn(case: Case) {
    let service = Service::start(&case.server_config().max_inflight(2));
    let mut caller = case.connect(&service.client_config().max_inflight(7));
    assert_eq!(caller.lane.rpc_info(caller.client).unwrap().granted_inflight, 2);
    for token in 0..7 {
        caller.submit(token, Call::new(FILL).generation(token), vec![0; 999], &patient());
    }
    (0..7).for_each(|token| assert_payload(received(&caller.next_completion()), token, 999));
}

/// Every request is submitted before any reply is read, and each is more than the sockets hold.
fn large_requests_and_replies_cross_without_deadlock(case: Case) {
    let (len, calls) = if case.driver == Driver::Caller { (16 << 20, 2) } else { (1 << 20, 12) };
    let service = case.serve();
    let mut caller =
        case.connect(&service.client_config().max_request_bytes(len).max_reply_bytes(len).max_inflight(calls));
    let whole = payload(3, len + calls);
    for shift in 0..calls {
        let op = [OP_ECHO, COPY][shift % 2];
        caller.submit(shift as u64, Call::new(op).part(&whole[shift..][..len]), vec![0; len], &patient());
    }
    (0..calls).for_each(|shift| assert!(received(&caller.next_completion()) == &whole[shift..][..len], "call {shift}"));
}

fn a_seeded_mix_is_right_at_the_instant_of_completion(case: Case) {
    const MAX_LEN: usize = 2 << 20;
    let (service, mut rng) = (case.serve(), Rng::new(5));
    let mut caller = case.connect(&service.client_config().max_request_bytes(MAX_LEN).max_reply_bytes(MAX_LEN));
    let (whole, total) = (payload(4, 2 * MAX_LEN), if case.backend == Backend::Rdma { 60 } else { 400 });
    let mut buffers = vec![caller.registered(MAX_LEN), caller.registered(MAX_LEN), vec![0; MAX_LEN].into()];
    let mut expected = std::collections::VecDeque::new();
    for token in 0..total + 3 {
        if let Some(buffer) = buffers.pop().filter(|_| token < total) {
            let bound = rng.pick(&[300, 300, 70_000, MAX_LEN]);
            let request = &whole[rng.below(MAX_LEN)..][..rng.below(bound)];
            caller.submit(token, Call::new(rng.pick(&[OP_ECHO, COPY])).part(request), buffer, &patient());
            expected.push_back(request);
        }
        if buffers.is_empty()
            && let Some(request) = expected.pop_front()
        {
            let done = caller.next_completion();
            assert!(received(&done) == request, "call {}", done.token);
            buffers.extend(done.buffer);
        }
    }
    assert_eq!((expected.len(), service.server.stats().requests), (0, total));
}

/// More than 64, so that some share their bit in the worker's news.
fn one_worker_serves_many_connections(case: Case) {
    let (service, mut node) = (case.serve(), Node::open(case.driver));
    let config = service.client_config().max_inflight(1).max_request_bytes(0).max_reply_bytes(50);
    let count = if case.backend == Backend::Rdma { 6 } else { 70 };
    let clients: Vec<_> = (0..count).map(|_| node.lane.rpc_open(&config).unwrap()).collect();
    for &client in &clients {
        node.lane.rpc_connect(0, client, &patient()).unwrap();
    }
    clients.iter().for_each(|_| drop(node.success(0)));
    for op in [FILL, KEEP, FILL] {
        for (&client, token) in clients.iter().zip(1..) {
            node.lane.rpc_call(token, client, Call::new(op).generation(token), vec![0; 50].into(), &patient()).unwrap();
        }
        let kept: Vec<_> = clients.iter().filter(|_| op == KEEP).map(|_| service.next_kept(&mut node)).collect();
        kept.into_iter().for_each(fill);
        (1..=count).for_each(|token| assert_payload(received(&node.completion(token)), token, 50));
    }
    clients.into_iter().for_each(|client| node.lane.rpc_close(client).unwrap());
    service.await_open_connections(0);
}
