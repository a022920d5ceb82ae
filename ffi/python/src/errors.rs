//! The engine's errors as exceptions, whose classes are in `_errors.py`.

use std::fmt::Display;

use pyo3::prelude::*;
use spinlane::ErrorKind;

/// A failure that may have been made without the GIL.
pub(crate) enum Failure {
    Engine(ErrorKind, String),
    Python(PyErr),
}

pub(crate) type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    pub(crate) fn new(kind: ErrorKind, text: impl Display) -> Self {
        Self::Engine(kind, text.to_string())
    }

    pub(crate) fn invalid(text: impl Display) -> Self {
        Self::new(ErrorKind::InvalidArgument, text)
    }

    /// Says which of a mapping's values it is about. An exception keeps its class if that takes a text.
    pub(crate) fn about(self, py: Python<'_>, key: &str) -> Self {
        match self {
            Self::Engine(kind, text) => Self::new(kind, format_args!("{key:?}: {text}")),
            Self::Python(error) if !error.is_instance_of::<pyo3::exceptions::PyException>(py) => error.into(),
            Self::Python(error) => {
                let text = format!("{key:?}: {}", error.value(py));
                let renamed =
                    error.get_type(py).call1((&text,)).map_or_else(|_| Self::invalid(text).into(), PyErr::from_value);
                renamed.set_cause(py, Some(error));
                renamed.into()
            }
        }
    }
}

/// Why an operation failed. It holds no Python object, so it can be kept and dropped anywhere.
#[derive(Clone)]
pub(crate) struct Fault {
    pub(crate) kind: ErrorKind,
    pub(crate) text: String,
}

impl Fault {
    pub(crate) fn new(kind: ErrorKind, text: impl Display) -> Self {
        Self { kind, text: text.to_string() }
    }

    pub(crate) fn too_small(len: usize) -> Self {
        Self::new(ErrorKind::TooSmall, format_args!("{}: {len} bytes needed", ErrorKind::TooSmall))
    }

    pub(crate) fn passed_on() -> Self {
        Self::new(ErrorKind::Cancelled, "the wait was cancelled, and what it had taken has been passed on")
    }
}

impl From<ErrorKind> for Fault {
    fn from(kind: ErrorKind) -> Self {
        Self::new(kind, kind)
    }
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Engine(kind, text) => Self { kind, text },
            Failure::Python(error) => Self::new(ErrorKind::InvalidArgument, error),
        }
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Engine(fault.kind, fault.text)
    }
}

pub(crate) fn exception(py: Python<'_>, kind: ErrorKind, text: &str, completion: Option<Py<PyAny>>) -> PyErr {
    py.import("spinlane._errors")
        .and_then(|errors| errors.call_method1("make", (format!("{kind:?}"), text, completion)))
        .map_or_else(|error| error, PyErr::from_value)
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Engine(kind, text) => Python::attach(|py| exception(py, kind, &text, None)),
            Failure::Python(error) => error,
        }
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<ErrorKind> for Failure {
    fn from(kind: ErrorKind) -> Self {
        Self::new(kind, kind)
    }
}

impl From<spinlane::Error> for Failure {
    fn from(error: spinlane::Error) -> Self {
        Self::new(error.kind(), error)
    }
}

impl<T> From<spinlane::Refused<T>> for Failure {
    fn from(refused: spinlane::Refused<T>) -> Self {
        refused.error.into()
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::new(ErrorKind::System, format_args!("a system call failed: {error}"))
    }
}

impl From<rustix::io::Errno> for Failure {
    fn from(errno: rustix::io::Errno) -> Self {
        std::io::Error::from(errno).into()
    }
}

impl<T> From<std::sync::PoisonError<T>> for Failure {
    fn from(_: std::sync::PoisonError<T>) -> Self {
        ErrorKind::Poisoned.into()
    }
}

/// Comes before any lock is taken, since a thread that the child lacks may have held it.
pub(crate) fn check_process(lineage: spinlane::bindings::Lineage) -> Result<()> {
    if lineage.is_inherited() {
        return Err(Failure::new(
            ErrorKind::Forked,
            "the object was inherited through fork; make a new one in the child",
        ));
    }
    Ok(())
}
