//! The primitives under spinlane: shared-memory segments, lock-free rings, the doorbell, parcel
//! slots, credits, counters and copy loops. Nothing here knows about tensors or CUDA.
//!
//! Memory that another process can write is read through atomics, or copied as bytes that nothing
//! interprets, so a faulty peer can produce wrong values but no undefined behaviour.
//!
//! This crate is an implementation detail of `spinlane` and promises no stable API.

pub mod counter;
pub mod credits;
pub mod doorbell;
pub mod fork;
pub mod mapping;
pub mod parcel;
pub mod queue;
pub mod returns;
pub mod segment;
pub mod spsc;
pub mod stores;
pub mod sync;
