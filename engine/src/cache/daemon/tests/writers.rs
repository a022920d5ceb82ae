//! Writers whose processes cannot be watched.

use std::os::fd::AsFd;

use spinlane_ring::mapping::HostMapping;
use spinlane_ring::segment::Access;

use crate::cache::daemon::writers::{DepartedWriters, WriterProcess, open_for_writer};
use crate::cache::geometry::SlotId;
use crate::cache::limits::UNLOCKED_WRITER_GRACE_NS as GRACE_NS;
use crate::memory::create_segment;

#[test]
fn an_unseen_writer_keeps_its_slots_until_well_after_it_has_let_go() {
    let (_, headers) = create_segment("test", 4096, Access::ReadWrite).unwrap();
    let (slot, mut departed) = (SlotId { stride: 4096, number: 3 }, DepartedWriters::default());
    // No process has this id here, but it is one in another namespace.
    departed.add(7, || WriterProcess::recorded(1 << 32 | i32::MAX as u64), &[slot]);
    let (file, _another_writers) = (open_for_writer(&headers, 7).unwrap(), open_for_writer(&headers, 8).unwrap());
    let mapping = HostMapping::shared(file.as_fd(), 4096, Access::ReadWrite).unwrap();
    let mut take_at = |now_ns| departed.take_gone(&headers, now_ns);

    assert_eq!([take_at(0), take_at(GRACE_NS)].concat(), []);
    drop(file);
    assert_eq!([take_at(2 * GRACE_NS), take_at(3 * GRACE_NS)].concat(), []);
    drop(mapping);
    assert_eq!([take_at(4 * GRACE_NS), take_at(5 * GRACE_NS - 1)].concat(), []);
    // A child that another test is starting has our descriptors until it executes its program.
    let later = (5..1000).map(|count| take_at(count * GRACE_NS)).inspect(|_| std::thread::yield_now());
    assert_eq!(Vec::from_iter(later.flatten()), [slot]);
}
