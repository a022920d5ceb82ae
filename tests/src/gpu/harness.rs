//! Nodes that have a GPU, and failures that name their case.

use std::fmt::Debug;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity};
use spinlane::{Completion, Device, EndpointConfig, Event, LaneConfig, Path};

use super::cuda::GPU;
use crate::{Driver, Node, POOL_BYTES, small_endpoint};

pub const DEVICES: [Device; 2] = [Device::Cpu, GPU];
pub const SLOTS: [Path; 2] = [Path::HostSlot, Path::DeviceSlot];
/// More than one chunk of a GPU copy, and within the quota.
pub const TENSOR_BYTES: usize = 200_003;

/// How a message is handed over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Channel,
    Ticket,
}

pub const FORMS: [Form; 2] = [Form::Channel, Form::Ticket];

static CASE: Mutex<(Driver, String)> = Mutex::new((Driver::Caller, String::new()));

pub fn run(test: fn(Driver)) {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        let (driver, case) = &*CASE.lock().unwrap();
        eprint!("driven by {driver:?}, in case {case}: ");
        report(panic);
    }));
    for driver in Driver::BOTH {
        *CASE.lock().unwrap() = (driver, "()".into());
        test(driver);
    }
}

/// Names what is tried next, for the message of a failure.
pub fn case(description: impl Debug) {
    CASE.lock().unwrap().1 = format!("{description:?}");
}

/// Every pairing of two lists.
pub fn pairs<A: Copy, B: Copy>(firsts: &[A], seconds: &[B]) -> Vec<(A, B)> {
    firsts.iter().flat_map(|&first| seconds.iter().map(move |&second| (first, second))).collect()
}

/// Spreads the workers of the tests' many processes, which would all take the last core.
pub fn lane_config(driver: Driver, device: Device) -> LaneConfig {
    let mask = sched_getaffinity(None).unwrap();
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| mask.is_set(core)).collect();
    match driver {
        Driver::Caller => LaneConfig::new(),
        Driver::Worker => LaneConfig::new().worker_on(cores[std::process::id() as usize % cores.len()]),
    }
    .device(device)
}

/// Small pools: one in host memory, and one on the GPU if there is one.
pub fn endpoint_config(device: Device) -> EndpointConfig {
    small_endpoint().device_pool_bytes(if device == Device::Cpu { 0 } else { POOL_BYTES })
}

pub fn gpu_node(driver: Driver) -> Node {
    Node::with(&lane_config(driver, GPU), &endpoint_config(GPU))
}

/// Drives the lane for long enough that what must not happen would.
pub fn linger(node: &mut Node) {
    let start = Instant::now();
    node.drive_until("a moment has passed", |_| start.elapsed() > Duration::from_millis(50));
}

/// Checks that nothing is heard of `token` for a while.
#[track_caller]
pub fn assert_silent(node: &mut Node, token: u64) {
    linger(node);
    let is_about = |event: &&Event| match event {
        Event::Completed(Completion { token: about, .. }) | Event::Released { token: about, .. } => *about == token,
        _ => false,
    };
    let early = node.unread.iter().find(is_about);
    assert!(early.is_none(), "too early: {early:?}");
}
