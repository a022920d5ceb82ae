//! `Options::then`: the caller's stream waits for an operation.

use spinlane::{Buffer, Device, ErrorKind, Options, Path};
use spinlane_tests::{Driver, Node, POOL_BYTES, gpu_tests, patient};

use crate::cuda::{GPU, Gpu, HostStream, assert_holds, filled};
use crate::harness::{FORMS, Form, SLOTS, TENSOR_BYTES, assert_silent, case, gpu_node, linger, pairs};
use crate::partner::{Partner, Tensor, by, when_ready};
use crate::transfers::exchange;

gpu_tests!(
    a_stream_waits_for_a_source,
    a_stream_waits_for_a_destination,
    a_refusal_changes_nothing,
    a_queued_copy_is_held_until_it_has_run,
    a_queued_copy_delays_no_other,
    a_later_receive_into_host_memory_leaves_the_stream_alone,
);

const LEN: usize = TENSOR_BYTES;
const OLD: u64 = 999;

/// The streams for `after` and `then`: one stream, two, and the null stream as either or both.
fn stream_pairs(gpu: &Gpu) -> [(HostStream<'_>, HostStream<'_>); 5] {
    let (first, second, null) = (gpu.stream(), gpu.stream(), gpu.null_stream());
    [(first, first), (first, second), (null, null), (null, first), (first, null)]
}

fn between(after: HostStream<'_>, then: HostStream<'_>, path: Option<Path>) -> Options {
    by(path).after(after.handle()).then(then.handle())
}

fn a_stream_waits_for_a_source(driver: Driver) {
    let (gpu, mut node) = (Gpu::start(), gpu_node(driver));
    let mut partner = Partner::join(&mut node, driver, GPU);
    let next = filled(GPU, OLD, LEN);
    for (seed, ((form, path), (after, then))) in (1..).zip(pairs(&pairs(&FORMS, &SLOTS), &stream_pairs(&gpu))) {
        case((form, path, after.raw, then.raw));
        let (source, fresh) = (Buffer::zeroed(GPU, LEN).unwrap(), filled(GPU, seed, LEN));
        let (address, stall) = (source.as_ptr(), after.stall());
        after.copy(address, fresh.as_ptr(), LEN);
        let (_, name) = partner.offer(&mut node, form, seed, source, &between(after, then, Some(path))).unwrap();
        then.copy(address, next.as_ptr(), LEN);
        assert_silent(&mut node, seed);
        assert!(!then.is_idle());
        stall.open();
        // The lane is not polled meanwhile.
        then.synchronize();
        assert_eq!(partner.read(name, Tensor { seed, len: LEN }).answer(&mut node), Ok(path));
        assert_holds(&node.success(seed).buffer.unwrap(), OLD, LEN);
    }
}

/// The second receive has the first one's slot, and is short until it meets a message on the GPU.
fn a_later_receive_into_host_memory_leaves_the_stream_alone(driver: Driver) {
    let (gpu, mut node) = (Gpu::start(), gpu_node(driver));
    let (mut partner, stream) = (Partner::join(&mut node, driver, GPU), gpu.stream());
    let name = partner.write(&mut node, Form::Channel, Tensor { seed: 1, len: LEN }, Some(Path::DeviceSlot));
    let options = between(stream, stream, None);
    when_ready(&mut node, filled(GPU, OLD, LEN), |node, to| partner.fetch(node, name, 1, to, &options));
    let _first = node.success(1);
    let name = partner.write(&mut node, Form::Channel, Tensor { seed: 2, len: LEN }, Some(Path::DeviceSlot));
    let stall = stream.stall();
    partner.fetch(&mut node, name, 2, filled(Device::Cpu, OLD, LEN), &patient()).unwrap();
    let received = node.success(2).buffer.unwrap();
    assert!(!stream.is_idle());
    stall.open();
    assert_holds(&received, 2, LEN);
}

fn a_stream_waits_for_a_destination(driver: Driver) {
    let (gpu, mut node) = (Gpu::start(), gpu_node(driver));
    let mut partner = Partner::join(&mut node, driver, GPU);
    let (before, later) = (Buffer::zeroed(GPU, LEN).unwrap(), Buffer::zeroed(GPU, LEN).unwrap());
    let mut routes = pairs(&FORMS, &SLOTS);
    routes.push((Form::Channel, Path::Inline));
    for (seed, ((form, path), (after, then))) in (1..).zip(pairs(&routes, &stream_pairs(&gpu))) {
        case((form, path, after.raw, then.raw));
        let len;
        (partner.memory, len) = if path == Path::Inline { (Device::Cpu, 100) } else { (GPU, LEN) };
        let destination = filled(GPU, OLD + seed, len);
        let name = partner.write(&mut node, form, Tensor { seed, len }, Some(path));
        let (address, stall) = (destination.as_ptr(), after.stall());
        after.copy(before.as_ptr(), address, len);
        when_ready(&mut node, destination, |node, to| partner.fetch(node, name, seed, to, &between(after, then, None)));
        then.copy(later.as_ptr(), address, len);
        assert!(!then.is_idle());
        stall.open();
        then.synchronize();
        assert_holds(&before, OLD + seed, len);
        assert_holds(&later, seed, len);
        assert_eq!(node.success(seed).path, Some(path));
    }
}

