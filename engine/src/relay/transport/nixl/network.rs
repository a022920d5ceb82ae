//! What the relay needs of NIXL. The simulator stands a network of its own behind the same calls.

#![expect(unsafe_code, reason = "NIXL reads and writes the memory that it is given")]

use std::ffi::CStr;

use crate::error::{ErrorKind, Result};
use crate::sys::nixl::{Agent, MemorySite, PreparedRead};

/// The most runs that one read has.
pub(super) const MAX_RUNS: usize = 256;

/// Each call is [`Agent`]'s of the same name, if it has one.
pub(crate) trait Network: Send {
    /// Whether a notification to a peer that has gone merely fails, and holds up no other.
    fn can_probe(&self) -> bool {
        true
    }
    /// The most that one read should ask for. Some transports copy within the call that posts.
    fn max_read_bytes(&self) -> usize {
        4 << 20
    }
    fn check_can_connect(&self) -> Result<()> {
        Ok(())
    }
    /// # Safety
    /// The memory stays mapped until it is unregistered or this value drops.
    unsafe fn register(&mut self, address: usize, len: usize, place: MemorySite) -> Result<()>;
    /// # Safety
    /// No read into it is in flight, and no request that was prepared for it is posted again.
    unsafe fn unregister(&mut self, address: usize, place: MemorySite) -> Result<()>;
    fn metadata(&mut self) -> Result<Vec<u8>>;
    /// Says whether the metadata is that of `remote`.
    fn load(&mut self, remote: &CStr, metadata: &[u8]) -> Result<bool>;
    fn forget(&mut self, remote: &CStr);
    fn notify(&mut self, remote: &CStr, bytes: &[u8]) -> Result<(), ErrorKind>;
    fn take_notifications(&mut self, each: &mut dyn FnMut(&[u8]));
    fn prepare_read(
        &mut self,
        remote: &CStr,
        from: MemorySite,
        to: MemorySite,
        runs: &[[usize; 3]],
    ) -> Result<PreparedRead, ErrorKind>;
    /// # Safety
    /// The request is not in flight, and its destination may be written until it is done or has failed.
    unsafe fn post(&mut self, request: &PreparedRead) -> Result<bool, ErrorKind>;
    fn is_done(&mut self, request: &PreparedRead) -> Result<bool, ErrorKind>;
    fn release(&mut self, request: PreparedRead);
}

impl Network for Agent {
    fn check_can_connect(&self) -> Result<()> {
        Self::check_can_connect(self)
    }

    unsafe fn register(&mut self, address: usize, len: usize, place: MemorySite) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        unsafe { Self::register(self, address, len, place) }
    }

    unsafe fn unregister(&mut self, address: usize, place: MemorySite) -> Result<()> {
        // SAFETY: the caller vouches for the reads.
        unsafe { Self::unregister(self, address, place) }
    }

    fn metadata(&mut self) -> Result<Vec<u8>> {
        Self::metadata(self)
    }

    fn load(&mut self, remote: &CStr, metadata: &[u8]) -> Result<bool> {
        Self::load(self, metadata).map(|name| *name == *remote)
    }

    fn forget(&mut self, remote: &CStr) {
        Self::forget(self, remote);
    }

    fn notify(&mut self, remote: &CStr, bytes: &[u8]) -> Result<(), ErrorKind> {
        Self::notify(self, remote, bytes)
    }

    fn take_notifications(&mut self, each: &mut dyn FnMut(&[u8])) {
        Self::take_notifications(self, each);
    }

    fn prepare_read(
        &mut self,
        remote: &CStr,
        from: MemorySite,
        to: MemorySite,
        runs: &[[usize; 3]],
    ) -> Result<PreparedRead, ErrorKind> {
        Self::prepare_read(self, remote, from, to, runs)
    }

    unsafe fn post(&mut self, request: &PreparedRead) -> Result<bool, ErrorKind> {
        // SAFETY: the caller vouches for the destination.
        unsafe { Self::post(self, request) }
    }

    fn is_done(&mut self, request: &PreparedRead) -> Result<bool, ErrorKind> {
        Self::is_done(self, request)
    }

    fn release(&mut self, request: PreparedRead) {
        Self::release(self, request);
    }
}
