//! Counts the process's agents, to know whether a forked child can have one.
//!
//! UCX has one thread for the whole process, which accepts connections and runs while any agent lives.
//! A child that is forked meanwhile lacks that thread, and UCX never starts another.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::error::{Error, ErrorKind, Result};

/// The id of the process that has agents in the upper half, and how many it has in the lower.
static AGENTS: AtomicU64 = AtomicU64::new(0);

/// One agent's share of the count. A child must forget those that it inherits.
#[derive(Debug)]
pub(super) struct AgentPermit(());

impl AgentPermit {
    pub(super) fn new() -> Result<Self> {
        let process = u64::from(std::process::id());
        let add = |agents: u64| {
            (agents as u32 == 0 || agents >> 32 == process).then_some(process << 32 | u64::from(agents as u32 + 1))
        };
        let refusal = "NIXL cannot be used in a process that was forked while its parent had a NIXL endpoint open; \
                       spawn the process instead";
        AGENTS
            .fetch_update(Relaxed, Relaxed, add)
            .map(|_| Self(()))
            .map_err(|_| Error::fixed(ErrorKind::Forked, refusal))
    }
}

impl Drop for AgentPermit {
    fn drop(&mut self) {
        AGENTS.fetch_sub(1, Relaxed);
    }
}
