//! The keyword arguments that every operation takes.

use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use spinlane::{Device, Options, Path, Stream};

use crate::errors::{Failure, Result};
use crate::frameworks::{Framework, current_cupy_stream, one_stream, stream_handle};
use crate::lane::with;
use crate::quantities::{seconds, to_duration};
use crate::view::{Purpose, View};

fn parse_path(name: &str) -> Result<Path> {
    let (paths, wanted) = (|| (1..).map_while(Path::from_code), name.trim().replace('_', "-"));
    paths().find(|path| path.to_string().eq_ignore_ascii_case(&wanted)).ok_or_else(|| {
        let names: Vec<_> = paths().map(|path| path.to_string()).collect();
        Failure::invalid(format_args!("{name:?} is not a path; they are {}", names.join(", ")))
    })
}

#[derive(Default)]
pub(crate) struct Settings {
    options: Options,
    pub(crate) timeout: Option<Duration>,
    pub(crate) stream: Option<usize>,
    is_named: bool,
    wants_order: bool,
    pub(crate) path: Option<Path>,
    /// What would be a warning about a tensor is an error.
    pub(crate) is_strict: bool,
}

impl Settings {
    pub(crate) fn parse(keywords: Option<&Bound<'_, PyDict>>) -> Result<Self> {
        let mut settings = Self::default();
        for (name, value) in keywords.into_iter().flatten() {
            let options = settings.options;
            match name.cast::<PyString>().map_err(PyErr::from)?.to_str()? {
                "timeout" => settings.timeout = to_duration("timeout", seconds(&value)?)?,
                "stream" | "path" | "max_sms" | "offer_timeout" if value.is_none() => {}
                "stream" => (settings.stream, settings.is_named) = (Some(stream_handle(&value)?), true),
                "path" => settings.path = Some(parse_path(&value.extract::<String>()?)?),
                "max_sms" => settings.options = options.max_sms(value.extract()?),
                "offer_timeout" => {
                    let timeout = to_duration("offer_timeout", seconds(&value)?)?;
                    settings.options = options.offer_timeout(timeout.unwrap_or(Duration::MAX));
                }
                "ordered" => settings.wants_order = value.is_truthy()?,
                "strict" => settings.is_strict = value.is_truthy()?,
                "background" => settings.options = if value.is_truthy()? { options.background() } else { options },
                other => return Err(PyTypeError::new_err(format!("unexpected keyword argument {other:?}")).into()),
            }
        }
        Ok(settings)
    }

    /// Follows the framework's current stream for GPU memory, unless the caller has named one.
    pub(crate) fn follow(&mut self, py: Python<'_>, lane: Device, memory: Device, framework: Framework) -> Result<()> {
        let Device::Cuda(ordinal) = memory else { return Ok(()) };
        if memory != lane {
            return Err(Failure::invalid(format_args!("the tensor is on {memory}, but the lane's device is {lane}")));
        }
        if !self.is_named {
            let current = framework.current_stream(py, ordinal)?;
            self.stream = Some(one_stream(self.stream.unwrap_or(current), current)?);
        }
        Ok(())
    }

    /// A tensor of the operation, for a lane with this device.
    pub(crate) fn view(&mut self, tensor: &Bound<'_, PyAny>, purpose: Purpose, lane: Device) -> Result<View> {
        let mut view = View::new(tensor, purpose, self.stream.filter(|_| self.is_named))?;
        if view.is_managed && lane != Device::Cpu {
            view.device = lane;
        }
        self.follow(tensor.py(), lane, view.device, view.framework)?;
        Ok(view)
    }

    /// The object that would destroy the stream if it were dropped. A read keeps that, since it may
    /// use the stream again after its call has returned.
    pub(crate) fn stream_owner(
        &self,
        py: Python<'_>,
        keywords: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Option<Py<PyAny>>> {
        let owner = match (self.stream, keywords) {
            (None | Some(0), _) => None,
            (_, Some(keywords)) if self.is_named => keywords.get_item("stream")?,
            // torch never destroys its streams.
            _ => current_cupy_stream(py)?,
        };
        Ok(owner.map(Bound::unbind))
    }

    pub(crate) fn stream(&self) -> Option<Stream> {
        // SAFETY: the handle is a framework's live stream, or a number that the user vouches for.
        self.stream.map(|handle| unsafe { Stream::from_raw(handle as *mut _) })
    }

    /// Whether the stream is to wait for the operation.
    pub(crate) fn is_ordered(&self) -> bool {
        self.wants_order && self.stream.is_some()
    }

    pub(crate) fn options(&self) -> Options {
        let options = with(with(self.options, self.timeout, Options::timeout), self.path, Options::path);
        match self.stream() {
            Some(stream) if self.wants_order => options.after(stream).then(stream),
            Some(stream) => options.after(stream),
            None => options,
        }
    }
}
