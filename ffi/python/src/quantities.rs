//! Sizes and times as arguments. Each is a number, or text such as `"1.5g"` or `"500ms"`, as the command takes.

use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyString;
use spinlane::bindings::{parse_seconds, parse_size};

use crate::errors::{Failure, Result};

/// A number of bytes, or None.
pub(crate) fn size(value: &Bound<'_, PyAny>) -> PyResult<Option<usize>> {
    let Ok(text) = value.cast::<PyString>() else { return value.extract() };
    Ok(Some(parse_size(text.to_str()?).map_err(Failure::from)?))
}

/// A number of seconds, or None.
pub(crate) fn seconds(value: &Bound<'_, PyAny>) -> PyResult<Option<f64>> {
    let Ok(text) = value.cast::<PyString>() else { return value.extract() };
    let not_a_time = |advice| Failure::invalid(format_args!("{text:?} is not a time; {advice}"));
    Ok(Some(parse_seconds(text.to_str()?).map_err(not_a_time)?.as_secs_f64()))
}

/// None means for ever, as does a time that is too long to count.
pub(crate) fn to_duration(name: &str, seconds: Option<f64>) -> Result<Option<Duration>> {
    match seconds {
        Some(seconds) if seconds >= 0.0 => Ok(Duration::try_from_secs_f64(seconds).ok()),
        Some(seconds) => Err(Failure::invalid(format_args!("{name} is {seconds}; give seconds from 0 up, or None"))),
        None => Ok(None),
    }
}
