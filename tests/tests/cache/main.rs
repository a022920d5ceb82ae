//! The host's KV cache, across real processes.
//!
//! The tests that need a GPU or root are ignored unless `--include-ignored` is given.

mod adoption;
mod fixtures;
mod misbehaving;
mod protocol;
mod raw;
mod starting;
