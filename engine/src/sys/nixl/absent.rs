//! The calls of a build without NIXL.

use std::ffi::{CStr, CString};

use super::MemorySite;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::cuda::Context;

pub(super) fn not_built() -> Error {
    let text = "this build of spinlane has no NIXL; build it with `--features nixl`, \
                or install g++, libclang-dev, cmake and make, and then have pip build it again";
    Error::fixed(ErrorKind::Unavailable, text)
}

/// Not an empty enum, so that the compiler does not call the code that uses one unreachable.
#[derive(Debug)]
pub(crate) struct Agent(Never);

#[derive(Debug)]
pub(crate) struct PreparedRead(pub(crate) u32);

#[derive(Debug)]
enum Never {}

impl Agent {
    pub(crate) fn new(_: &CStr, _: &str, _: &[(String, String)], _: Option<&'static Context>) -> Result<Self> {
        Err(not_built())
    }

    pub(crate) unsafe fn register(&mut self, _: usize, _: usize, _: MemorySite) -> Result<()> {
        match self.0 {}
    }

    pub(crate) unsafe fn unregister(&mut self, _: usize, _: MemorySite) -> Result<()> {
        match self.0 {}
    }

    pub(crate) fn metadata(&mut self) -> Result<Vec<u8>> {
        match self.0 {}
    }

    pub(crate) fn check_can_connect(&self) -> Result<()> {
        match self.0 {}
    }

    pub(crate) fn load(&mut self, _: &[u8]) -> Result<CString> {
        match self.0 {}
    }

    pub(crate) fn forget(&mut self, _: &CStr) {
        match self.0 {}
    }

    pub(crate) fn notify(&mut self, _: &CStr, _: &[u8]) -> Result<(), ErrorKind> {
        match self.0 {}
    }

    pub(crate) fn take_notifications(&mut self, _: impl FnMut(&[u8])) {
        match self.0 {}
    }

    pub(crate) fn prepare_read(
        &mut self,
        _: &CStr,
        _: MemorySite,
        _: MemorySite,
        _: &[[usize; 3]],
    ) -> Result<PreparedRead, ErrorKind> {
        match self.0 {}
    }

    pub(crate) unsafe fn post(&mut self, _: &PreparedRead) -> Result<bool, ErrorKind> {
        match self.0 {}
    }

    pub(crate) fn is_done(&mut self, _: &PreparedRead) -> Result<bool, ErrorKind> {
        match self.0 {}
    }

    pub(crate) fn release(&mut self, _: PreparedRead) {
        match self.0 {}
    }
}
