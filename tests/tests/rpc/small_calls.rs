//! Over shared memory, a small call's request leaves before the call is recorded.

use spinlane::rpc::{Backend, Call, MAX_INFLIGHT};
use spinlane::{ErrorKind, Path};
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
