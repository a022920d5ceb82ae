//! The rpc service. One suite runs on every backend, and each of its tests on both drivers.
//!
//! | Module | Shows |
//! |---|---|
//! | `calls`, `answers` | The right bytes in the right places, in order |
//! | `small_calls` | Calls that leave before they are recorded keep the same limits and order |
//! | `refusals` | Limits, and handshakes that fail |
//! | `causes` | A completion names the cause of its failure |
//! | `deadlines` | No late reply lands, and abandoned calls give their room back |
//! | `deaths` | A killed, stopped or forked peer harms only its own traffic |
//! | `shortages` | Running out of descriptors fails only what needed one, and nothing leaks |
//! | `other_users` | Who may connect through shared memory. These need root |
//! | `over_tcp`, `over_verbs`, `over_memory` | ofl's bytes, and malformed ones, with a peer that shares no code with ours |
//! | `rdma_device` | The device's limits, and one context of it for all connections |
//! | `steady_state` | No allocation per call |
//! | `threads` | No thread inherits a pinned core |
//! | `gpu` | Parts and ranges in GPU memory |
//!
//! Those with `rdma` in their names are ignored. `tools/with-soft-roce TEST_BINARY --ignored rdma` runs
//! them, and on a machine with a NIC `SOFT_ROCE_IP` can be set to its address.

/// Makes a test for each backend from each `fn NAME(case: Case)`.
macro_rules! on_every_backend {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            use spinlane::rpc::Backend;

            #[test]
            fn tcp() {
                crate::fixtures::on_both_drivers(Backend::Tcp, super::$name);
            }

            #[test]
            fn shm() {
                crate::fixtures::on_both_drivers(Backend::SharedMemory, super::$name);
            }

            #[test]
            #[ignore = "needs an RDMA device"]
            fn rdma() {
                crate::fixtures::on_both_drivers(Backend::Rdma, super::$name);
            }
        }
    )+};
}

mod answers;
mod calls;
mod causes;
mod deadlines;
mod deaths;
mod fixtures;
mod frames;
mod gpu;
mod other_users;
mod over_memory;
mod over_tcp;
#[cfg(feature = "rdma")]
mod over_verbs;
mod rdma_device;
mod refusals;
mod shortages;
mod small_calls;
mod steady_state;
mod threads;

use spinlane_tests::gpu::cuda;
