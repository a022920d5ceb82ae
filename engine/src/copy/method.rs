//! Who makes a copy, and in which direction.

use crate::sys::cuda::has_batched_copy;

/// This many SMs fill PCIe, and leave the others to the model.
const PCIE_SMS: u32 = 4;
/// From this size on, a call for each piece fills the link.
const MIN_ENGINE_PIECE_BYTES: usize = 512 << 10;
/// The same for the driver's batched call. It costs the CPU half a microsecond a piece, so an
/// urgent copy leaves smaller pieces to the kernel. That slows a model down by up to a half while it
/// runs, which is too much for a copy that can wait.
const MIN_BATCHED_PIECE_BYTES: usize = 256 << 10;
const MIN_BACKGROUND_PIECE_BYTES: usize = 32 << 10;
/// So few copies across the link end sooner than a kernel's launch.
const MAX_FEW_PIECES: usize = 4;

/// The GPU has a copy engine for each direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    ToHost,
    ToGpu,
    WithinGpu,
}

impl Direction {
    pub(crate) fn between(from_gpu: bool, to_gpu: bool) -> Self {
        match (from_gpu, to_gpu) {
            (true, true) => Self::WithinGpu,
            (true, false) => Self::ToHost,
            (false, _) => Self::ToGpu,
        }
    }
}

/// Who makes a copy on the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Method {
    Engines,
    /// On at most this many SMs.
    Kernel(u32),
}

/// The engine's own choice for `runs` ranges of `bytes` in all.
pub(crate) fn choose_method(runs: usize, bytes: usize, within_gpu: bool, max_sms: Option<u32>) -> Method {
    let min_piece_bytes = || if has_batched_copy() { MIN_BATCHED_PIECE_BYTES } else { MIN_ENGINE_PIECE_BYTES };
    if runs <= 1 || (!within_gpu && (runs <= MAX_FEW_PIECES || bytes / runs >= min_piece_bytes())) {
        return Method::Engines;
    }
    Method::kernel(within_gpu, max_sms)
}

/// Whether a background copy across the link should leave the SMs alone.
pub(crate) fn suits_engines_in_background(runs: usize, bytes: usize) -> bool {
    has_batched_copy() && bytes / runs.max(1) >= MIN_BACKGROUND_PIECE_BYTES
}

impl Method {
    /// How many entries of a stream's queue a batch of this many pieces takes.
    pub(crate) fn commands(self, pieces: usize) -> usize {
        if self == Self::Engines { pieces } else { 1 }
    }

    pub(crate) fn kernel(within_gpu: bool, max_sms: Option<u32>) -> Self {
        Self::Kernel(max_sms.unwrap_or(if within_gpu { u32::MAX } else { PCIE_SMS }))
    }
}

/// Who makes a copy of scattered pieces, and in which direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Route {
    #[default]
    Cpu,
    Direct(Direction, Method),
    /// The CPU copies between plain host memory and a staging buffer, and the GPU does the rest.
    Staged(Direction),
}
