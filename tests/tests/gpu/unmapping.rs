//! GPU memory that is dropped stays mapped for the kernels that are queued, and goes after them.

use std::time::Duration;

use cudarc::driver::sys::{self, CUresult};
use spinlane::{Buffer, Path};
use spinlane_tests::{Driver, eventually, gpu_tests, patient};

use crate::cuda::{GPU, Gpu, assert_holds, refill};
use crate::harness::{Form, TENSOR_BYTES, case, gpu_node};
use crate::partner::{Partner, Tensor};

gpu_tests!(a_queued_kernel_outlives_the_last_view, dropped_memory_makes_room_for_the_next_allocation);

const LEN: usize = TENSOR_BYTES;

pub fn is_mapped(address: *const u8) -> bool {
    let (mut kind, attribute) = (0u32, sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
    // SAFETY: the attribute has 32 bits, and the address is only looked up.
    unsafe { sys::cuPointerGetAttribute((&raw mut kind).cast(), attribute, address as u64) == CUresult::CUDA_SUCCESS }
}

/// Drops `view` while a kernel that reads `payload(seed, LEN)` at `address` is queued.
fn drop_under_a_kernel<T>(gpu: &Gpu, (view, address): (T, *const u8), seed: u64) {
    let (stream, seen) = (gpu.stream(), Buffer::zeroed(GPU, LEN).unwrap());
    let stall = stream.stall();
    stream.copy(seen.as_ptr(), address, LEN);
    drop(view);
    // Long enough for the unmapping to happen, if it does not wait.
    std::thread::sleep(Duration::from_millis(200));
    stall.open();
    stream.synchronize();
    assert_holds(&seen, seed, LEN);
    eventually("the memory is unmapped", || !is_mapped(address));
}

fn a_queued_kernel_outlives_the_last_view(driver: Driver) {
    let gpu = Gpu::start();
    let filled_view = |buffer: Buffer, seed| {
        let address = buffer.as_ptr().cast_const();
        (refill(buffer, seed, LEN), address)
    };
    case("a shareable buffer, with no engine");
    drop_under_a_kernel(&gpu, filled_view(Buffer::shareable(GPU, LEN).unwrap(), 1), 1);

    case("an imported allocation");
    // SAFETY: nothing else has mapped the allocation.
    let imported = unsafe { Buffer::from_fd(gpu.export_allocation(2 << 20), 2 << 20, GPU) }.unwrap();
    drop_under_a_kernel(&gpu, filled_view(imported, 2), 2);

    case("the pool of a peer that has died");
    let mut node = gpu_node(driver);
    let mut partner = Partner::join(&mut node, driver, GPU);
    let name = partner.write(&mut node, Form::Ticket, Tensor { seed: 3, len: LEN }, Some(Path::DeviceSlot));
    let loan = partner.lend(&mut node, name);
    let address = loan.as_ptr();
    partner.child.kill();
    node.departure(partner.peer);
    let (stream, seen) = (gpu.stream(), Buffer::zeroed(GPU, LEN).unwrap());
    let stall = stream.stall();
    stream.copy(seen.as_ptr(), address, LEN);
    drop(loan);
    crate::harness::linger(&mut node);
    stall.open();
    stream.synchronize();
    assert_holds(&seen, 3, LEN);
    node.drive_until("the peer's pool is unmapped", |_| !is_mapped(address));
    node.lane.reserve_blocking(node.endpoint, GPU, LEN, &patient()).unwrap();
}

fn dropped_memory_makes_room_for_the_next_allocation(_: Driver) {
    let gpu = Gpu::start();
    let len = spinlane::gpus().unwrap()[0].memory_bytes as usize / 100 * 51;
    let hog = Buffer::shareable(GPU, len).unwrap();
    let stall = gpu.stream().stall();
    drop(hog);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(200));
            stall.open();
        });
        Buffer::zeroed(GPU, len).unwrap();
    });
}
