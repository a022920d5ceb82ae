//! The caller's side of rpc.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use spinlane::Buffer;
use spinlane::rpc::{Call, Client};

use crate::blocks::one_or_many;
use crate::errors::Result;
use crate::operation::Operation;
use crate::options::Settings;
use crate::pending::OnCompletion;
use crate::shared_lane::SharedLane;
use crate::view::{KeepAlive, Purpose};

#[pyclass(frozen, module = "spinlane")]
pub(crate) struct RpcClient {
    pub(crate) shared: Arc<SharedLane>,
    pub(crate) handle: Client,
}

#[pymethods]
impl RpcClient {
    #[pyo3(signature = (**options))]
    fn connect(&self, py: Python<'_>, options: Option<&Bound<'_, PyDict>>) -> Result<Operation> {
        let options = Settings::parse(options)?.options();
        let on_completion = OnCompletion::Rpc { client: self.handle, returns_reply: false };
        Operation::start(py, &self.shared, KeepAlive::Nothing, on_completion, |lane, token| {
            Ok(lane.rpc_connect(token, self.handle, &options)?)
        })
    }

    #[pyo3(signature = (op, request, out = None, *, generation = 0, abandon_when_late = false, **options))]
    fn call(
        &self,
        op: u16,
        request: &Bound<'_, PyAny>,
        out: Option<&Bound<'_, PyAny>>,
        generation: u64,
        abandon_when_late: bool,
        options: Option<&Bound<'_, PyDict>>,
    ) -> Result<Operation> {
        let (py, mut settings, mut call, mut keeps) =
            (request.py(), Settings::parse(options)?, Call::new(op), Vec::new());
        call.generation(generation);
        if abandon_when_late {
            call.abandon_when_late();
        }
        let parts = one_or_many(request)?.into_iter().map(|part| (part, Purpose::Read));
        let ranges = out.map(one_or_many).transpose()?.into_iter().flatten().map(|range| (range, Purpose::Write));
        for (tensor, purpose) in parts.chain(ranges) {
            let view = settings.view(&tensor, purpose, self.shared.device)?;
            if purpose == Purpose::Write {
                view.framework.check_mutable(py, settings.is_strict)?;
            }
            // SAFETY: the table of pending operations has `keep` until the call is no longer held.
            unsafe {
                if purpose == Purpose::Read {
                    call.part_lent(&view.buffer())
                } else {
                    call.reply_lent(&view.buffer())
                };
            }
            keeps.push(view.keep);
        }
        let buffer = match out {
            Some(_) => Buffer::from(Vec::new()),
            None => self.shared.with_ops(py, |ops| ops.take_reply_room(self.handle))?,
        };
        let on_completion = OnCompletion::Rpc { client: self.handle, returns_reply: out.is_none() };
        Operation::start(py, &self.shared, KeepAlive::Many(keeps), on_completion, |lane, token| {
            Ok(lane.rpc_call(token, self.handle, &call, buffer, &settings.options())?)
        })
    }

    fn close(&self, py: Python<'_>) -> Result<()> {
        self.shared.with_ops_detached(py, |ops| ops.close_client(self.handle))
    }
}

impl Drop for RpcClient {
    fn drop(&mut self) {
        // It fails in a forked child or on a broken lane, where there is nothing to close.
        Python::try_attach(|py| self.shared.with_ops(py, |ops| ops.drop_client(self.handle)));
    }
}
