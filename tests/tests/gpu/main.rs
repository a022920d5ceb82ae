//! Tests that need an NVIDIA GPU. `tools/test-gpu` runs them.
//!
//! Each runs in a process of its own, because freeing GPU memory waits for every kernel of its
//! process, and a stalled stream of one test would hold up the others.

/// Makes a test of each `fn NAME(driver: Driver)`. One process tries both drivers, since CUDA
/// takes about a second to start.
macro_rules! gpu_tests {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            #[ignore = "needs an NVIDIA GPU"]
            fn on_both_drivers() {
                spinlane_tests::isolated((), |_, ()| crate::harness::run(super::$name));
            }
        }
    )+};
}

mod abilities;
mod allocations;
mod cuda;
mod deaths;
mod guest;
mod harness;
mod in_place;
mod ordering;
mod partner;
mod transfers;
mod two_gpus;
mod unmapping;
mod waiting_streams;
