//! What only some GPUs can do is used where it is there, and done without elsewhere.

use cudarc::driver::sys::{CUdevice_attribute, CUpointer_attribute};
use spinlane::{Buffer, Device, EndpointConfig, Path};
use spinlane_tests::{Driver, Node, POOL_BYTES, assert_payload, gpu_tests, lent, patient};

use crate::cuda::{GPU, Gpu, assert_holds, cuda, filled, refill};
use crate::harness::{FORMS, Form, TENSOR_BYTES, case, gpu_node, lane_config};
use crate::partner::{Partner, Tensor, when_ready};
use crate::transfers::{deliver, exchange};

gpu_tests!(
    a_nic_can_register_our_gpu_memory,
    a_peers_pool_is_pinned_if_the_gpu_can,
    peers_are_reached_without_read_only_pinning,
    an_ordered_read_of_unpinned_memory_does_not_wait_for_its_stream,
);

fn device_has(attribute: CUdevice_attribute) -> bool {
    let mut value = 0;
    // SAFETY: the driver writes one integer.
    unsafe { cuda!(cuDeviceGetAttribute(&mut value, attribute, 0)) };
    value != 0
}

/// It is zero for memory that the driver does not know.
fn pointer_has(mut attribute: CUpointer_attribute, address: *const u8) -> bool {
    let mut value = 0u32;
    // SAFETY: the attributes that are asked for have at most 32 bits. The address is only looked up.
    unsafe { cuda!(cuPointerGetAttributes(1, &mut attribute, &mut (&raw mut value).cast(), address as u64)) };
    value != 0
}

fn a_nic_can_register_our_gpu_memory(driver: Driver) {
    let (_gpu, mut node) = (Gpu::start(), gpu_node(driver));
    let is_possible = device_has(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
    let in_pool = node.lane.reserve_blocking(node.endpoint, GPU, TENSOR_BYTES, &patient()).unwrap();
    for buffer in [in_pool, Buffer::shareable(GPU, TENSOR_BYTES).unwrap()] {
        let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE;
        assert_eq!(pointer_has(attribute, buffer.as_ptr()), is_possible);
    }
}

fn is_peers_pool_pinned(driver: Driver) -> bool {
    let (_gpu, mut node) = (Gpu::start(), gpu_node(driver));
    let mut partner = Partner::join(&mut node, driver, Device::Cpu);
    let name = partner.write(&mut node, Form::Ticket, Tensor { seed: 1, len: TENSOR_BYTES }, None);
    let loan = partner.lend(&mut node, name);
    assert_payload(&lent(&loan), 1, TENSOR_BYTES);
    pointer_has(CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, loan.as_ptr())
}

fn a_peers_pool_is_pinned_if_the_gpu_can(driver: Driver) {
    // SAFETY: no other thread runs between the drivers' turns.
    unsafe { std::env::remove_var("SPINLANE_READ_ONLY_PINNING") };
    let is_pinned = is_peers_pool_pinned(driver);
    assert_eq!(is_pinned, device_has(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED));
}

fn peers_are_reached_without_read_only_pinning(driver: Driver) {
    // SAFETY: no other thread reads the environment.
    unsafe { std::env::set_var("SPINLANE_READ_ONLY_PINNING", "0") };
    assert!(!is_peers_pool_pinned(driver));

    let (gpu, mut node) = (Gpu::start(), gpu_node(driver));
    let mut partner = Partner::join(&mut node, driver, GPU);
    let mut buffer = exchange(&mut node, &mut partner, filled(GPU, 0, TENSOR_BYTES));
    case("a message that streams");
    deliver(&mut node, &mut partner, Form::Channel, (filled(GPU, 2, 3 * POOL_BYTES), 2), Some(Path::HostSlot));
    for form in FORMS {
        case(("a peer's region", form));
        let region = refill(Buffer::shareable(Device::Cpu, POOL_BYTES).unwrap(), 3, POOL_BYTES);
        assert_eq!(deliver(&mut node, &mut partner, form, (region, 3), Some(Path::InPlace)).1, Path::InPlace);
    }

    case("a receive that waits for a stream");
    let (stream, tensor) = (gpu.stream(), Tensor { seed: 4, len: TENSOR_BYTES });
    let stall = stream.stall();
    let name = partner.write(&mut node, Form::Channel, tensor, None);
    partner.fetch(&mut node, name, tensor.seed, buffer, &patient().after(stream.handle())).unwrap();
    crate::harness::assert_silent(&mut node, tensor.seed);
    stall.open();
    buffer = node.success(tensor.seed).buffer.unwrap();
    assert_holds(&buffer, tensor.seed, tensor.len);
}

fn an_ordered_read_of_unpinned_memory_does_not_wait_for_its_stream(driver: Driver) {
    // The driver has staging of its own for a few megabytes.
    const LEN: usize = 48 << 20;
    // SAFETY: no other thread reads the environment.
    unsafe { std::env::set_var("SPINLANE_READ_ONLY_PINNING", "0") };
    let (gpu, mut reader) = (Gpu::start(), gpu_node(driver));
    let mut owner = Node::with(&lane_config(Driver::Worker, Device::Cpu), &EndpointConfig::new());
    let (stream, destination, seen) = (gpu.stream(), filled(GPU, 0, LEN), filled(GPU, 0, LEN));
    reader.connect(&owner.address);
    let ticket = owner.lane.put_blocking(owner.endpoint, &spinlane_tests::payload(1, LEN), &patient()).unwrap();
    let (address, stall, options) =
        (destination.as_ptr(), stream.stall(), patient().after(stream.handle()).then(stream.handle()));
    when_ready(&mut reader, destination, |node, to| node.lane.get(1, node.endpoint, &ticket, to, &options));
    stream.copy(seen.as_ptr(), address, LEN);
    stall.open();
    stream.synchronize();
    assert_holds(&seen, 1, LEN);
    assert_eq!(reader.success(1).path, Some(Path::HostSlot));
}
