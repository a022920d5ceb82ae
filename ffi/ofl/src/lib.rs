//! `libofl.so`. `ofl.h` documents every function, and is the contract of every pointer.

#![allow(non_camel_case_types, reason = "types have their C names, so that the header and the code agree")]
#![allow(clippy::missing_safety_doc, reason = "the header is the contract of every function")]

mod background;
mod client;
mod config;
mod failure;
mod request;
mod server;
mod tickets;
