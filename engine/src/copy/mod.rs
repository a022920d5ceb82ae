//! Moving bytes: by the CPU, by the GPU's copy engines, and by the gather kernel. Nothing here knows
//! which service a copy is for.

mod cpu;
mod gather;
mod gpu;
mod method;
mod pace;
mod runs;
mod staging;
mod threads;

pub(crate) use cpu::{copy_between_cores, copy_by_cpu, copy_span};
pub(crate) use gather::{Batch, GatherLauncher, Tile};
pub(crate) use gpu::{GpuQueue, GpuSignal, StreamClass};
pub(crate) use method::{Direction, Method, Route, choose_method, suits_engines_in_background};
pub(crate) use pace::{CopyPace, HostStep};
pub(crate) use staging::{StagingBuffer, StagingPool};
pub(crate) use threads::CopyThreads;
