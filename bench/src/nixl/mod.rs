//! `bench nixl`: the relay over NIXL between two pinned processes, beside bare `nixl-sys` loops.

#[cfg(feature = "nixl")]
mod cases;
#[cfg(feature = "nixl")]
pub(crate) mod floor;
#[cfg(feature = "nixl")]
mod forms;
#[cfg(feature = "nixl")]
mod omni;

use std::path::PathBuf;

use anyhow::Result;
use spinlane::Device;

use crate::harness::{Cases, Choice, Common, DeviceOption};
use crate::relay::parse_message_size;

/// In the order in which they run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Case {
    /// A get into a registered buffer, from the call to its completion, beside a bare READ
    Get,
    /// A put, its ticket over a socket, the get, and the put's completion
    Ticket,
    /// A pull of 16 MiB in scattered pages of 32 KiB and of 4 KiB, beside one contiguous READ
    Pages,
    /// A message to a parked lane; also CPU use while parked
    Wake,
}

impl Choice for Case {
    fn suits(self, device: Device) -> bool {
        self != Self::Wake || device == Device::Cpu
    }
}

/// The options of `bench nixl`.
#[derive(Debug, clap::Args)]
pub struct Nixl {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    data: DeviceOption,
    #[command(flatten)]
    cases: Cases<Case>,
    /// The message sizes of `get` and `ticket`, from 16 B to 1 GiB
    #[arg(long, alias = "size", value_name = "SIZE,...", value_delimiter = ',', value_parser = parse_message_size)]
    #[arg(default_value = "4KiB,64KiB,1MiB,16MiB")]
    sizes: Vec<usize>,
    /// A Python that has sglang-omni, nixl and torch, to measure that relay afterwards at 4 KiB. Its time includes
    /// Python's, and ours does not: bench/peers/python_relays.py compares the two from Python
    #[arg(long, value_name = "PROGRAM")]
    python: Option<PathBuf>,
}

impl Nixl {
    pub(crate) fn run(self) -> Result<()> {
        // First, since `nixl-sys` aborts without the library.
        spinlane::nixl_library()?;
        #[cfg(feature = "nixl")]
        self.measure()?;
        Ok(())
    }
}
