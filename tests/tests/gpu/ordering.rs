//! `Options::after`: an operation waits for the caller's kernels, and for no others.

use std::time::Duration;

use spinlane::{Buffer, Device, ErrorKind, Path};
use spinlane_tests::{Driver, gpu_tests, hasty, patient};

use crate::cuda::{GPU, Gpu, assert_holds, filled};
use crate::harness::{FORMS, Form, SLOTS, TENSOR_BYTES, assert_silent, case, gpu_node, linger, pairs};
use crate::partner::{Partner, Tensor, by};
use crate::transfers::exchange;

gpu_tests!(
    a_source_waits_for_its_writer,
    a_destination_waits_for_its_reader,
    a_release_waits_for_its_reader,
    a_dropped_lane_keeps_a_loan_for_its_reader,
    a_slow_stream_delays_no_other,
    a_time_out_behind_a_stream_keeps_no_credit,
);

const LEN: usize = TENSOR_BYTES;
/// The seed of bytes that are about to be replaced.
const OLD: u64 = 999;

fn a_source_waits_for_its_writer(driver: Driver) {
    let (gpu, mut node) = (Gpu::start(), gpu_node(driver));
    let mut partner = Partner::join(&mut node, driver, GPU);
    let streams = [gpu.stream(), gpu.null_stream()];
    let paths = [Path::HostSlot, Path::DeviceSlot, Path::InPlace];
    for (seed, ((form, path), which)) in (1..).zip(pairs(&pairs(&FORMS, &paths), &[0, 1])) {
        case((form, path, which));
        let (stream, source, fresh) = (streams[which], Buffer::shareable(GPU, LEN).unwrap(), filled(GPU, seed, LEN));
        let stall = stream.stall();
        stream.copy(source.as_ptr(), fresh.as_ptr(), LEN);
        let (_, name) = partner.offer(&mut node, form, seed, source, &by(Some(path)).after(stream.handle())).unwrap();
        partner.read(name, Tensor { seed, len: LEN });
        assert_silent(&mut node, seed);
        stall.open();
        assert_eq!(partner.answer(&mut node), Ok(path));
        node.success(seed);
    }
}

fn a_destination_waits_for_its_reader(driver: Driver) {
    let (gpu, mut node) = (Gpu::start(), gpu_node(driver));
    let (mut partner, stream) = (Partner::join(&mut node, driver, GPU), gpu.stream());
    for (seed, (form, path)) in (1..).zip(pairs(&FORMS, &SLOTS)) {
        case((form, path));
        let (destination, seen) = (filled(GPU, OLD, LEN), Buffer::zeroed(GPU, LEN).unwrap());
        let name = partner.write(&mut node, form, Tensor { seed, len: LEN }, Some(path));
        let stall = stream.stall();
        stream.copy(seen.as_ptr(), destination.as_ptr(), LEN);
        partner.fetch(&mut node, name, seed, destination, &patient().after(stream.handle())).unwrap();
        assert_silent(&mut node, seed);
        stall.open();
        assert_holds(&node.success(seed).buffer.unwrap(), seed, LEN);
        assert_holds(&seen, OLD, LEN);
    }
}

fn a_release_waits_for_its_reader(driver: Driver) {
    let (gpu, mut node) = (Gpu::start(), gpu_node(driver));
    let (mut partner, stream) = (Partner::join(&mut node, driver, GPU), gpu.stream());
    // A kernel can read a loan in host memory only if that is pinned.
    let slots = if spinlane::diagnosis::pins_read_only(0).unwrap() { &SLOTS[..] } else { &[Path::DeviceSlot] };
    for (seed, ((form, path), is_cancelled)) in (1..).zip(pairs(&pairs(&FORMS, slots), &[false, true])) {
        case((form, path, is_cancelled));
        let (tensor, seen) = (Tensor { seed, len: LEN }, Buffer::zeroed(GPU, LEN).unwrap());
        let name = partner.write(&mut node, form, tensor, Some(path));
        let (loan, stall) = (partner.lend(&mut node, name), stream.stall());
        stream.copy(seen.as_ptr(), loan.as_ptr(), LEN);
        let release = node.lane.release(seed, loan, &patient().after(stream.handle())).unwrap();
        if is_cancelled {
            node.lane.cancel(release).unwrap();
            let completion = node.completion(seed);
            assert_eq!((completion.status, completion.held), (Err(ErrorKind::Cancelled), true));
        }
        partner.await_write(tensor);
        assert_silent(&mut node, seed);
        assert!(!partner.child.has_news(), "the slot went back while a kernel had yet to read it");
        stall.open();
        if is_cancelled {
            node.released(seed);
        } else {
            node.success(seed);
        }
        assert_eq!(partner.answer(&mut node), if is_cancelled { Err(ErrorKind::Aborted) } else { Ok(path) });
        assert_holds(&seen, seed, LEN);
    }
}