fn a_refusal_changes_nothing(driver: Driver) {
    let (gpu, mut node) = (Gpu::start(), gpu_node(driver));
    let (mut partner, stream) = (Partner::join(&mut node, driver, Device::Cpu), gpu.stream());
    let options = patient().then(stream.handle());
    let check = |node: &mut Node, refused: spinlane::Refused, reason, credit_bytes| {
        assert_eq!(refused.error.kind(), reason, "{refused}");
        linger(node);
        assert!(node.unread.is_empty() && stream.is_idle(), "{:?}", node.unread);
        assert_eq!(node.info().credit_bytes, credit_bytes);
        assert_holds(&refused.returned, 1, refused.returned.len());
        refused.returned
    };

    let refused = partner.fetch(&mut node, None, 1, filled(GPU, 1, LEN), &options).unwrap_err();
    let mut buffer = check(&mut node, refused, ErrorKind::NotReady, 0);

    let whole_pool = node.lane.reserve_blocking(node.endpoint, Device::Cpu, POOL_BYTES, &patient()).unwrap();
    for form in FORMS {
        let refused = partner.offer(&mut node, form, 1, buffer, &options).unwrap_err();
        buffer = check(&mut node, refused, ErrorKind::NotReady, POOL_BYTES);
    }
    drop(whole_pool);
    node.await_credit(0);

    let refused = partner.offer(&mut node, Form::Channel, 1, filled(GPU, 1, POOL_BYTES + 1), &options).unwrap_err();
    check(&mut node, refused, ErrorKind::TooLarge, 0);
    let refused = partner.offer(&mut node, Form::Channel, 1, filled(Device::Cpu, 1, LEN), &options).unwrap_err();
    check(&mut node, refused, ErrorKind::InvalidArgument, 0);

    // No refused message is in the channel, and no refused receive takes one.
    let buffer = exchange(&mut node, &mut partner, buffer);
    let tensor = Tensor { seed: 2, len: LEN };
    partner.write(&mut node, Form::Channel, tensor, None);
    let address = buffer.as_ptr();
    let seen = Buffer::zeroed(GPU, LEN).unwrap();
    when_ready(&mut node, buffer, |node, to| node.lane.recv(2, node.endpoint, to, &options));
    stream.copy(seen.as_ptr(), address, LEN);
    stream.synchronize();
    assert_holds(&seen, tensor.seed, LEN);
}

fn a_queued_copy_is_held_until_it_has_run(driver: Driver) {
    let (gpu, mut node) = (Gpu::start(), gpu_node(driver));
    let (mut partner, stream) = (Partner::join(&mut node, driver, Device::Cpu), gpu.stream());
    let (mut buffer, options) = (filled(GPU, OLD, LEN), between(stream, stream, None));
    for (seed, (form, is_reading)) in (1..).zip(pairs(&FORMS, &[false, true])) {
        case((form, is_reading));
        let (tensor, stall) = (Tensor { seed, len: LEN }, stream.stall());
        let operation = if is_reading {
            let name = partner.write(&mut node, form, tensor, None);
            when_ready(&mut node, buffer, |node, to| partner.fetch(node, name, seed, to, &options))
        } else {
            partner.offer(&mut node, form, seed, buffer, &options).unwrap().0
        };
        node.lane.cancel(operation).unwrap();
        let completion = node.completion(seed);
        assert_eq!((completion.status, completion.held), (Err(ErrorKind::Cancelled), true));
        assert!(completion.buffer.is_none());
        assert_silent(&mut node, seed);
        assert_eq!(node.info().credit_bytes == 0, is_reading, "the GPU has yet to write a source's slot");
        stall.open();
        buffer = node.released(seed).unwrap();
        node.await_credit(0);
        if is_reading {
            assert_eq!(partner.await_write(tensor).answer(&mut node), Err(ErrorKind::Aborted));
        }
    }
    exchange(&mut node, &mut partner, buffer);
}

fn a_queued_copy_delays_no_other(driver: Driver) {
    let (gpu, mut node) = (Gpu::start(), gpu_node(driver));
    let mut partner = Partner::join(&mut node, driver, Device::Cpu);
    let (mut slow_buffer, mut quick_buffer) = (filled(GPU, 1, LEN), filled(GPU, 2, LEN));
    // More than the lane has side streams, and with its own as many as the driver has queues for.
    let streams = [(); 10].map(|()| gpu.stream());
    for (index, is_one_stream) in pairs(&Vec::from_iter(0..9), &[true, false]) {
        case((index, is_one_stream));
        let after = streams[index];
        let (then, stall) = (if is_one_stream { after } else { streams[9] }, after.stall());
        let (_, name) = partner.offer(&mut node, Form::Ticket, 1, slow_buffer, &between(after, then, None)).unwrap();
        quick_buffer = exchange(&mut node, &mut partner, quick_buffer);
        stall.open();
        assert_eq!(partner.read(name, Tensor { seed: 1, len: LEN }).answer(&mut node), Ok(Path::HostSlot));
        slow_buffer = node.success(1).buffer.unwrap();
    }
    streams.into_iter().for_each(|stream| stream.destroy());
}
