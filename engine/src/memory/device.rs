//! Where memory lies.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};
use crate::sys::cuda::Context;

/// Host memory, or the memory of one GPU. It parses from `cpu`, `cuda` and `cuda:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// Host memory.
    #[default]
    Cpu,
    /// The GPU that has this ordinal in this process.
    Cuda(u32),
}

impl Device {
    pub(crate) fn context(self) -> Result<Option<&'static Context>> {
        match self {
            Self::Cpu => Ok(None),
            Self::Cuda(ordinal) => Context::get(ordinal).map(Some),
        }
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "cpu" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(0)),
            other => other.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Cuda),
        }
        .ok_or_else(|| Error::invalid(format!("{text:?} is not a device; use cpu or cuda:N")))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => out.pad("cpu"),
            Self::Cuda(ordinal) => out.pad(&format!("cuda:{ordinal}")),
        }
    }
}

/// A range of memory that someone else keeps alive.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Span {
    pub(crate) address: usize,
    pub(crate) len: usize,
    pub(crate) on_gpu: bool,
}

impl Span {
    /// The part from `offset` on that is `len` long, if the span has it.
    #[inline]
    pub(crate) fn part(self, offset: usize, len: usize) -> Option<Self> {
        (offset.checked_add(len)? <= self.len).then(|| Self { address: self.address + offset, len, ..self })
    }

    /// Whether they have a byte in common. Host and GPU memory never share an address.
    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.address.max(other.address) < (self.address + self.len).min(other.address + other.len)
    }

    pub(crate) fn contains(self, other: Self) -> bool {
        self.address <= other.address && other.address + other.len <= self.address + self.len
    }
}
