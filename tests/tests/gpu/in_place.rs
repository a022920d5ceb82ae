//! Memory that is lent as it lies.

use spinlane::{Buffer, Device, ErrorKind, Path};
use spinlane_tests::{Driver, Node, gpu_tests, patient};

use crate::cuda::{GPU, Gpu, filled, refill};
use crate::harness::{DEVICES, FORMS, SLOTS, TENSOR_BYTES, assert_silent, case, gpu_node, pairs};
use crate::partner::{Partner, Tensor, by};
use crate::transfers::deliver;

gpu_tests!(every_kind_of_memory_is_lent, a_slot_is_borrowed_where_it_lies);

/// Has the partner borrow a message that lies on `place`, and give it back.
fn lend(node: &mut Node, partner: &mut Partner, name: crate::partner::Name, tensor: Tensor, place: Device) -> Path {
    partner.memory = place;
    let path = partner.borrow(name, tensor).answer(node).unwrap();
    assert_silent(node, tensor.seed);
    assert_eq!(partner.release(tensor).answer(node), Ok(path));
    path
}

fn every_kind_of_memory_is_lent(driver: Driver) {
    const ALLOCATION_BYTES: usize = 4 << 20;
    let (gpu, mut node) = (Gpu::start(), gpu_node(driver));
    let mut partner = Partner::join(&mut node, driver, GPU);
    let mut reserved = |device| node.lane.reserve_blocking(node.endpoint, device, TENSOR_BYTES, &patient()).unwrap();
    // SAFETY: nothing else has mapped the allocation.
    let mut imported =
        unsafe { Buffer::from_fd(gpu.export_allocation(ALLOCATION_BYTES), ALLOCATION_BYTES, GPU) }.unwrap();
    let kinds = [
        ("reserved on the host", reserved(Device::Cpu)),
        ("reserved on the GPU", reserved(GPU)),
        ("shareable on the host", Buffer::shareable(Device::Cpu, TENSOR_BYTES).unwrap()),
        ("shareable on the GPU", Buffer::shareable(GPU, TENSOR_BYTES).unwrap()),
        ("the tail of an imported allocation", imported.split_off(ALLOCATION_BYTES / 2 - 77).unwrap()),
        ("its head", imported),
    ];
    let (mut seeds, in_place) = (1.., Some(Path::InPlace));
    for (kind, mut buffer) in kinds {
        let (len, place) = (buffer.len(), buffer.device());
        for (form, to) in pairs(&FORMS, &DEVICES) {
            case((kind, form, to));
            let seed = seeds.next().unwrap();
            partner.memory = to;
            let taken;
            (buffer, taken) = deliver(&mut node, &mut partner, form, (refill(buffer, seed, len), seed), in_place);
            assert_eq!(taken, Path::InPlace);
            if to == place {
                let (_, name) = partner.offer(&mut node, form, seed, buffer, &by(in_place)).unwrap();
                assert_eq!(lend(&mut node, &mut partner, name, Tensor { seed, len }, place), Path::InPlace);
                buffer = node.success(seed).buffer.unwrap();
            }
        }
    }
    node.await_credit(0);

    let ordinary = node.lane.publish(0, partner.peer, filled(GPU, 0, 64), 0, &patient()).unwrap_err();
    assert_eq!(ordinary.error.kind(), ErrorKind::PathUnavailable);
}

fn a_slot_is_borrowed_where_it_lies(driver: Driver) {
    let mut node = gpu_node(driver);
    let mut partner = Partner::join(&mut node, driver, GPU);
    for (seed, (form, path)) in (1..).zip(pairs(&FORMS, &SLOTS)) {
        case((form, path));
        let tensor = Tensor { seed, len: TENSOR_BYTES };
        let (_, name) = partner.offer(&mut node, form, seed, filled(GPU, seed, tensor.len), &by(Some(path))).unwrap();
        let place = if path == Path::DeviceSlot { GPU } else { Device::Cpu };
        assert_eq!(lend(&mut node, &mut partner, name, tensor, place), path);
        node.success(seed);
    }
    node.await_credit(0);
}
