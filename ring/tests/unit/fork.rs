//! What a forked child loses, and what it leaves alone.

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};

use spinlane_ring::fork::{Fd, Lineage};
use spinlane_ring::mapping::HostMapping;
use spinlane_ring::segment::{Access, Segment};

/// Whether `check` holds in a forked child.
fn holds_in_child(check: impl FnOnce() -> bool) -> bool {
    let mut status = -1;
    // SAFETY: the child takes no lock but the allocator's, which a fork resets, and ends at once.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::_exit(i32::from(!catch_unwind(AssertUnwindSafe(check)).unwrap_or(false)));
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    status == 0
}

fn is_open(fd: RawFd) -> bool {
    // SAFETY: the call only reads the descriptor's flags.
    unsafe { libc::fcntl(fd, libc::F_GETFD) != -1 }
}

fn is_mapped(address: *mut u8) -> bool {
    // SAFETY: the call changes no memory, and fails where there is none.
    unsafe { libc::msync(address.cast(), 1, libc::MS_ASYNC) == 0 }
}

fn unregistered() -> OwnedFd {
    std::io::pipe().unwrap().0.into()
}

#[test]
fn a_child_loses_our_descriptors_and_mappings_only() {
    let ((segment, fd), foreign, lineage) =
        (Segment::create("test", 4096, Access::Read).unwrap(), unregistered(), Lineage::current());
    let (number, address) = (fd.as_raw_fd(), segment.as_ptr());
    assert!(holds_in_child(|| !is_open(number) && !is_mapped(address) && is_open(foreign.as_raw_fd())));
    assert!(holds_in_child(|| lineage.is_inherited() && !Lineage::current().is_inherited()));
    assert!(is_open(number) && is_mapped(address) && !lineage.is_inherited());
}

#[test]
fn a_child_gets_no_mapping_whatever_has_been_put_there() {
    let (segment, fd) = Segment::create("test", 4096, Access::Read).unwrap();
    let (private, mut reserved) = (HostMapping::private(4096).unwrap(), HostMapping::reserve(4096).unwrap());
    let addresses = [private.as_ptr(), reserved.as_ptr()];
    let are_ours_alone =
        || addresses.map(is_mapped) == [true; 2] && holds_in_child(|| !addresses.into_iter().any(is_mapped));
    assert!(are_ours_alone());

    reserved.map(fd.as_fd(), Access::Read).unwrap();
    // SAFETY: both are mapped, and no other thread has them.
    unsafe {
        segment.as_ptr().write(7);
        assert_eq!((reserved.as_ptr().read(), private.as_ptr().read()), (7, 0));
    }
    assert!(are_ours_alone());
    assert!(holds_in_child(|| reserved.unmap().is_err() && !is_mapped(addresses[1])));
    reserved.unmap().unwrap();
    assert!(are_ours_alone());
    // The seal refuses this, and the addresses stay reserved.
    assert!(reserved.map(fd.as_fd(), Access::ReadWrite).is_err() && are_ours_alone());
}

#[test]
fn inherited_objects_leave_the_childs_own_alone() {
    let (segment, fd) = Segment::create("test", 4096, Access::Read).unwrap();
    let (number, address, foreign) = (fd.as_raw_fd(), segment.as_ptr(), unregistered());
    assert!(holds_in_child(|| {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        // SAFETY: both the number and the address are free in the child.
        unsafe {
            libc::dup2(foreign.as_raw_fd(), number);
            libc::mmap(address.cast(), 4096, libc::PROT_READ, flags, -1, 0);
        }
        let names_nothing = !is_open(fd.as_raw_fd());
        drop((segment, fd));
        names_nothing && is_open(number) && is_mapped(address)
    }));
}

#[test]
fn a_dropped_descriptor_leaves_the_registry() {
    // In a child, where no other test can take the number.
    assert!(holds_in_child(|| {
        let number = Fd::from(unregistered()).as_raw_fd();
        let successor = unregistered();
        successor.as_raw_fd() == number && holds_in_child(|| is_open(number))
    }));
}

#[test]
fn no_descriptor_slips_into_a_child_while_it_is_made() {
    let has_none = || {
        let targets = std::fs::read_dir("/proc/self/fd").unwrap().filter_map(|fd| fd.ok()?.path().read_link().ok());
        targets.filter(|target| target.to_string_lossy().contains("memfd:racing")).count() == 0
    };
    let is_done = AtomicBool::new(false);
    Lineage::current();
    let is_clean = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                Segment::create("racing", 4096, Access::Read).unwrap();
            }
        });
        let is_clean = (0..50).all(|_| holds_in_child(has_none));
        is_done.store(true, Ordering::Relaxed);
        is_clean
    });
    assert!(is_clean);
}
