//! Making a child run short of descriptors.

use std::fs::File;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};

use crate::child::is_child;

/// Runs `body` in a child while it can make no new descriptor.
pub fn without_descriptors<T>(body: impl FnOnce() -> T) -> T {
    assert!(is_child(), "only a child may lower its limit");
    let generous = getrlimit(Resource::Nofile);
    // The limit bounds a descriptor's number, and also how many one `poll` takes. Those below 3 are in use.
    setrlimit(Resource::Nofile, Rlimit { current: Some(3), ..generous }).expect("lower the limit");
    let result = body();
    setrlimit(Resource::Nofile, generous).expect("raise the limit");
    result
}

/// Takes all of a child's descriptors but `spare`, until the result is dropped.
pub fn exhaust_descriptors(spare: usize) -> Vec<File> {
    assert!(is_child(), "only a child may lower its limit");
    setrlimit(Resource::Nofile, Rlimit { current: Some(256), maximum: Some(256) }).expect("lower the limit");
    let mut taken: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    taken.truncate(taken.len() - spare);
    taken
}

/// Sleeps for a moment, and checks that no thread of this process spins meanwhile.
#[track_caller]
pub fn assert_idle() {
    const MOMENT: Duration = Duration::from_millis(200);
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).expect("a positive time");
    let before = cpu_time();
    std::thread::sleep(MOMENT);
    assert!(cpu_time() - before < MOMENT / 4, "a thread spins");
}
