//! A lane's services, and which of them hears of what.

use crate::blocks::BlockCopies;
use crate::cache::CacheTransfers;
use crate::copy::GpuSignal;
use crate::error::ErrorKind;
use crate::ops::{Command, Service};
use crate::relay::Relay;
use crate::resources::Resources;
use crate::rpc::ClientService;

pub(super) struct Services {
    pub(super) relay: Relay,
    pub(super) blocks: BlockCopies,
    pub(super) cache: CacheTransfers,
    pub(super) rpc: ClientService,
}

impl Services {
    /// # Safety
    /// The command's memory stays valid, and is left alone, until it is reported free.
    #[inline]
    pub(super) unsafe fn start(&mut self, lane: &mut Resources, command: &Command) {
        // SAFETY: the caller vouches for the memory.
        unsafe {
            match command.action.service() {
                Service::Relay => self.relay.start(lane, command),
                Service::Blocks => {
                    self.blocks.start(lane, command);
                    self.cache.take_ended_copies(lane, &mut self.blocks);
                }
                Service::Cache => self.cache.start(lane, command),
                Service::Rpc => self.rpc.start(lane, command),
            }
        }
    }

    /// Fails an operation, unless it has ended.
    pub(super) fn abort(&mut self, lane: &mut Resources, op: u16, reason: ErrorKind) {
        match lane.ops.service(op) {
            Service::Relay => self.relay.abort(lane, op, reason),
            Service::Blocks => self.blocks.abort(lane, op, reason),
            Service::Cache => self.cache.abort(lane, &mut self.blocks, op, reason),
            Service::Rpc => self.rpc.abort(lane, op, reason),
        }
    }

    pub(super) fn on_signal(&mut self, lane: &mut Resources, signal: GpuSignal, status: Result<(), ErrorKind>) {
        match lane.ops.service(signal.op()) {
            Service::Relay => self.relay.on_signal(lane, signal, status),
            Service::Blocks => self.blocks.on_signal(lane, signal, status),
            Service::Cache => self.cache.on_signal(lane, &mut self.blocks, signal, status),
            Service::Rpc => self.rpc.on_signal(lane, signal.op(), status),
        }
        self.cache.take_ended_copies(lane, &mut self.blocks);
    }

    pub(super) fn on_hold_dropped(&mut self, lane: &mut Resources, op: u16) {
        match lane.ops.service(op) {
            Service::Cache => self.cache.on_answer(lane, &mut self.blocks, op),
            _ => self.relay.on_hold_dropped(lane, op),
        }
    }

    /// Says whether there was any.
    #[inline]
    pub(super) fn read_mail(&mut self, lane: &mut Resources) -> bool {
        self.relay.read_mail(lane) | self.rpc.read_mail(lane)
    }

    /// Makes one bounded pass, and says whether anything happened.
    #[inline]
    pub(super) fn pass(&mut self, lane: &mut Resources) -> bool {
        self.relay.pass(lane) | self.pass_copies(lane) | self.rpc.pass(lane)
    }

    /// The cache has no pass of its own, so it costs an idle lane nothing.
    #[inline]
    fn pass_copies(&mut self, lane: &mut Resources) -> bool {
        let worked = self.blocks.pass(lane);
        if worked {
            self.cache.take_ended_copies(lane, &mut self.blocks);
        }
        worked
    }

    /// Whether the pass has nothing to do for the other services, until a command or mail comes.
    pub(super) fn are_idle_but_for_relay(&self) -> bool {
        self.blocks.is_idle() && self.rpc.is_idle()
    }

    /// Asks peers to wake the lane.
    pub(super) fn arm(&mut self, lane: &mut Resources) {
        self.relay.arm(lane);
        self.rpc.arm();
    }

    pub(super) fn disarm(&mut self) {
        self.relay.disarm();
        self.rpc.disarm();
    }

    /// Handles a key of the lane's poller other than 0.
    pub(super) fn on_ready(&mut self, lane: &mut Resources, key: u64) {
        if ClientService::owns_key(key) { self.rpc.on_ready(key) } else { self.relay.on_ready(lane, key) }
    }

    /// Fails every operation.
    pub(super) fn close_all(&mut self, lane: &mut Resources) {
        self.relay.close_all(lane);
        self.blocks.close_all(lane);
        self.cache.close_all(lane, &mut self.blocks);
        self.rpc.close_all(lane);
    }

    /// Whether something other than the lane's GPU copies may still touch memory that it keeps.
    pub(super) fn is_draining(&self) -> bool {
        self.relay.is_releasing()
    }
}
