//! Requests and replies in GPU memory, in the order of streams.

use std::time::{Duration, Instant};

use spinlane::rpc::{Backend, Call, OP_ECHO};
use spinlane::{Buffer, ErrorKind};
use spinlane_tests::*;

use crate::cuda::{GPU, Gpu, assert_holds, filled};
use crate::fixtures::*;

const LEN: usize = 90_001;

gpu_tests!(super::run =>
    parts_and_ranges_lie_on_either_side,
    a_call_starts_after_its_stream,
    a_stream_waits_for_the_parts,
    a_gated_call_ends_on_time_and_no_late_reply_reaches_the_gpu,
);

fn run(test: fn(&Gpu, &Service, &mut Caller)) {
    let gpu = Gpu::start();
    // Freeing pinned memory waits for kernels, and would hold up the next case's stalled stream.
    let mut finished = Vec::new();
    for (backend, driver) in
        [Backend::Tcp, Backend::SharedMemory].into_iter().flat_map(|b| Driver::BOTH.map(|d| (b, d)))
    {
        let service = Case { backend, driver }.serve();
        let node = Node::with(&driver.config().device(GPU), &small_endpoint().device_pool_bytes(0));
        let mut caller = Caller::connect(node, &service.client_config());
        println!("{backend}, driven by {driver:?}");
        test(&gpu, &service, &mut caller);
        finished.push(caller);
    }
}

/// Drives the lane for long enough that what must not happen would.
fn assert_nothing_is_sent(service: &Service, caller: &mut Caller) {
    let start = Instant::now();
    caller.drive_until("a moment has passed", |_| start.elapsed() > Duration::from_millis(50));
    assert!(service.kept.try_recv().is_err() && caller.unread.is_empty());
}

fn parts_and_ranges_lie_on_either_side(_: &Gpu, _: &Service, caller: &mut Caller) {
    let (whole, client) = (payload(1, LEN), caller.client);
    let (mut host, mut call) = (Buffer::from(vec![0; 5000]), Call::new(COPY));
    call.part(&whole[..32]).part_in(32..50_000).part(&whole[50_000..60_000]).part_in(60_000..LEN);
    // SAFETY: `host` outlives the call.
    unsafe { call.reply_in(5000..LEN).reply_lent(&host) };
    caller.submit(1, &call, filled(GPU, 1, LEN), &patient());
    let mut landed = vec![0; LEN - 5000];
    caller.success(1).buffer.unwrap().read(5000, &mut landed).unwrap();
    assert!(landed == whole[..LEN - 5000] && host.as_mut_slice().unwrap() == &whole[LEN - 5000..]);

    let (source, mut reply) = (filled(GPU, 2, LEN), filled(GPU, 3, LEN));
    caller.lane.rpc_call_blocking(client, Call::new(OP_ECHO).part(&source), &mut reply, &patient()).unwrap();
    assert_holds(&reply, 2, LEN);
    let borrowed = caller.lane.rpc_call(1, client, Call::new(COPY).part(&source), reply, &patient());
    assert_eq!(borrowed.unwrap_err().error.kind(), ErrorKind::InvalidArgument);
}

/// One kernel has yet to write the request, and another to read what the reply overwrites.
fn a_call_starts_after_its_stream(gpu: &Gpu, service: &Service, caller: &mut Caller) {
    let (stream, fresh, buffer) = (gpu.stream(), filled(GPU, 4, LEN), filled(GPU, 5, LEN));
    let witness = Buffer::zeroed(GPU, LEN).unwrap();
    let stall = stream.stall();
    stream.copy(witness.as_ptr(), buffer.as_ptr(), LEN);
    stream.copy(buffer.as_ptr(), fresh.as_ptr(), LEN);
    caller.submit(1, Call::new(KEEP).generation(6).part_in(0..LEN), buffer, &patient().after(stream.handle()));
    caller.submit(2, &Call::new(KEEP), vec![], &patient());
    assert_nothing_is_sent(service, caller);
    stall.open();
    let request = service.next_kept(caller);
    assert_payload(request.payload(), 4, LEN);
    fill(request);
    assert_holds(&caller.success(1).buffer.unwrap(), 6, LEN);
    assert_holds(&witness, 5, LEN);
    fill(service.next_kept(caller));
    caller.success(2);
}

/// Kernels write both parts before the call, and overwrite the GPU's right after it.
fn a_stream_waits_for_the_parts(gpu: &Gpu, service: &Service, caller: &mut Caller) {
    let (fresh, next, part) = (filled(GPU, 7, LEN), filled(GPU, 8, LEN), filled(GPU, 9, LEN));
    let (stream, other, host) = (gpu.stream(), gpu.stream(), Buffer::pinned(GPU, 100).unwrap());
    let stall = stream.stall();
    stream.copy(part.as_ptr(), fresh.as_ptr(), LEN);
    stream.copy(host.as_ptr(), fresh.as_ptr(), 100);
    let (options, mut call) = (patient().after(stream.handle()).then(other.handle()), Call::new(KEEP));
    // SAFETY: both outlive the call, and the streams order the kernels that touch them.
    caller.submit(1, unsafe { call.part_lent(&host).part_lent(&part) }, vec![0; 8], &options);
    other.copy(part.as_ptr(), next.as_ptr(), LEN);
    assert_nothing_is_sent(service, caller);
    stall.open();
    let request = service.next_kept(caller);
    assert!(request.payload() == [&payload(7, LEN)[..100], &payload(7, LEN)].concat());
    fill(request);
    caller.success(1);
    other.synchronize();
    assert_holds(&part, 8, LEN);
    let refused = caller.node.lane.rpc_call(2, caller.client, &Call::new(COPY), next, &options);
    assert_eq!(refused.unwrap_err().error.kind(), ErrorKind::NotReady);
}

fn a_gated_call_ends_on_time_and_no_late_reply_reaches_the_gpu(gpu: &Gpu, service: &Service, caller: &mut Caller) {
    let (stream, buffer, mut call) = (gpu.stream(), filled(GPU, 10, LEN), Call::new(KEEP));
    call.part_in(0..LEN).abandon_when_late();
    let stall = stream.stall();
    caller.submit(1, &call, buffer, &hasty().after(stream.handle()));
    let gated = caller.completion(1);
    stall.open();
    assert_eq!((gated.status, gated.held), (Err(ErrorKind::TimedOut), false));
    assert_nothing_is_sent(service, caller);

    let operation = caller.submit(2, &call, gated.buffer.unwrap(), &patient());
    let request = service.next_kept(caller);
    caller.lane.cancel(operation).unwrap();
    assert!(caller.completion(2).held);
    fill(request);
    let buffer = caller.released(2).unwrap();
    caller.assert_works();
    assert_holds(&buffer, 10, LEN);
}
