//! What the seals let a peer do, and which memory a joiner refuses.

use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::process::Command;

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags, fallocate, fcntl_add_seals, fstatfs, ftruncate, memfd_create};
use rustix::io::Errno;
use spinlane_ring::segment::{Access, Filled, HUGE_PAGE_BYTES, Segment};
use spinlane_ring::sync::{AtomicU64, Ordering::Relaxed};

const LEN: usize = 8192;

fn last_word(segment: &Segment) -> &AtomicU64 {
    // SAFETY: the view is of atomics, and the tests store only through writable mappings.
    unsafe { &segment.view(LEN - 8, 1)[0] }
}

#[test]
fn a_reader_sees_writes_and_can_change_nothing() {
    let (segment, fd) = Segment::create("test", LEN, Access::Read).unwrap();
    let joined = Segment::join(fd.as_fd(), LEN, Access::Read).unwrap();
    assert_eq!(last_word(&joined).load(Relaxed), 0);
    last_word(&segment).store(7, Relaxed);
    segment.populate().unwrap();

    assert_eq!(Segment::join(fd.as_fd(), LEN, Access::ReadWrite).unwrap_err().kind(), ErrorKind::PermissionDenied);
    assert_eq!(rustix::io::pwrite(&fd, &[1], 0), Err(Errno::PERM));
    assert_eq!(fallocate(&fd, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, LEN as u64), Err(Errno::PERM));
    assert_eq!(last_word(&joined).load(Relaxed), 7);
}

#[test]
fn a_large_segment_is_mapped_where_it_can_have_huge_pages() {
    for len in [HUGE_PAGE_BYTES, 3 * HUGE_PAGE_BYTES + LEN] {
        let Filled { segment, fd, .. } = Segment::create_filled("test", len, |_| {}).unwrap();
        let joined = Segment::join(fd.as_fd(), len, Access::Read).unwrap();
        assert_eq!([&segment, &joined].map(|mapping| mapping.as_ptr().addr() % HUGE_PAGE_BYTES), [0, 0]);
    }
}

#[test]
fn a_writer_can_neither_resize_nor_seal() {
    let (segment, fd) = Segment::create("test", LEN, Access::ReadWrite).unwrap();
    last_word(&Segment::join(fd.as_fd(), LEN, Access::ReadWrite).unwrap()).store(7, Relaxed);
    assert_eq!([0, 2 * LEN as u64].map(|len| ftruncate(&fd, len)), [Err(Errno::PERM); 2]);
    assert_eq!(fcntl_add_seals(&fd, SealFlags::FUTURE_WRITE), Err(Errno::PERM));
    assert_eq!(last_word(&segment).load(Relaxed), 7);
}

#[test]
fn memory_that_could_fault_is_refused() {
    let unsealed = memfd_create("test", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap();
    ftruncate(&unsealed, LEN as u64).unwrap();
    let (_segment, short) = Segment::create("test", LEN - 1, Access::Read).unwrap();
    let (pipe, _writer) = std::io::pipe().unwrap();
    for (fd, cause) in [(unsealed.as_fd(), "sealed"), (pipe.as_fd(), "sealed"), (short.as_fd(), "8191 bytes")] {
        let error = Segment::join(fd, LEN, Access::Read).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
#[should_panic(expected = "assertion failed")]
fn a_view_past_the_end_panics() {
    last_word(&Segment::create("test", LEN - 1, Access::Read).unwrap().0);
}

#[test]
fn huge_pages_that_a_peer_could_punch_out_are_refused() {
    // A kernel that has no huge pages cannot be given them either.
    let Ok(fd) = memfd_create("test", MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB | MemfdFlags::ALLOW_SEALING) else {
        return eprintln!("skipped: this kernel has no huge pages");
    };
    ftruncate(&fd, 2 << 20).and_then(|()| fcntl_add_seals(&fd, SealFlags::SHRINK)).unwrap();
    assert_eq!(Segment::join(fd.as_fd(), 2 << 20, Access::Read).unwrap_err().kind(), ErrorKind::InvalidData);
}

#[test]
#[ignore = "changes the machine's huge pages and cgroups, so tools/test-rdma runs it in the emulated one"]
fn huge_pages_without_a_quota_are_not_used() {
    assert!(std::env::var_os("SOFT_ROCE_IP").is_some(), "run this under tools/with-soft-roce");
    let shell = |script: &str| assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success());
    let uses_reserved_pages = |len| {
        let Filled { segment, fd, .. } = Segment::create_filled("test", len, |_| {}).unwrap();
        // SAFETY: the whole segment is mapped and writable.
        unsafe { segment.as_ptr().write_bytes(1, len) };
        fstatfs(&fd).unwrap().f_bsize as usize == HUGE_PAGE_BYTES
    };
    shell(&format!(
        "echo 4 >/proc/sys/vm/nr_hugepages; cd /sys/fs/cgroup; mount -t cgroup2 none .; cd /sys/fs/cgroup
         echo +hugetlb >cgroup.subtree_control; mkdir pod
         echo {HUGE_PAGE_BYTES} >pod/hugetlb.2MB.max; echo {} >pod/cgroup.procs",
        std::process::id()
    ));
    assert!(uses_reserved_pages(HUGE_PAGE_BYTES));
    assert!(!uses_reserved_pages(2 * HUGE_PAGE_BYTES));

    shell("echo 0 >/sys/fs/cgroup/pod/hugetlb.2MB.max");
    assert!(!uses_reserved_pages(HUGE_PAGE_BYTES));
    let (lazy, _) = Segment::create("test", HUGE_PAGE_BYTES, Access::Read).unwrap();
    last_word(&lazy).store(7, Relaxed);
}
