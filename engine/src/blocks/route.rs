//! Who makes a copy, and in which direction.

use crate::copy::{Direction, Method, Route, choose_method, suits_engines_in_background};
use crate::error::{Error, ErrorKind, Result};
use crate::kv::{MemoryKind, Plan};
use crate::ops::Path;

/// A stream's queue has room for about a thousand copies, and a call that finds it full blocks.
/// So at most this many launches and copy-engine pieces are queued behind the caller's work.
pub(super) const MAX_ORDERED_COMMANDS: usize = 256;

impl Route {
    /// The route that a copy takes, given what the caller insists on.
    pub(crate) fn choose(
        plan: &Plan,
        insisted: Option<Path>,
        max_sms: Option<u32>,
        is_ordered: bool,
        is_background: bool,
    ) -> Result<Self> {
        let (from, to) = plan.kinds();
        let direction = Direction::between(from == MemoryKind::Gpu, to == MemoryKind::Gpu);
        let within_gpu = direction == Direction::WithinGpu;
        let floods_stream = is_ordered && plan.runs > MAX_ORDERED_COMMANDS;
        let route = match insisted {
            _ if from != MemoryKind::Gpu && to != MemoryKind::Gpu => Self::Cpu,
            _ if from == MemoryKind::Host || to == MemoryKind::Host => Self::Staged(direction),
            Some(Path::CopyEngine) if floods_stream => {
                let name = "the limit of copy-engine pieces that a stream can wait for";
                return Err(Error::limit(ErrorKind::TooLarge, name, plan.runs, MAX_ORDERED_COMMANDS));
            }
            Some(Path::CopyEngine) => Self::Direct(direction, Method::Engines),
            None if !floods_stream
                && is_background
                && !within_gpu
                && suits_engines_in_background(plan.runs, plan.bytes) =>
            {
                Self::Direct(direction, Method::Engines)
            }
            None if !floods_stream => {
                Self::Direct(direction, choose_method(plan.runs, plan.bytes, within_gpu, max_sms))
            }
            _ => Self::Direct(direction, Method::kernel(within_gpu, max_sms)),
        };
        if let Some(path) = insisted.filter(|&path| path != route.path()) {
            let text = format!("a copy from {from:?} to {to:?} memory cannot take the path {path}");
            return Err(Error::new(ErrorKind::PathUnavailable, text));
        }
        if is_ordered && !matches!(route, Self::Direct(..)) {
            return Err(Error::fixed(
                ErrorKind::InvalidArgument,
                "no stream can wait for a copy that the CPU takes part in; pin the host memory",
            ));
        }
        Ok(route)
    }

    pub(super) fn path(self) -> Path {
        match self {
            Self::Cpu => Path::Cpu,
            Self::Direct(_, Method::Engines) => Path::CopyEngine,
            Self::Direct(_, Method::Kernel(_)) => Path::Kernel,
            Self::Staged(_) => Path::Staged,
        }
    }

    pub(super) fn direction(self) -> Option<Direction> {
        match self {
            Self::Cpu => None,
            Self::Direct(direction, _) | Self::Staged(direction) => Some(direction),
        }
    }
}
