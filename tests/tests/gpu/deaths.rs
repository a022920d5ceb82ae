//! A peer is killed while the GPU has a part in its messages.

use spinlane::{Buffer, Device, ErrorKind, Path};
use spinlane_tests::{Driver, POOL_BYTES, assert_payload, gpu_tests, lent, patient};

use crate::cuda::{GPU, Gpu, filled};
use crate::harness::{Form, TENSOR_BYTES, assert_silent, gpu_node, linger};
use crate::partner::{Partner, Tensor, by};
use crate::transfers::exchange;

gpu_tests!(a_killed_reader_keeps_no_credit, a_killed_writer_fails_its_reader, a_running_kernel_hides_no_death);

const LEN: usize = TENSOR_BYTES;

fn a_killed_reader_keeps_no_credit(driver: Driver) {
    let mut node = gpu_node(driver);
    let mut partner = Partner::join(&mut node, driver, GPU);
    let mut offer = |form, seed, len, path| {
        partner.offer(&mut node, form, seed, filled(GPU, seed, len), &by(Some(path))).unwrap().1
    };
    let borrowed = offer(Form::Ticket, 1, LEN, Path::DeviceSlot);
    offer(Form::Channel, 2, LEN, Path::HostSlot);
    offer(Form::Channel, 3, 2 * POOL_BYTES, Path::DeviceSlot);
    assert_eq!(partner.borrow(borrowed, Tensor { seed: 1, len: LEN }).answer(&mut node), Ok(Path::DeviceSlot));
    partner.read_for_ever(&mut node, None, Tensor { seed: 2, len: LEN });
    assert!(node.info().credit_bytes > 2 * LEN);

    partner.child.kill();
    assert_eq!(node.departure(partner.peer), ErrorKind::PeerGone);
    for token in 1..=3 {
        assert_eq!(node.completion(token).status, Err(ErrorKind::PeerGone));
    }
    node.await_credit(0);
    for device in [Device::Cpu, GPU] {
        node.lane.reserve_blocking(node.endpoint, device, POOL_BYTES, &patient()).unwrap();
    }
}

fn a_killed_writer_fails_its_reader(driver: Driver) {
    let mut node = gpu_node(driver);
    let mut partner = Partner::join(&mut node, driver, GPU);
    let name = partner.write(&mut node, Form::Ticket, Tensor { seed: 1, len: LEN }, Some(Path::DeviceSlot));
    let loan = partner.lend(&mut node, name);

    // It can write one window of this before it is stopped, and no more.
    let streamed = Tensor { seed: 2, len: 2 * POOL_BYTES };
    partner.write(&mut node, Form::Channel, streamed, Some(Path::DeviceSlot));
    linger(&mut node);
    partner.child.stop();
    partner.fetch(&mut node, None, 2, Buffer::zeroed(GPU, streamed.len).unwrap(), &patient()).unwrap();
    assert_silent(&mut node, 2);

    partner.child.kill();
    let completion = node.completion(2);
    assert_eq!(completion.status, Err(ErrorKind::PeerGone));
    let mut buffer = completion.buffer.or_else(|| node.released(2)).unwrap();
    assert_payload(&lent(&loan), 1, LEN);
    drop(loan);

    let mut successor = Partner::join(&mut node, driver, Device::Cpu);
    buffer.set_len(LEN).unwrap();
    exchange(&mut node, &mut successor, buffer);
}

/// Unpinning a dead peer's pool waits for the kernel, and the driver makes other CUDA calls wait
/// with it. Deaths and host messages need none.
fn a_running_kernel_hides_no_death(driver: Driver) {
    let (gpu, mut node) = (Gpu::start(), gpu_node(driver));
    let [first, second, mut survivor] = [(); 3].map(|()| Partner::join(&mut node, driver, Device::Cpu));
    let mut buffer = filled(Device::Cpu, 0, LEN);
    let stall = gpu.stream().stall();
    for (index, mut doomed) in [first, second].into_iter().enumerate() {
        crate::harness::case(index);
        doomed.child.kill();
        assert_eq!(node.departure(doomed.peer), ErrorKind::PeerGone);
        linger(&mut node);
        buffer = exchange(&mut node, &mut survivor, buffer);
    }
    stall.open();
    exchange(&mut node, &mut survivor, filled(GPU, 0, LEN));
}
