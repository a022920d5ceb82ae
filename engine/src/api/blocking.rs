//! Running a draft to its end. A blocking call borrows its memory, so it returns only when nothing
//! touches that memory any more.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::lane::LaneState;
use super::slots::Waiter;
use super::submit::Draft;
use super::{Completion, Options};
use crate::error::{Error, ErrorKind, Result};
use crate::ops::{Flags, Steps};
use crate::sys::{NEVER, now_ns};

impl LaneState {
    /// Returns the options with the time that is left. A blocking call has finished its copy when
    /// it returns, so no stream has to wait for it.
    #[inline(always)]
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

    #[inline(always)]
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
    #[inline(always)]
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
        let completion = self.slots.completion(&outcome, &self.core);
        self.slots.pass_on(Waiter::Nobody, &self.core);
        completion.error().map_or(Ok(completion), Err)
    }
}
