//! Running a draft to its end. A blocking call borrows its memory, so it returns only when nothing
//! touches that memory any more.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::lane::LaneState;
use super::slots::Waiter;
use super::submit::Draft;
use super::{Completion, Options};
use crate::error::{Error, ErrorKind, Result};
use crate::ops::{Delivery, Flags, Notice, Outcome, Steps};
use crate::rpc::Reply;
use crate::sys::{NEVER, now_ns};

impl LaneState {
    /// Returns the options with the time that is left. A blocking call has finished its copy when
    /// it returns, so no stream has to wait for it.
    #[inline]
    pub(super) fn wait_for_slot(&mut self, options: &Options) -> Result<Options> {
        self.check_alive()?;
        let mut options = Options { then: None, ..*options };
        if !self.slots.has_free() {
            let start_ns = now_ns();
            if !self.wait_until(options.timeout_ns, |state| state.slots.has_free())? {
                return Err(Error::fixed(
                    ErrorKind::TimedOut,
                    "the lane stayed at its max_operations for the whole time-out",
                ));
            }
            if options.timeout_ns != NEVER {
                options.timeout_ns = options.timeout_ns.saturating_sub(now_ns() - start_ns);
            }
        }
        Ok(options)
    }

    #[inline]
    pub(super) fn run(
        &mut self,
        options: &Options,
        prepare: impl FnOnce(&mut Self, &Options) -> Result<Draft>,
    ) -> Result<Completion> {
        let options = self.wait_for_slot(options)?;
        let draft = prepare(self, &options)?;
        self.complete(draft)
    }

    /// The core keeps the time, so this waits for its word however long that takes.
    #[inline]
    pub(super) fn launch_and_wait(&mut self, draft: &mut Draft, steps: Steps) -> Result<(), ErrorKind> {
        draft.flag(Flags::BLOCKING);
        let waited = catch_unwind(AssertUnwindSafe(|| {
            // SAFETY: the span is borrowed for the call, which returns once the buffer is free, or
            // once the core has died and touches nothing.
            unsafe { self.launch(draft, 0, Waiter::Call) };
            self.wait_until(NEVER, |state| state.slots.awaited.steps.has(steps)).map(drop)
        }));
        waited.unwrap_or_else(|_| {
            self.is_poisoned = true;
            self.driver.stop_after_panic();
            Err(ErrorKind::Poisoned)
        })
    }

    pub(super) fn complete(&mut self, mut draft: Draft) -> Result<Completion> {
        self.launch_and_wait(&mut draft, Steps::COMPLETED.with(Steps::BUFFER_FREE, true))?;
        let outcome = self.slots.awaited;
        if let Notice::Done(done) = outcome.into() {
            return Ok(self.slots.end_plainly(done, None));
        }
        if let Delivery::Reply { status, server_ns } = outcome.delivery
            && let Notice::Done(done) = (Outcome { delivery: Delivery::Nothing, ..outcome }).into()
        {
            return Ok(self.slots.end_plainly(done, Some(Reply { status, server_ns })));
        }
        let completion = self.slots.completion(&outcome, &self.core);
        self.slots.pass_on(Waiter::Nobody, &self.core);
        completion.error().map_or(Ok(completion), Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{Engine, Event, LaneConfig};
    use crate::memory::Span;
    use crate::ops::Action;
    use crate::relay::EndpointConfig;

    #[test]
    fn a_panic_in_the_core_poisons_the_lane_and_ends_its_links() {
        let (engine, options) = (Engine::new().unwrap(), Options::new());
        for config in [LaneConfig::new(), LaneConfig::new().worker_unpinned()] {
            let (mut lane, mut other) = (engine.lane(&config).unwrap(), engine.lane(&LaneConfig::new()).unwrap());
            let [ours, theirs] =
                [&mut lane, &mut other].map(|lane| lane.open(&EndpointConfig::new().pool_bytes(4096)).unwrap());
            lane.connect_blocking(ours, &other.endpoint_info(theirs).unwrap().address, &options).unwrap();
            other.accept_blocking(theirs, None).unwrap();
            // No caller can make a get without a ticket.
            let action = Action::Get(ours, crate::ops::Sink::Discard);
            let result = lane.0.run(&options, |state, options| state.draft(action, Span::default(), options));
            assert_eq!(result.unwrap_err().kind(), ErrorKind::Poisoned);
            assert_eq!(lane.poll().unwrap_err().kind(), ErrorKind::Poisoned);
            let event = other.wait(Some(std::time::Duration::from_secs(30))).unwrap();
            assert!(matches!(event, Some(Event::PeerLeft { .. })), "{event:?}");
        }
    }

    #[test]
    #[ignore = "needs an NVIDIA GPU"]
    fn after_a_panic_a_blocking_call_waits_for_the_gpu() {
        use std::sync::atomic::{AtomicBool, Ordering};

        use crate::memory::{Buffer, Device};
        use crate::sys::cuda::{Context, OwnedStream};

        static HAS_STALL_ENDED: AtomicBool = AtomicBool::new(false);
        extern "C" fn stall(_: *mut std::ffi::c_void) {
            std::thread::sleep(std::time::Duration::from_secs(2));
            HAS_STALL_ENDED.store(true, Ordering::SeqCst);
        }

        let (engine, options, gpu) = (Engine::new().unwrap(), Options::new(), Device::Cuda(0));
        let (context, message) = (Context::get(0).unwrap(), vec![7; 1 << 20]);
        let stream = OwnedStream::new(context, false).unwrap();
        for config in [LaneConfig::new(), LaneConfig::new().worker_unpinned()] {
            let mut lane = engine.lane(&config.device(gpu)).unwrap();
            let mut owner = engine.lane(&LaneConfig::new().worker_unpinned()).unwrap();
            let [ours, theirs] = [&mut lane, &mut owner].map(|lane| lane.open(&EndpointConfig::new()).unwrap());
            lane.connect_blocking(ours, &owner.endpoint_info(theirs).unwrap().address, &options).unwrap();
            let ticket = owner.put_blocking(theirs, &message, &options).unwrap();
            let memory = Buffer::zeroed(gpu, message.len()).unwrap();

            HAS_STALL_ENDED.store(false, Ordering::SeqCst);
            let entered = context.enter().unwrap();
            // SAFETY: the stream is live, the function takes nothing, and the memory outlives the copy.
            let destination = unsafe {
                cudarc::driver::sys::cuLaunchHostFunc(stream.get().as_raw().cast(), Some(stall), std::ptr::null_mut())
                    .result()
                    .unwrap();
                Buffer::from_raw(memory.as_ptr(), memory.len(), gpu)
            };
            drop(entered);
            lane.get(1, ours, &ticket, destination, &options.after(stream.get()).then(stream.get())).unwrap();

            // No caller can make a get without a ticket.
            let action = Action::Get(ours, crate::ops::Sink::Discard);
            let result = lane.0.run(&options, |state, options| state.draft(action, Span::default(), options));
            assert_eq!(
                (result.unwrap_err().kind(), HAS_STALL_ENDED.load(Ordering::SeqCst)),
                (ErrorKind::Poisoned, true)
            );
            let mut landed = vec![0; message.len()];
            memory.read(0, &mut landed).unwrap();
            assert!(landed == message);
        }
    }
}
