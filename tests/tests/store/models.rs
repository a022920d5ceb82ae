//! Loading a model, and attaching to it.

use spinlane::bindings::{ShardLoader, ShardTensor};
use spinlane::store::{Client, ClientConfig, Lock, Manifest, State, Weights};
use spinlane::{DType, Device, Error, ErrorKind};
use spinlane_tests::*;

use crate::fixtures::*;

on_both_devices!(two_readers_see_what_a_loader_left, a_failed_read_ends_the_load);

/// Empty, tiny, and astride the loader's chunks, with enough of those for several threads.
fn lengths() -> Vec<usize> {
    let mut random = Rng::new(5);
    let mixed = (0..200).map(|_| random.pick(&[0, 1, 255, 256, 257, 70_001]));
    [0, 2 * MIB, 0, 2 * MIB - 1, 1, 33 * MIB + 3].into_iter().chain(mixed).chain([0]).collect()
}

fn manifest() -> Manifest {
    let mut manifest = Manifest::new();
    for (index, len) in lengths().into_iter().enumerate() {
        manifest.push(&format!("layer.{index}"), "U8", &[1, len as u64], len).unwrap();
    }
    manifest
}

fn load(socket: &str, seed: u64) {
    let tensors: Vec<_> = lengths().into_iter().zip(seed..).map(|(len, seed)| payload(seed, len)).collect();
    let read = |index: usize, offset: usize, bytes: &mut [u8]| {
        bytes.copy_from_slice(&tensors[index][offset..][..bytes.len()]);
        Ok::<_, Error>(())
    };
    let mut writer = connect(socket, Lock::Write);
    writer.load(&manifest(), read).unwrap();
    assert_refused(writer.load(&manifest(), read), ErrorKind::InvalidArgument, "before anything else");
    writer.commit().unwrap();
}

fn attach(socket: &str) -> (Client, Weights) {
    let mut reader = connect(socket, Lock::Read);
    let weights = reader.attach().unwrap();
    (reader, weights)
}

fn check(weights: &Weights, seed: u64) {
    assert_eq!(weights.manifest(), &manifest());
    for (index, len) in lengths().into_iter().enumerate() {
        let mut bytes = vec![0; len];
        weights.read(index, 0, &mut bytes).unwrap();
        assert_payload(&bytes, seed + index as u64, len);
        assert!((weights.as_ptr(index) as usize).is_multiple_of(256));
        assert_refused(weights.read(index, len, &mut [0]), ErrorKind::InvalidArgument, "tensor's length");
    }
}

fn two_readers_see_what_a_loader_left(device: Device) {
    let daemon = Daemon::on(device);
    isolated(daemon.socket.clone(), |_, socket| load(&socket, 1000));
    let (mut reader, weights) = attach(&daemon.socket);
    isolated(daemon.socket.clone(), |_, socket| check(&attach(&socket).1, 1000));
    check(&weights, 1000);

    let tensor = &weights.manifest().tensors()[weights.manifest().find("layer.4").unwrap()];
    assert_eq!((tensor.info().unwrap().dtype(), weights.device()), (DType::U8, device));
    let (entry, allocations) = (reader.get("layer.4").unwrap().unwrap(), reader.allocations(None).unwrap());
    assert_eq!((allocations.len(), &entry.allocation_id, entry.offset), (1, &allocations[0].id, tensor.offset));
    assert_eq!(entry.value, b"\x83\xa5dtype\xa2U8\xa5shape\x92\x01\x01\xa3len\x01");

    reader.unmap().unwrap();
    load(&daemon.socket, 2000);
    reader.remap(Some(PATIENCE)).unwrap();
    check(&weights, 2000);
}

fn a_failed_read_ends_the_load(device: Device) {
    let daemon = Daemon::on(device);
    let read = |_, offset, _: &mut [u8]| if offset > 20 * MIB { Err(Error::from(ErrorKind::Aborted)) } else { Ok(()) };
    assert_refused(daemon.connect(Lock::Write).load(&manifest(), read), ErrorKind::Aborted, "");
    daemon.await_state(State::Empty);
}

#[test]
fn a_client_that_does_not_accept_views_gets_ties_and_refuses_the_rest() {
    let (daemon, bytes) = (Daemon::on(Device::Cpu), payload(1, 12));
    let source = |name, skipped: usize, strides| {
        let start = bytes.as_ptr() as usize + skipped;
        ShardTensor::new(name, DType::U8, &[2, 3], strides, Device::Cpu, start..start + 6).unwrap()
    };
    for (skipped, strides, is_view) in [(0, None, false), (3, None, true), (0, Some(vec![1, 2]), true)] {
        let (mut writer, mut loader) = (daemon.connect(Lock::Write), ShardLoader::default());
        let shard = [source("first", 0, None), source("second", skipped, strides.clone())];
        // SAFETY: both tensors lie within `bytes`.
        unsafe { loader.load(&mut writer, &shard, &Default::default()) }.unwrap();
        loader.record(&mut writer).and_then(|()| writer.commit()).unwrap();

        match daemon.connect(Lock::Read).attach() {
            refused if is_view => assert_refused(refused, ErrorKind::Incompatible, "\"second\" is not row-major"),
            weights => assert_eq!(weights.unwrap().manifest().tensors().len(), 2),
        }
        let mut reader = Client::connect(&daemon.socket, &ClientConfig::new().accept_views(true)).unwrap();
        let (weights, mut read) = (reader.attach().unwrap(), [0; 6]);
        weights.read(1, 0, &mut read).unwrap();
        assert_eq!((&read[..], &weights.manifest().tensors()[1].strides), (&bytes[skipped..][..6], &strides));
        assert_eq!(weights.as_ptr(1), weights.as_ptr(0).wrapping_add(skipped));
        let key = reader.get("second").unwrap().unwrap().value;
        assert_eq!(key.windows(6).any(|window| window == b"\xa5shape"), strides.is_none());
    }
}

#[test]
fn a_model_may_have_no_tensors_and_a_layout_no_manifest() {
    let daemon = Daemon::on(Device::Cpu);
    let mut writer = daemon.connect(Lock::Write);
    writer.load(&Manifest::new(), |_, _, _| Err(Error::from(ErrorKind::Aborted))).unwrap();
    writer.commit().unwrap();
    assert_eq!(attach(&daemon.socket).1.manifest().tensors(), []);
    daemon.commit(1, 1);
    assert_refused(daemon.connect(Lock::Read).attach(), ErrorKind::InvalidArgument, "no manifest");
}

#[test]
fn a_manifest_that_reaches_past_its_allocations_is_refused() {
    let daemon = Daemon::on(Device::Cpu);
    load(&daemon.socket, 0);
    let value = daemon.connect(Lock::Read).get("__spinlane_manifest__").unwrap().unwrap().value;
    let mut writer = daemon.connect(Lock::Write);
    let id = writer.allocate(MIB, "").unwrap().id;
    writer.put("__spinlane_manifest__", &id, 0, &value).unwrap();
    assert_refused(writer.attach(), ErrorKind::Protocol, "manifest is damaged");
}
