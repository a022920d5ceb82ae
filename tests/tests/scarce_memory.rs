//! Whatever grows with a lane's settings is allocated so that a shortage is an error, and never an abort.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use spinlane::{EndpointConfig, Engine, ErrorKind, rpc};
use spinlane_tests::*;

/// Rust aborts when a small allocation fails, and no library can prevent that.
const LARGE_BYTES: usize = 128 << 10;

/// Refuses a large allocation that would take more than the budget.
struct ScarceHeap {
    used_bytes: AtomicUsize,
    budget_bytes: AtomicUsize,
    /// The budget that the last refused allocation would have needed.
    needed_bytes: AtomicUsize,
}

#[global_allocator]
static HEAP: ScarceHeap = ScarceHeap {
    used_bytes: AtomicUsize::new(0),
    budget_bytes: AtomicUsize::new(usize::MAX),
    needed_bytes: AtomicUsize::new(0),
};

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for ScarceHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() >= LARGE_BYTES {
            let needed_bytes = self.used_bytes.load(SeqCst) + layout.size();
            if needed_bytes > self.budget_bytes.load(SeqCst) {
                self.needed_bytes.store(needed_bytes, SeqCst);
                return std::ptr::null_mut();
            }
            self.used_bytes.fetch_add(layout.size(), SeqCst);
        }
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        if layout.size() >= LARGE_BYTES {
            self.used_bytes.fetch_sub(layout.size(), SeqCst);
        }
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Each round allows one large allocation more, so each of them is the one that fails once.
fn fail_each_allocation(set_up: impl Fn() -> spinlane::Result<()>) {
    let (before, mut failures) = (HEAP.used_bytes.load(SeqCst), 0);
    HEAP.budget_bytes.store(before, SeqCst);
    while let Err(error) = set_up() {
        assert!(error.kind() == ErrorKind::OutOfMemory && error.to_string().contains("max_operations"), "{error}");
        eventually("a failed set-up has left nothing", || HEAP.used_bytes.load(SeqCst) == before);
        HEAP.budget_bytes.store(HEAP.needed_bytes.load(SeqCst), SeqCst);
        failures += 1;
    }
    assert!(failures > 5);
}

fn connected_lane(driver: Driver, config: &EndpointConfig, address: &str) -> spinlane::Result<spinlane::Lane> {
    let mut lane = Engine::new()?.lane(&driver.config().max_operations(32_768))?;
    let endpoint = lane.open(config)?;
    lane.connect_blocking(endpoint, address, &patient())?;
    Ok(lane)
}

on_both_drivers!(making_a_lane_and_connecting_fail_cleanly);

fn making_a_lane_and_connecting_fail_cleanly(driver: Driver) {
    let listener = Node::open(Driver::Worker);
    let server = Engine::new().unwrap().rpc_server(&rpc::ServerConfig::new("o1tcp://127.0.0.1:0", "echo")).unwrap();
    server.start(drop).unwrap();
    isolated((driver, listener.address.clone(), server.urls()[0].clone()), |_, (driver, address, url)| {
        fail_each_allocation(|| {
            let mut lane = connected_lane(driver, &small_endpoint(), &address)?;
            let client = lane.rpc_open(&rpc::ClientConfig::new(&url, "echo"))?;
            lane.rpc_connect_blocking(client, &patient())
        });
    });
}

#[test]
#[cfg(feature = "nixl")]
fn opening_and_connecting_over_nixl_fail_cleanly() {
    fn config() -> EndpointConfig {
        let nixl = spinlane::NixlConfig::new().parameter("UCX_TLS", "tcp").parameter("UCX_NET_DEVICES", "lo");
        small_endpoint().address("nixl://127.0.0.1:0").nixl(nixl)
    }
    let listener = Node::with(&Driver::Worker.config(), &config());
    isolated(listener.address.clone(), |_, address| {
        fail_each_allocation(|| connected_lane(Driver::Caller, &config(), &address).map(drop));
    });
}
