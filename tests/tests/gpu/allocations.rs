//! A GPU message costs no heap allocation, on any thread. The driver's own are not counted.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU64, Ordering};

use spinlane_tests::{Driver, PATIENCE, gpu_tests};

use crate::cuda::{GPU, Gpu, assert_holds, filled};
use crate::harness::{SLOTS, TENSOR_BYTES, gpu_node, pairs};
use crate::partner::{Partner, by};

gpu_tests!(no_allocation_per_message);

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(address, layout) }
    }
}

fn no_allocation_per_message(driver: Driver) {
    const ROUNDS: u64 = 12;
    let (gpu, mut node) = (Gpu::start(), gpu_node(driver));
    let (mut partner, mut source) = (Partner::join(&mut node, driver, GPU), filled(GPU, 1, TENSOR_BYTES));
    let (first, second) = (gpu.stream().handle(), gpu.stream().handle());
    let cases = pairs(&SLOTS, &[None, Some(first), Some(second)]);
    let mut destination = filled(GPU, 2, TENSOR_BYTES);
    partner.echo(ROUNDS * cases.len() as u64, TENSOR_BYTES);

    let mut warm_count = 0;
    for round in 0..ROUNDS {
        if round == 2 {
            warm_count = ALLOCATIONS.load(Ordering::Relaxed);
        }
        for &(path, then) in &cases {
            let options = by(Some(path)).after(first);
            node.lane.send(1, partner.peer, source, 0, &then.map_or(options, |then| options.then(then))).unwrap();
            let Some(spinlane::Event::Completed(sent)) = node.lane.wait(Some(PATIENCE)).unwrap() else {
                panic!("the send did not complete");
            };
            source = sent.status.map(|()| sent.buffer.unwrap()).unwrap();
            node.lane.recv_blocking(partner.peer, &mut destination, &options).unwrap();
        }
    }
    assert!(warm_count > 0, "the allocator is not counting");
    assert_eq!(ALLOCATIONS.load(Ordering::Relaxed) - warm_count, 0);
    assert_holds(&destination, 1, TENSOR_BYTES);
}
