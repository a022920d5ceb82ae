//! Tensors between two GPUs.

use spinlane::{Device, Path};
use spinlane_tests::{Driver, POOL_BYTES, isolated};

use crate::cuda::{GPU, Gpu, cuda, filled};
use crate::harness::{Form, TENSOR_BYTES, case, gpu_node};
use crate::partner::Partner;
use crate::transfers::deliver;

#[test]
#[ignore = "needs two NVIDIA GPUs"]
fn a_send_takes_a_device_slot_if_there_is_peer_access() {
    isolated((), |_, ()| crate::harness::run(send_to_the_other_gpu));
}

fn send_to_the_other_gpu(driver: Driver) {
    let (_gpu, mut node, mut has_peer_access) = (Gpu::start(), gpu_node(driver), 0);
    // SAFETY: the driver writes one integer.
    unsafe { cuda!(cuDeviceCanAccessPeer(&mut has_peer_access, 1, 0)) };
    let mut partner = Partner::join(&mut node, driver, Device::Cuda(1));
    let best = if has_peer_access != 0 { Path::DeviceSlot } else { Path::HostSlot };
    let cases = [
        (GPU, Form::Channel, 1, best),
        (GPU, Form::Channel, TENSOR_BYTES, best),
        (GPU, Form::Channel, 3 * POOL_BYTES, best),
        (GPU, Form::Ticket, TENSOR_BYTES, Path::HostSlot),
        (Device::Cpu, Form::Channel, TENSOR_BYTES, Path::HostSlot),
    ];
    for (seed, (from, form, len, expected)) in (1..).zip(cases) {
        case((from, form, len));
        assert_eq!(deliver(&mut node, &mut partner, form, (filled(from, seed, len), seed), None).1, expected);
    }
    node.await_credit(0);
}
