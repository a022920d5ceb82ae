//! What the cross-process tests share: child processes, a lane with its endpoint, and seeded data.
//!
//! ```no_run
//! use spinlane_tests::{Child, Driver, Node, assert_payload, patient, payload};
//!
//! let mut writer = Node::open(Driver::Caller);
//! let ticket = writer.lane.put_blocking(writer.endpoint, &payload(7, 1000), &patient()).unwrap();
//! let child = Child::spawn(ticket, |_parent, ticket| {
//!     let mut reader = Node::open(Driver::Worker);
//!     assert_payload(&reader.get(&ticket).unwrap(), 7, 1000);
//! });
//! writer.finish(child);
//! ```

mod child;
pub mod gpu;
mod heap;
mod line;
pub mod network;
mod node;
pub mod procfs;
mod seeded;
mod shortage;
mod watchdog;

use std::fmt::Debug;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

pub use child::{Child, OVERFLOW_USER, become_nobody_in_a_namespace, become_user, isolated};
pub use heap::WatchedHeap;
pub use line::{Line, Message};
pub use node::{Driver, Node, POOL_BYTES, PeerBody, QUOTA_BYTES, lent, node_at, received, small_endpoint};
pub use seeded::{Rng, assert_payload, payload};
pub use shortage::{assert_idle, exhaust_descriptors, without_descriptors};
use spinlane::{Error, ErrorKind, Options};
pub use watchdog::arm_watchdog;

/// How long a test waits for something that must happen. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Options for an operation that must end by itself.
pub fn patient() -> Options {
    Options::new().timeout(PATIENCE)
}

/// Options for an operation that is meant to time out.
pub fn hasty() -> Options {
    Options::new().timeout(Duration::from_millis(20))
}

/// A name that no other test uses, in this run or in one beside it.
pub fn unique_name() -> String {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let started_ns = std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.subsec_nanos());
    format!("spinlane-test-{}-{started_ns:x}-{}", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed))
}

/// An address that no other test uses.
pub fn unique_address() -> String {
    format!("shm://{}", unique_name())
}

/// A path for a socket file that no other test uses.
pub fn unique_socket() -> String {
    std::env::temp_dir().join(unique_name()).into_os_string().into_string().expect("a path in UTF-8")
}

/// Checks that a call failed with `kind`, in words that include each of `mentions`.
#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T, impl Into<Error>>, kind: ErrorKind, mentions: &[&str]) {
    let error = result.map_err(Into::into).expect_err("the call must fail");
    assert_eq!(error.kind(), kind, "{error}");
    for words in mentions {
        assert!(error.to_string().contains(words), "{words:?} is missing from: {error}");
    }
}

/// [`assert_fails`] with one mention.
#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T, Error>, kind: ErrorKind, cause: &str) {
    assert_fails(result, kind, &[cause]);
}

/// Waits until `is_done`, and fails the test if that takes longer than [`PATIENCE`].
#[track_caller]
pub fn eventually(what: &str, mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Makes the tests `NAME::caller` and `NAME::worker` from each `fn NAME(driver: Driver)`.
#[macro_export]
macro_rules! on_both_drivers {
    ($($(#[$attribute:meta])* $name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            $(#[$attribute])*
            fn caller() {
                super::$name($crate::Driver::Caller);
            }

            #[test]
            $(#[$attribute])*
            fn worker() {
                super::$name($crate::Driver::Worker);
            }
        }
    )+};
}
