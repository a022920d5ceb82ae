//! The C API. The doc comments of public items become `include/spinlane.h`, in the order of the
//! modules below, and `cbindgen.toml` holds the conventions that every function shares.

#![allow(non_camel_case_types, reason = "types have their C names, so that comments and code agree")]
#![allow(clippy::missing_safety_doc, reason = "the header's conventions are the contract of every function")]

mod argument;
mod guard;
mod holdings;
mod plain;
mod tokens;

pub mod status;

pub mod engine;

pub mod log;

pub mod lane;

pub mod event;

pub mod options;

pub mod memory;

pub mod endpoint;

pub mod nixl;

pub mod label;

pub mod channel;

pub mod ticket;

pub mod publish;

pub mod loan;

pub mod metrics;

pub mod store;

pub mod blocks;

pub mod lease;
pub mod rpc;

pub mod cache;
