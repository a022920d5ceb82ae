//! The part of a lane that does the work, on whichever thread drives it.

use std::os::fd::{AsFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use spinlane_ring::doorbell::{self, ANY_WORK};

use super::services::Services;
use crate::blocks::BlockCopies;
use crate::cache::CacheTransfers;
use crate::copy::{GatherLauncher, GpuQueue};
use crate::error::{ErrorKind, Result};
use crate::memory::{Device, LaneShared, Locality};
use crate::ops::{Action, ArgumentTable, Command, Counters, Notice, Ops};
use crate::relay::{LaneContext, Relay, RelayInbox, SolePoll, ToControl};
use crate::resources::Resources;
use crate::rpc;
use crate::sys::cpu::CpuMask;
use crate::sys::poll::{Alarm, Interest, Waker};
use crate::sys::{NEVER, cpu, has_come, now_ns};
use crate::threads::Mailbox;

/// Aligned, so that lanes which were made on one thread share no cache line.
#[repr(align(128))]
pub(crate) struct Core {
    lane: Resources,
    services: Services,
    shared: Arc<LaneShared>,
    /// That of `shared`, one load nearer.
    waker: Arc<Waker>,
    alarm: Alarm,
    is_armed: bool,
}

/// What a lane's caller shares with its core.
pub(crate) struct CoreHandles {
    pub(crate) context: LaneContext,
    pub(crate) rpc_mailbox: Arc<Mailbox<rpc::ToClients>>,
    pub(crate) shared: Arc<LaneShared>,
    pub(crate) argument_table: Arc<ArgumentTable>,
}

/// What a core is made from.
pub(crate) struct CoreSettings {
    pub(crate) max_operations: usize,
    pub(crate) offer_slots: usize,
    pub(crate) device: Device,
    pub(crate) copy_concurrency: usize,
    pub(crate) copy_batch_pieces: usize,
    pub(crate) copy_threads: usize,
    /// The core that its worker is pinned to.
    pub(crate) pinned_to: Option<usize>,
    pub(crate) cores: CpuMask,
    pub(crate) control: Arc<Mailbox<ToControl>>,
}

impl Core {
    /// Runs on the thread that will drive the core, so that its memory is on that thread's node.
    pub(crate) fn new(settings: CoreSettings) -> Result<(Box<Self>, CoreHandles)> {
        let CoreSettings { max_operations, offer_slots, device, cores, control, .. } = settings;
        let gpu = device.context()?;
        // Each copy has one array on the GPU while the next is being written.
        let launcher = |gpu| GatherLauncher::new(gpu, 2 * settings.copy_concurrency, settings.copy_batch_pieces);
        let gpu_queue = gpu.map(|gpu| GpuQueue::new(gpu, launcher(gpu)?)).transpose()?;
        let ops = Ops::new(max_operations, offer_slots, Counters::new(device, settings.pinned_to)?)?;
        let mut lane = Resources::new(ops, gpu_queue, cores)?;
        lane.start_copy_threads(settings.copy_threads)?;
        let (shared, alarm) = (Arc::new(LaneShared::new(max_operations)?), Alarm::new()?);
        lane.poller.add(&*shared.waker, 0, Interest::IN)?;
        lane.poller.add(&alarm, 0, Interest::IN)?;
        let inbox = Arc::new(RelayInbox::new(&shared.waker));
        let rpc_mailbox = Arc::new(Mailbox::new(shared.waker.clone()));
        let services = Services {
            relay: Relay::new(inbox.clone()),
            blocks: BlockCopies::new(max_operations)?,
            cache: CacheTransfers::new(max_operations, &shared)?,
            rpc: rpc::ClientService::new(max_operations, rpc_mailbox.clone()),
        };
        let handles = CoreHandles {
            context: LaneContext {
                locality: Locality { gpu, numa_node: cpu::current_node() },
                max_operations,
                offer_slots,
                cores,
                inbox,
                control,
                counters: lane.ops.counters.clone(),
            },
            rpc_mailbox,
            shared: shared.clone(),
            argument_table: lane.ops.argument_table.clone(),
        };
        Ok((Box::new(Self { lane, services, waker: shared.waker.clone(), shared, alarm, is_armed: false }), handles))
    }

    /// With `is_call_over`, the call that made the command may have returned.
    ///
    /// # Safety
    /// The command's slot is free, or holds the operation that it is about. Its buffer stays
    /// valid, and is left alone, until a notice reports it free.
    pub(crate) unsafe fn submit(&mut self, command: &Command, is_call_over: bool) {
        if let Action::Get(..) = command.action {
            // It picks a link, which unread mail may have ended.
            self.read_mail();
        }
        if matches!(command.action, Action::Send { .. } | Action::Recv(..)) && self.is_idle_but_for_relay() {
            self.services.relay.try_sole_link(&mut self.lane, command);
        }
        // SAFETY: the caller vouches for the command.
        unsafe {
            if !self.submit_on_sole_link(command)
                && !self.services.relay.start_short(&mut self.lane, command, is_call_over)
            {
                self.submit_in_full(command);
            }
        }
    }

    /// Whether only the relay, or another thread, can give a pass something to do.
    fn is_idle_but_for_relay(&self) -> bool {
        let has_deadline = self.lane.ops.next_deadline_ns() != NEVER;
        !has_deadline && !self.is_armed && !self.lane.awaits_gpu() && self.services.are_idle_but_for_relay()
    }

    /// The part of `submit` that is small enough to be inlined into a call. False means that nothing has changed.
    ///
    /// # Safety
    /// As for `submit`.
    #[inline(always)]
    pub(crate) unsafe fn submit_on_sole_link(&mut self, command: &Command) -> bool {
        // SAFETY: the caller vouches for the command.
        unsafe { self.services.relay.start_on_sole_link(&mut self.lane, command) }
    }

    /// The same of a pass and of taking its notice.
    #[inline(always)]
    pub(crate) fn poll_sole_link(&mut self) -> SolePoll {
        if self.waker.pending.is_raised() || !self.lane.ops.notices.is_empty() {
            return SolePoll::Unknown;
        }
        self.services.relay.poll_sole_link(&mut self.lane)
    }

    /// # Safety
    /// As for `submit`.
    #[inline(never)]
    unsafe fn submit_in_full(&mut self, command: &Command) {
        self.services.relay.end_sole_link(&mut self.lane);
        if let Action::Cancel | Action::Recall = command.action {
            self.services.relay.promote_all(&mut self.lane);
            return match command.action {
                Action::Cancel => self.services.abort(&mut self.lane, command.op, ErrorKind::Cancelled),
                _ => self.services.relay.recall(&mut self.lane, command.op),
            };
        }
        self.lane.begin(command);
        // SAFETY: the caller vouches for the buffer.
        unsafe { self.services.start(&mut self.lane, command) };
        self.lane.ops.set_timeout(command.op, command.timeout_ns);
    }

    /// The way out for a short call of this rpc client, if one could leave at once.
    #[inline]
    pub(crate) fn short_sender(&mut self, client: u8) -> Option<rpc::ShortSender<'_>> {
        self.services.rpc.short_sender(client)
    }

    /// Takes in what was posted before the next command, such as the endpoint that it names.
    #[inline]
    pub(crate) fn read_mail(&mut self) {
        if self.services.read_mail(&mut self.lane) {
            self.services.relay.end_sole_link(&mut self.lane);
        }
    }

    /// Makes one bounded pass over every source, and says whether anything happened.
    pub(crate) fn pass(&mut self) -> bool {
        if self.is_armed || self.lane.ops.has_timed_operations() {
            self.pass_with_upkeep()
        } else {
            self.poll_sources()
        }
    }

    /// A pass that follows a sleep, or is timed.
    #[inline(never)]
    fn pass_with_upkeep(&mut self) -> bool {
        if std::mem::take(&mut self.is_armed) {
            self.shared.doorbell.disarm();
            self.services.disarm();
        }
        let start_ns = self.lane.ops.has_timed_operations().then(now_ns);
        let worked = self.poll_sources();
        if worked && let Some(start_ns) = start_ns {
            self.lane.ops.counters.add_poll(now_ns() - start_ns);
        }
        worked
    }

    #[inline]
    fn poll_sources(&mut self) -> bool {
        let mut worked = self.waker.pending.take() && self.take_pending();
        if self.lane.awaits_gpu() {
            worked |= self.poll_gpu();
        }
        worked |= self.services.pass(&mut self.lane);
        // Last, so that what has arrived by its deadline succeeds.
        if has_come(self.lane.ops.next_deadline_ns()) {
            self.time_out_overdue();
            worked = true;
        }
        worked
    }

    /// Takes in what other threads have left, and says whether there was anything.
    #[cold]
    fn take_pending(&mut self) -> bool {
        self.services.relay.end_sole_link(&mut self.lane);
        let mut worked = false;
        while let Some(op) = self.shared.next_dropped() {
            self.services.on_hold_dropped(&mut self.lane, op);
            worked = true;
        }
        self.services.read_mail(&mut self.lane) || worked
    }

    #[cold]
    fn time_out_overdue(&mut self) {
        let now_ns = now_ns();
        self.services.relay.catch_up(&mut self.lane);
        while let Some(op) = self.lane.ops.pop_overdue(now_ns) {
            self.services.abort(&mut self.lane, op, ErrorKind::TimedOut);
        }
    }

    fn poll_gpu(&mut self) -> bool {
        let (mut cursor, mut worked) = (0, false);
        while let Some((signal, status)) = self.lane.next_signal(&mut cursor) {
            self.services.on_signal(&mut self.lane, signal, status);
            worked = true;
        }
        worked
    }

    #[inline]
    pub(crate) fn notices(&mut self) -> &mut std::collections::VecDeque<Notice> {
        &mut self.lane.ops.notices
    }

    /// Makes the descriptor readable as soon as there is work, and says whether there is none.
    /// Nothing signals the end of GPU or NIXL work, so the core never sleeps through either.
    pub(crate) fn prepare_to_sleep(&mut self) -> bool {
        if self.lane.awaits_gpu() {
            // The thread that would end the wait may need this core.
            std::thread::yield_now();
            return false;
        }
        for key in self.lane.poller.ready(0) {
            if key == 0 { self.waker.clear() } else { self.services.on_ready(&mut self.lane, key) }
        }
        self.is_armed = true;
        self.shared.doorbell.arm(ANY_WORK);
        self.services.arm(&mut self.lane);
        doorbell::barrier();
        if self.poll_sources() {
            return false;
        }
        // The pass went by the coarse clock, and the alarm must not be set in the past.
        if self.lane.ops.next_deadline_ns() <= now_ns() {
            self.time_out_overdue();
            return false;
        }
        let wake_at_ns = self.services.relay.wake_at_ns();
        if wake_at_ns == 0 {
            std::thread::yield_now();
            return false;
        }
        self.alarm.set(self.lane.ops.next_deadline_ns().min(wake_at_ns));
        self.lane.ops.counters.parks.add(1);
        true
    }

    /// Fails every operation, and returns once no buffer is touched any more.
    pub(crate) fn shut_down(mut self: Box<Self>) {
        // Dropped loans count as read.
        self.pass();
        self.services.close_all(&mut self.lane);
        while self.lane.is_gpu_copying() || self.services.is_draining() {
            self.poll_gpu();
            std::thread::yield_now();
        }
        self.pass();
        self.shared.keep(Box::new((self.services, self.lane.ops.argument_table.clone())));
    }

    /// After a panic, returns once neither the GPU nor a NIC touches a caller's buffer any more, so that a
    /// blocking call may return. The core must be leaked afterwards, since loans point into it.
    #[cold]
    pub(crate) fn stop_after_panic(&mut self) {
        // The panic may have left a service in a state in which closing panics again.
        let _ = catch_unwind(AssertUnwindSafe(|| self.services.close_all(&mut self.lane)));
        self.services.relay.shut_agents();
        self.lane.wait_for_gpu_copies();
    }
}

impl AsFd for Core {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.lane.poller.as_fd()
    }
}
