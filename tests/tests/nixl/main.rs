//! The relay across hosts, on the real NIXL.

#![cfg(feature = "nixl")]

mod addresses;
mod admission;
mod allocations;
mod backends;
#[path = "../blocks/by_address.rs"]
mod by_address;
mod crowds;
mod deaths;
mod expiry;
mod forks;
mod forms;
mod gpu;
mod hosts;
mod leases;
mod library;
mod namespaces;
mod read_threads;
mod surroundings;
mod together;
mod unregistering;