fn a_dropped_lane_keeps_a_loan_for_its_reader(driver: Driver) {
    let (gpu, mut node) = (Gpu::start(), gpu_node(driver));
    let (mut partner, stream) = (Partner::join(&mut node, driver, GPU), gpu.stream());
    let seen = Buffer::zeroed(GPU, LEN).unwrap();
    let name = partner.write(&mut node, Form::Channel, Tensor { seed: 1, len: LEN }, Some(Path::DeviceSlot));
    let (loan, stall) = (partner.lend(&mut node, name), stream.stall());
    stream.copy(seen.as_ptr(), loan.as_ptr(), LEN);
    node.lane.release(1, loan, &patient().after(stream.handle())).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| drop(node));
        std::thread::sleep(Duration::from_millis(200));
        stall.open();
    });
    stream.synchronize();
    assert_holds(&seen, 1, LEN);
}

fn a_slow_stream_delays_no_other(driver: Driver) {
    let (gpu, mut node) = (Gpu::start(), gpu_node(driver));
    let (mut partner, quick) = (Partner::join(&mut node, driver, Device::Cpu), gpu.stream());
    let (mut slow_buffer, mut quick_buffer) = (filled(GPU, 1, LEN), filled(GPU, 2, LEN));
    // With a lane's own, as many streams as the driver has queues for.
    let streams = [(); 10].map(|()| gpu.stream());
    for (index, slow) in streams.into_iter().enumerate() {
        case(index);
        let stall = slow.stall();
        let (_, ticket) = node.lane.put(1, node.endpoint, slow_buffer, &patient().after(slow.handle())).unwrap();
        quick_buffer = exchange(&mut node, &mut partner, quick_buffer);
        let quick_ticket = node.lane.put_blocking(node.endpoint, &quick_buffer, &patient().after(quick.handle()));
        stall.open();
        node.lane.decline_blocking(node.endpoint, &quick_ticket.unwrap(), &patient()).unwrap();
        assert_eq!(partner.read(Some(ticket), Tensor { seed: 1, len: LEN }).answer(&mut node), Ok(Path::HostSlot));
        slow_buffer = node.success(1).buffer.unwrap();
    }
    streams.into_iter().chain([quick]).for_each(|stream| stream.destroy());
}

fn a_time_out_behind_a_stream_keeps_no_credit(driver: Driver) {
    let (gpu, mut node) = (Gpu::start(), gpu_node(driver));
    let (mut partner, stream) = (Partner::join(&mut node, driver, Device::Cpu), gpu.stream());
    let mut source = filled(GPU, 1, LEN);
    let stall = stream.stall();
    for (token, form) in (0..10).zip(FORMS.into_iter().cycle()) {
        partner.offer(&mut node, form, token, source, &hasty().after(stream.handle())).unwrap();
        let completion = node.completion(token);
        assert_eq!((completion.status, completion.held), (Err(ErrorKind::TimedOut), false));
        source = completion.buffer.unwrap();
    }
    node.await_credit(0);
    stall.open();
    linger(&mut node);
    assert!(node.unread.is_empty(), "{:?}", node.unread);
    exchange(&mut node, &mut partner, source);
}
