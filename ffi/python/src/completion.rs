//! An operation's result, as Python sees it.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use spinlane::TensorInfo;

use crate::dtype;
use crate::element::Element;
use crate::errors::{Failure, Result};
use crate::progress::{Outcome, Progress};
use crate::relay::Peer;
use crate::shared_lane::SharedLane;
use crate::tensor::Tensor;

#[pyclass(frozen, module = "spinlane")]
pub(crate) struct Completion {
    pub(crate) shared: Arc<SharedLane>,
    pub(crate) progress: Arc<Progress>,
}

impl Completion {
    fn outcome(&self) -> &Outcome {
        self.progress.outcome.get().expect("a completion is made from an outcome")
    }

    /// The sender's dtype and shape, if DLPack can describe them.
    fn info(&self) -> Option<TensorInfo> {
        self.outcome().info.filter(|info| Element::from_label(info.dtype()).dtype().is_some())
    }
}

#[pymethods]
impl Completion {
    #[getter]
    fn nbytes(&self) -> usize {
        self.outcome().len
    }

    #[getter]
    fn path(&self) -> Option<String> {
        self.outcome().path.map(|path| path.to_string())
    }

    #[getter]
    fn duration(&self) -> Option<f64> {
        self.outcome().duration.map(|duration| duration.as_secs_f64())
    }

    #[getter]
    fn peer(&self) -> Option<Peer> {
        self.outcome().peer.map(|handle| Peer { shared: self.shared.clone(), handle })
    }

    #[getter]
    fn tag(&self) -> u64 {
        self.outcome().tag
    }

    #[getter]
    fn dtype(&self) -> Option<&'static str> {
        dtype::name_of(self.info()?.dtype())
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyTuple>>> {
        self.info().map(|info| PyTuple::new(py, dtype::shape_of(&info))).transpose()
    }

    #[getter]
    fn data(&self) -> Result<Tensor> {
        let tensor = self.progress.payload().tensor.as_deref().map(Tensor::share);
        tensor.ok_or_else(|| Failure::invalid("only a borrow, or a read with no `out`, brings a tensor"))
    }

    #[getter]
    fn reply_status(&self) -> Option<i32> {
        self.outcome().reply.map(|reply| reply.status)
    }

    fn __repr__(&self) -> String {
        format!("<spinlane.Completion of {} bytes by {}>", self.nbytes(), self.path().as_deref().unwrap_or("no path"))
    }
}
