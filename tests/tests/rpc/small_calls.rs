//! Over shared memory, a small call's request leaves before the call is recorded.

use std::sync::{Arc, Barrier};

use spinlane::rpc::{Backend, Call, MAX_INFLIGHT, Request};
use spinlane::{Engine, ErrorKind, Path};
use spinlane_tests::*;

use crate::fixtures::*;

const CASE: Case = Case { backend: Backend::SharedMemory, driver: Driver::Caller };

#[test]
fn the_server_sees_nothing_of_one_that_is_refused() {
    let service = CASE.serve();
    for (max_operations, max_inflight) in [(2, 3), (3, 2)] {
        let node = Node::with(&CASE.driver.config().max_operations(max_operations), &small_endpoint());
        let config = service.client_config().max_request_bytes(10).max_reply_bytes(20).max_inflight(max_inflight);
        let mut caller = Caller::connect(node, &config);
        let refusal = |caller: &mut Caller, call: &Call<'_>, options| {
            caller.node.lane.rpc_call(0, caller.client, call, vec![0; 30].into(), &options).unwrap_err().error.kind()
        };
        for (call, options, reason) in [
            (&*Call::new(KEEP).part_in(0..11), patient(), ErrorKind::TooLarge),
            (Call::new(KEEP).reply_in(0..21), patient(), ErrorKind::TooLarge),
            (Call::new(KEEP).part_in(25..31), patient(), ErrorKind::InvalidArgument),
            (Call::new(KEEP).reply_in(25..31), patient(), ErrorKind::InvalidArgument),
            (Call::new(KEEP).part_in_place(5), patient(), ErrorKind::InvalidArgument),
            (&Call::new(KEEP), patient().path(Path::RpcTcp), ErrorKind::PathUnavailable),
        ] {
            assert_eq!(refusal(&mut caller, call, options), reason, "{call:?}");
        }
        caller.submit(1, Call::new(KEEP).generation(1), vec![0; 30], &patient());
        caller.submit(2, Call::new(KEEP).generation(2), vec![0; 30], &patient());
        assert_eq!(refusal(&mut caller, &Call::new(KEEP), patient()), ErrorKind::Full);
        for number in [1, 2] {
            let request = service.next_kept(&mut caller);
            assert_eq!((request.id(), request.generation()), (number, number));
            fill(request);
            assert_payload(received(&caller.success(number)), number, 20);
        }
        assert_eq!(caller.try_call(), Ok(()));
    }
}

/// Any other call gathers its parts in its payload area first.
#[test]
fn one_goes_straight_from_its_part_to_the_ring() {
    let service = CASE.serve();
    let mut caller = CASE.connect(&service.client_config().max_inflight(1));
    for (len, is_short) in [(64, true), (192, true), (193, false)] {
        caller.node.lane.rpc_payload(caller.client).unwrap().fill(CANARY);
        caller.submit(1, Call::new(COPY).part(&payload(1, len)), vec![0; len], &patient());
        assert_payload(received(&caller.success(1)), 1, len);
        assert_eq!(caller.call(Call::new(COPY).part(&payload(2, len)), &mut vec![0; len]).unwrap().len, len);
        assert_eq!(is_canary(&caller.node.lane.rpc_payload(caller.client).unwrap()[..len]), is_short, "{len} bytes");
    }
}

/// The second client asks while the first one's handler runs, and its own handler waits until the first has its reply.
#[test]
fn a_long_answer_to_one_does_not_wait_for_another_clients_handler() {
    arm_watchdog();
    let core = rustix::thread::sched_getcpu();
    let server = Engine::new().unwrap().rpc_server(&CASE.server_config().workers_on([core])).unwrap();
    let meeting = Arc::new(Barrier::new(2));
    let in_handler = meeting.clone();
    let handler = move |request: Request| {
        in_handler.wait();
        in_handler.wait();
        fill(request);
    };
    server.start(handler).unwrap();
    let mut callers = [(); 2].map(|()| CASE.connect(&client_config(&server.urls()[0])));
    // Which connection has the next turn depends on their order, and on which of them is hot.
    for round in 0..8 {
        callers.rotate_left(round % 2);
        let [first, second] = &mut callers;
        first.submit(1, Call::new(FILL).generation(1), vec![0; 4096], &patient());
        meeting.wait();
        second.submit(2, Call::new(FILL).generation(2), vec![0; 64], &patient());
        meeting.wait();
        meeting.wait();
        assert_payload(received(&first.success(1)), 1, 4096);
        meeting.wait();
        second.success(2);
    }
}

#[test]
fn one_may_lie_in_the_payload_area() {
    let (_service, mut caller) = CASE.pair();
    for seed in 0..3 {
        caller.node.lane.rpc_payload(caller.client).unwrap()[..64].copy_from_slice(&payload(seed, 64));
        caller.submit(seed, Call::new(COPY).part_in_place(64), vec![0; 64], &patient());
    }
    (0..3).for_each(|seed| assert_payload(received(&caller.success(seed)), seed, 64));
}

#[test]
fn one_does_not_overtake_a_large_call_that_is_still_leaving() {
    const LEN: usize = 4 << 20;
    let service = CASE.serve();
    let mut caller = CASE.connect(&service.client_config().max_request_bytes(LEN));
    caller.submit(1, Call::new(COPY).part_in(0..LEN).reply_in(0..64), payload(1, LEN), &patient());
    caller.submit(2, Call::new(COPY).part(&payload(2, 64)), vec![0; 64], &patient());
    let [first, second] = [(); 2].map(|()| caller.next_completion());
    assert_eq!((first.token, first.status, second.token), (1, Ok(()), 2));
    assert_payload(received(&second), 2, 64);
}

/// Slots come back in eights, so after three calls the ring towards the client lacks room for the 62nd reply.
#[test]
fn an_answer_waits_for_room_in_a_full_ring() {
    let service = Service::start(&CASE.server_config().max_inflight(MAX_INFLIGHT));
    let mut caller = CASE.connect(&service.client_config().max_inflight(MAX_INFLIGHT));
    (0..3).for_each(|_| caller.try_call().unwrap());
    for seed in 1..=MAX_INFLIGHT as u64 {
        caller.submit(seed, Call::new(COPY).part(&payload(seed, 64)), vec![0; 64], &patient());
        eventually("the server has answered", || service.server.stats().requests >= 3 + seed.min(62));
    }
    (1..=MAX_INFLIGHT as u64).for_each(|seed| assert_payload(received(&caller.success(seed)), seed, 64));
}
