//! The engine, from which lanes and rpc servers are made.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Lane, LaneConfig};
use crate::error::{ErrorKind, Result};
use crate::rpc::{Server, ServerConfig};
use crate::runtime::ControlThread;
use crate::sys::cpu::CpuMask;

/// Makes lanes, and runs the control thread that does their slow work.
///
/// Clones share the thread. It ends when the last clone and the last lane have been dropped.
#[derive(Clone)]
pub struct Engine(pub(super) Arc<EngineState>);

pub(super) struct EngineState {
    pub(super) control: ControlThread,
    /// The mask of the thread that made the engine.
    pub(super) cores: CpuMask,
    /// How many workers have been given a core.
    pinned_workers: AtomicUsize,
}

impl Engine {
    /// Starts the control thread, which sleeps unless peers come or go. The engine's threads run on
    /// the cores that the calling thread may use now, so make it before you pin that thread.
    pub fn new() -> Result<Self> {
        let cores = CpuMask::current();
        let control = ControlThread::start(&cores)?;
        Ok(Self(Arc::new(EngineState { control, cores, pinned_workers: AtomicUsize::new(0) })))
    }

    /// Makes a lane, and its worker if it has one.
    pub fn lane(&self, config: &LaneConfig) -> Result<Lane> {
        if self.0.control.is_inherited() {
            return Err(ErrorKind::Forked.into());
        }
        Lane::new(self, config)
    }

    /// Makes a server that listens. Clients wait in their handshake until it [starts](Server::start).
    pub fn rpc_server(&self, config: &ServerConfig) -> Result<Server> {
        Server::listen(config, self.0.cores, || self.next_core())
    }

    /// From the last core down, since the first ones tend to take the interrupts.
    pub(super) fn next_core(&self) -> usize {
        let (turn, cores) = (self.0.pinned_workers.fetch_add(1, Ordering::Relaxed), self.0.cores.cores());
        cores.iter().rev().nth(turn % cores.len().max(1)).copied().unwrap_or(0)
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Engine").finish_non_exhaustive()
    }
}
