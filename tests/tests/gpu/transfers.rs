//! Every byte arrives, by the path that is reported.

use spinlane::{Buffer, Device, EndpointConfig, ErrorKind, Path};
use spinlane_tests::{Driver, Node, POOL_BYTES, QUOTA_BYTES, gpu_tests, patient, payload};

use crate::cuda::{GPU, Gpu, assert_holds, filled, refill};
use crate::harness::{DEVICES, FORMS, Form, SLOTS, TENSOR_BYTES, case, gpu_node, lane_config, pairs};
use crate::partner::{Partner, Tensor, by};

gpu_tests!(
    every_pairing_by_channel,
    every_pairing_by_ticket,
    large_tensors_choose_their_slot,
    a_lane_without_a_gpu_reads_host_slots_only,
    data_has_landed_at_completion,
    a_tensor_may_span_allocations_or_share_one,
);

/// Sends or puts `source` and has the partner read it. Returns the buffer, and the path that both
/// sides report.
#[track_caller]
pub fn deliver(
    node: &mut Node,
    partner: &mut Partner,
    form: Form,
    (source, seed): (Buffer, u64),
    path: Option<Path>,
) -> (Buffer, Path) {
    let tensor = Tensor { seed, len: source.len() };
    let (_, name) = partner.offer(node, form, seed, source, &by(path)).unwrap();
    let taken = partner.read(name, tensor).answer(node).unwrap();
    let completion = node.success(seed);
    assert_eq!((completion.path, completion.len), (Some(taken), tensor.len));
    (completion.buffer.unwrap(), taken)
}

/// One tensor each way through each kind of slot that the partner has.
pub fn exchange(node: &mut Node, partner: &mut Partner, mut buffer: Buffer) -> Buffer {
    let (len, slots) = (buffer.len(), if partner.memory == GPU { &SLOTS[..] } else { &SLOTS[..1] });
    for (index, (form, path)) in pairs(&FORMS, slots).into_iter().enumerate() {
        let seed = 1000 + 2 * index as u64;
        buffer = deliver(node, partner, form, (refill(buffer, seed, len), seed), Some(path)).0;
        let reply = Tensor { seed: seed + 1, len };
        let name = partner.write(node, form, reply, Some(path));
        partner.fetch(node, name, reply.seed, buffer, &patient()).unwrap();
        buffer = node.success(reply.seed).buffer.unwrap();
        assert_holds(&buffer, reply.seed, len);
        assert_eq!(partner.await_write(reply).answer(node), Ok(path));
    }
    buffer
}

fn every_pairing(driver: Driver, form: Form, largest: usize) {
    let mut node = gpu_node(driver);
    let mut partner = Partner::join(&mut node, driver, GPU);
    let sizes = [largest, 0, 1, 192, 193, TENSOR_BYTES, QUOTA_BYTES + 1];
    let mut seed = 0;
    for (from, to) in pairs(&DEVICES, &DEVICES) {
        let mut source = Buffer::zeroed(from, largest).unwrap();
        partner.memory = to;
        for (path, len) in pairs(&[None, Some(Path::HostSlot), Some(Path::DeviceSlot)], &sizes) {
            case((from, to, path, len));
            seed += 1;
            let taken;
            (source, taken) = deliver(&mut node, &mut partner, form, (refill(source, seed, len), seed), path);
            let is_inline = form == Form::Channel && from == Device::Cpu && len <= 192;
            assert_eq!(taken, path.unwrap_or(if is_inline { Path::Inline } else { Path::HostSlot }));
        }
    }
    node.await_credit(0);
}

fn every_pairing_by_channel(driver: Driver) {
    every_pairing(driver, Form::Channel, POOL_BYTES + 5);
}

fn every_pairing_by_ticket(driver: Driver) {
    every_pairing(driver, Form::Ticket, POOL_BYTES);
}

