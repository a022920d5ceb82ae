//! Tests that need an NVIDIA GPU. `tools/test-gpu` runs them.

mod abilities;
mod allocations;
mod deaths;
mod guest;
mod in_place;
mod ordering;
mod partner;
mod transfers;
mod two_gpus;
mod unmapping;
mod waiting_streams;

use spinlane_tests::gpu::{cuda, harness};
