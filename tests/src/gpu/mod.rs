//! What the tests that need an NVIDIA GPU share.

#![allow(missing_docs, reason = "an item whose name says it all has no comment")]

pub mod cuda;
pub mod harness;

/// Makes a test of each `fn NAME(driver: Driver)`, or after `RUN =>` of each function that `RUN` takes.
///
/// Each runs in a process of its own, because freeing GPU memory waits for every kernel of its process, and a stalled
/// stream of one test would hold up the others. One process tries both drivers, since CUDA takes a second to start.
#[macro_export]
macro_rules! gpu_tests {
    ($($name:ident),+ $(,)?) => {
        $crate::gpu_tests!($crate::gpu::harness::run => $($name),+);
    };
    ($run:path => $($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            #[ignore = "needs an NVIDIA GPU"]
            fn on_both_drivers() {
                $crate::isolated((), |_, ()| $run(super::$name));
            }
        }
    )+};
}
