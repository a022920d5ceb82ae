//! The process is someone else's, and so are its CUDA context and graphs.

use std::ptr::null_mut;
use std::sync::Barrier;

use cudarc::driver::sys::{CUcontext, CUstreamCaptureMode};
use spinlane::{Buffer, Device, Engine, ErrorKind, Stream};
use spinlane_tests::{Driver, gpu_tests, patient};

use crate::cuda::{GPU, Gpu, cuda, filled};
use crate::harness::{FORMS, TENSOR_BYTES, case, gpu_node, lane_config, linger};
use crate::partner::{Partner, Tensor};
use crate::transfers::exchange;

gpu_tests!(
    a_capture_on_another_thread_survives,
    a_capturing_stream_is_refused,
    the_current_context_stays,
    a_forked_child_gets_errors,
    a_bad_device_is_named,
);

const LEN: usize = TENSOR_BYTES;
const GLOBAL: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;

/// Opens, connects, transfers, loses its peer and closes, calling `check` after each step.
fn live_a_life(driver: Driver, partners_device: Device, check: impl Fn(&str)) {
    let mut node = gpu_node(driver);
    check("opening");
    let mut partner = Partner::join(&mut node, driver, partners_device);
    check("connecting");
    let buffer = exchange(&mut node, &mut partner, filled(GPU, 0, LEN));
    check("transfers");
    partner.child.kill();
    assert_eq!(node.departure(partner.peer), ErrorKind::PeerGone);
    linger(&mut node);
    check("losing a peer");
    let shareable = Buffer::shareable(GPU, LEN).unwrap();
    let address = shareable.as_ptr();
    drop((buffer, shareable));
    spinlane_tests::eventually("the buffer is unmapped", || !crate::unmapping::is_mapped(address));
    check("freeing buffers");
    drop(node);
    check("closing");
}

fn a_capture_on_another_thread_survives(driver: Driver) {
    let turn = Barrier::new(2);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            Gpu::start().capture(|_| {
                turn.wait();
                turn.wait();
            });
        });
        turn.wait();
        live_a_life(driver, GPU, |step| case(("after", step)));
        turn.wait();
    });
}

fn a_capturing_stream_is_refused(driver: Driver) {
    let (gpu, mut node) = (Gpu::start(), gpu_node(driver));
    let mut partner = Partner::join(&mut node, driver, Device::Cpu);
    let mut buffer = Some(filled(GPU, 0, LEN));
    gpu.capture(|capturing| {
        // The null stream would join the capture of a stream of this kind.
        for handle in [capturing, Stream::NULL] {
            for (options, form) in [patient().after(handle), patient().then(handle)].into_iter().zip(FORMS) {
                let refused = partner.offer(&mut node, form, 1, buffer.take().unwrap(), &options).unwrap_err();
                assert_eq!(refused.error.kind(), ErrorKind::Capturing);
                let refused = partner.fetch(&mut node, None, 1, refused.returned, &options).unwrap_err();
                assert_eq!(refused.error.kind(), ErrorKind::Capturing);
                buffer = Some(refused.returned);
            }
        }
        buffer = Some(exchange(&mut node, &mut partner, buffer.take().unwrap()));
    });
}

fn the_current_context_stays(driver: Driver) {
    spinlane::gpus().unwrap();
    let assert_current = |expected: CUcontext, step: &str| {
        let (mut current, mut mode) = (null_mut(), GLOBAL);
        // SAFETY: each call writes one value.
        unsafe {
            cuda!(cuCtxGetCurrent(&mut current));
            cuda!(cuThreadExchangeStreamCaptureMode(&mut mode));
        }
        assert_eq!((current, mode), (expected, GLOBAL), "after {step}");
    };
    live_a_life(driver, Device::Cpu, |step| assert_current(null_mut(), step));

    let mut other = null_mut();
    // SAFETY: the driver writes one handle.
    unsafe { cuda!(cuCtxCreate_v2(&mut other, 0, 0)) };
    live_a_life(driver, Device::Cpu, |step| assert_current(other, step));
    // SAFETY: the context is ours, and nothing was made in it.
    unsafe { cuda!(cuCtxDestroy_v2(other)) };
}

fn a_forked_child_gets_errors(driver: Driver) {
    let mut node = gpu_node(driver);
    let mut partner = Partner::join(&mut node, driver, Device::Cpu);
    let reserved = node.lane.reserve_blocking(node.endpoint, GPU, LEN, &patient()).unwrap();
    let buffers = [filled(GPU, 1, LEN), Buffer::shareable(GPU, LEN).unwrap(), reserved];
    let ticket = node.lane.put_blocking(node.endpoint, &buffers[0], &patient()).unwrap();

    // SAFETY: the child only makes calls that must work after a fork, and ends with `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        assert_eq!(node.lane.poll().unwrap_err().kind(), ErrorKind::Forked);
        for buffer in buffers {
            assert_eq!(buffer.read(0, &mut [0]).unwrap_err().kind(), ErrorKind::Forked);
        }
        drop(node);
        assert_eq!(Engine::new().unwrap().lane(&lane_config(driver, GPU)).unwrap_err().kind(), ErrorKind::Forked);
        // SAFETY: the call only ends the process.
        unsafe { libc::_exit(0) };
    }
    let mut status = -1;
    // SAFETY: the call writes one status.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));

    partner.read(Some(ticket), Tensor { seed: 1, len: LEN }).answer(&mut node).unwrap();
    for buffer in buffers {
        exchange(&mut node, &mut partner, buffer);
    }
}

fn a_bad_device_is_named(driver: Driver) {
    let (engine, count) = (Engine::new().unwrap(), spinlane::gpus().unwrap().len() as u32);
    for missing in [count, u32::MAX].map(Device::Cuda) {
        for error in [engine.lane(&lane_config(driver, missing)).unwrap_err(), Buffer::zeroed(missing, 1).unwrap_err()]
        {
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            assert!(error.to_string().contains(&format!("no {missing}: this process sees {count} GPU")), "{error}");
        }
    }
    assert_eq!(Buffer::zeroed(GPU, 1 << 50).unwrap_err().kind(), ErrorKind::OutOfMemory);

    let mut without_gpu = spinlane_tests::Node::open(driver);
    let refused = without_gpu.lane.put(0, without_gpu.endpoint, filled(GPU, 0, 1), &patient()).unwrap_err();
    assert!(refused.to_string().contains("set the lane's device"), "{refused}");
}
