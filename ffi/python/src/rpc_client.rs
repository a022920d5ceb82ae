//! The caller's side of rpc.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use spinlane::rpc::{Call, Client};

use crate::blocks::one_or_many;
use crate::errors::Result;
use crate::operation::Operation;
use crate::options::Settings;
use crate::pending::OnCompletion;
use crate::relay::destination;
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
        let on_completion = OnCompletion { client: Some(self.handle), ..OnCompletion::default() };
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
        let room = match out {
            Some(_) => 0,
            None => self.shared.with_ops(py, |ops| Ok(ops.lane()?.rpc_info(self.handle)?.max_reply_bytes))?,
        };
        let (buffer, ..) = destination(&self.shared, None, room, &mut settings)?;
        let on_completion =
            OnCompletion { owns_buffer: out.is_none(), client: Some(self.handle), ..OnCompletion::default() };
        Operation::start(py, &self.shared, KeepAlive::Many(keeps), on_completion, |lane, token| {
            Ok(lane.rpc_call(token, self.handle, &call, buffer, &settings.options())?)
        })
    }

    fn close(&self, py: Python<'_>) -> Result<()> {
        self.shared.with_ops_detached(py, |ops| {
            if let Some(lane) = ops.lane().ok().filter(|lane| lane.rpc_info(self.handle).is_ok()) {
                lane.rpc_close(self.handle)?;
            }
            ops.drain()
        })
    }
}