fn large_tensors_choose_their_slot(driver: Driver) {
    const LARGE: usize = (64 << 20) + 1;
    const DEVICE_POOL_BYTES: usize = 66 << 20;
    let mut node = Node::with(&lane_config(driver, GPU), &EndpointConfig::new().device_pool_bytes(DEVICE_POOL_BYTES));
    let mut partners = DEVICES.map(|device| Partner::join(&mut node, driver, device));
    let mut source = Buffer::zeroed(GPU, DEVICE_POOL_BYTES + 1).unwrap();
    let refused = node.lane.put_blocking(node.endpoint, &source, &patient()).unwrap_err();
    assert!(refused.to_string().contains("device_pool_bytes"), "{refused}");
    let cases = [
        (1, Form::Channel, DEVICE_POOL_BYTES + 1, Path::HostSlot),
        (1, Form::Channel, LARGE - 1, Path::HostSlot),
        (1, Form::Channel, LARGE, Path::DeviceSlot),
        (1, Form::Ticket, LARGE, Path::DeviceSlot),
        (0, Form::Channel, LARGE, Path::HostSlot),
    ];
    for (seed, (reader, form, len, expected)) in (0..).zip(cases) {
        case((DEVICES[reader], form, len));
        let taken;
        (source, taken) = deliver(&mut node, &mut partners[reader], form, (refill(source, seed, len), seed), None);
        assert_eq!(taken, expected);
    }
    node.await_credit(0);
}

fn a_lane_without_a_gpu_reads_host_slots_only(driver: Driver) {
    let mut node = gpu_node(driver);
    let mut partner = Partner::join(&mut node, driver, Device::Cpu);
    let source = exchange(&mut node, &mut partner, filled(GPU, 0, TENSOR_BYTES));

    let (tensor, on_device) = (Tensor { seed: 1, len: TENSOR_BYTES }, by(Some(Path::DeviceSlot)));
    let source = refill(source, tensor.seed, tensor.len);
    let refused = node.lane.send_blocking(partner.peer, &source, 0, &on_device).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::PathUnavailable);

    // The ticket stays good for a reader that has a GPU.
    let ticket = node.lane.put_blocking(node.endpoint, &source, &on_device).unwrap();
    assert_eq!(partner.read(Some(ticket), tensor).answer(&mut node), Err(ErrorKind::PathUnavailable));
    assert_eq!(gpu_node(driver).get(&ticket), Ok(payload(tensor.seed, tensor.len)));
    node.await_credit(0);
}

fn data_has_landed_at_completion(driver: Driver) {
    const LEN: usize = 4 << 20;
    let mut node = Node::with(&lane_config(driver, GPU), &EndpointConfig::new());
    let mut partner = Partner::join(&mut node, driver, GPU);
    let mut source = Buffer::zeroed(GPU, LEN).unwrap();
    // The partner reads its destination back on another stream as soon as it has the completion.
    for (seed, (form, path)) in (0..120).zip(pairs(&FORMS, &SLOTS).into_iter().cycle()) {
        case((seed, form, path));
        source = deliver(&mut node, &mut partner, form, (refill(source, seed, LEN), seed), Some(path)).0;
    }
}

fn a_tensor_may_span_allocations_or_share_one(driver: Driver) {
    const ALLOCATION_BYTES: usize = 2 << 20;
    let (gpu, mut node) = (Gpu::start(), gpu_node(driver));
    let (mut partner, start) = (Partner::join(&mut node, driver, GPU), gpu.map_allocations(2, ALLOCATION_BYTES));
    let [before, across, behind] = [0, 1, 2].map(|index| {
        let offset = ALLOCATION_BYTES - 3 * TENSOR_BYTES / 2 + index * TENSOR_BYTES;
        // SAFETY: the ranges are mapped for good, and do not overlap.
        refill(unsafe { Buffer::from_raw(start.wrapping_add(offset), TENSOR_BYTES, GPU) }, 7, TENSOR_BYTES)
    });
    let across = exchange(&mut node, &mut partner, across);
    for neighbour in [before, behind] {
        assert_holds(&neighbour, 7, TENSOR_BYTES);
        exchange(&mut node, &mut partner, neighbour);
    }
    let refused = node.lane.publish(0, partner.peer, across, 0, &patient()).unwrap_err();
    assert_eq!(refused.error.kind(), ErrorKind::PathUnavailable);
}
