//! The memory store, across real processes.
//!
//! The tests that need a GPU or root are ignored unless `--include-ignored` is given.

/// Makes the tests `NAME::host` and `NAME::gpu` from each `fn NAME(device: Device)`.
macro_rules! on_both_devices {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            fn host() {
                super::$name(spinlane::Device::Cpu);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn gpu() {
                super::$name(spinlane::Device::Cuda(0));
            }
        }
    )+};
}

mod allocations;
mod crashes;
mod fixtures;
mod foreign;
mod gpu;
mod locks;
mod mappings;
mod memory;
mod misuse;
mod models;
mod protocol;
mod raw;
mod rollouts;
mod sealing;
mod stopped;
