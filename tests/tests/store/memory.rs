//! Running out of memory, and who may write it, on the host.

use rmpv::Value::Nil;
use rustix::fs::{FallocateFlags, Mode, OFlags};
use rustix::mm::{MprotectFlags, mprotect};
use spinlane::store::{Lock, State};
use spinlane::{Device, ErrorKind};
use spinlane_ring::segment::{Access, Segment};
use spinlane_tests::assert_refused;

use crate::fixtures::*;
use crate::raw::*;

#[test]
fn an_allocation_times_out_and_the_writer_carries_on() {
    let daemon = Daemon::with(Settings { capacity_bytes: 4 * MIB, retry_timeout_ms: 50, ..HOST });
    let mut writer = daemon.connect(Lock::Write);
    let first = writer.allocate(3 * MIB, "").unwrap();
    assert_refused(writer.allocate(MIB + 1, ""), ErrorKind::OutOfMemory, "timed out");
    assert_eq!(daemon.events(), ["rw_connected", "allocation_oom"]);
    assert_eq!(writer.allocate(MIB, "").unwrap().layout_slot, 1);
    assert!(writer.free(&first.id).unwrap());
    writer.allocate(3 * MIB, "").unwrap();
}

#[test]
fn an_endless_wait_serves_others_and_ends_when_the_client_leaves() {
    let daemon = Daemon::with(Settings { capacity_bytes: 4 * MIB, keep_last_commit: true, ..HOST });
    daemon.commit(1, LEN);
    let mut writer = Raw::holding(&daemon, "rw");
    writer.is_refused("allocate", &[("size", (4 * MIB + 1).into())], "can never fit");
    writer.send(&[request("allocate", &[("size", LEN.into())]), request("commit", &[])].concat());
    let mut hasty = Raw::asking(&daemon, "rw", 50.into());
    assert_eq!(hasty.receive().0["success"], false.into());
    writer.is_waiting(&daemon);
    assert_eq!(daemon.events()[2..], ["rw_connected", "allocation_oom", "allocation_oom"]);

    let mut patient = Raw::asking(&daemon, "rw", Nil);
    drop(writer);
    patient.is_granted("rw");
    assert_eq!((daemon.status().state, daemon.status().allocation_count), (State::Writing, 1));
}

#[test]
fn the_kernel_keeps_readers_from_writing() {
    use std::os::fd::{AsFd, AsRawFd};
    let daemon = Daemon::on(Device::Cpu);
    daemon.commit(1, LEN);
    let mut reader = daemon.connect(Lock::Read);
    let mapping = map_data(&mut reader);
    // SAFETY: the call changes no contents, and nothing writes there if it succeeds.
    let widened = unsafe { mprotect(mapping.as_ptr().cast(), 1, MprotectFlags::READ | MprotectFlags::WRITE) };
    assert_eq!(widened, Err(rustix::io::Errno::ACCESS));

    let mut raw = Raw::holding(&daemon, "ro");
    let id = reader.allocations(None).unwrap().remove(0).id;
    raw.send(&request("export_allocation", &[("allocation_id", id.into())]));
    let given = raw.receive().1.remove(0);
    let path = format!("/proc/self/fd/{}", given.as_raw_fd());
    for fd in [rustix::fs::open(path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).unwrap(), given] {
        assert!(Segment::join(fd.as_fd(), LEN, Access::Read).is_ok());
        assert!(Segment::join(fd.as_fd(), LEN, Access::ReadWrite).is_err());
        assert!(rustix::io::pwrite(&fd, b"x", 0).is_err());
        assert!(rustix::fs::ftruncate(&fd, 0).is_err());
        assert!(rustix::fs::fallocate(&fd, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, 4096).is_err());
    }
    assert_holds(&mapping, 1, LEN);
}
