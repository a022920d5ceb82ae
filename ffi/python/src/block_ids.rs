//! Block ids from lists, ranges and arrays. A direct pull takes microseconds, so none is read as Python would.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyRange, PyRangeMethods, PyTuple};
use spinlane::{DType, Device};

use crate::buffer_protocol::BufferExport;
use crate::element::Element;
use crate::errors::{Failure, Result};
use crate::frameworks::is_torch_tensor;
use crate::view::{Purpose, View};

/// One more than the engine takes in a call, so that it refuses an endless sequence with its own words.
const MAX_IDS: usize = (1 << 26) + 1;

pub(crate) fn block_ids(ids: &Bound<'_, PyAny>) -> Result<Vec<u32>> {
    if let Ok(list) = ids.cast_exact::<PyList>() {
        return of_objects(list.iter());
    }
    if let Ok(tuple) = ids.cast_exact::<PyTuple>() {
        return of_objects(tuple.iter());
    }
    if let Ok(range) = ids.cast::<PyRange>()
        && let (Ok(start), Ok(step), Ok(len)) = (range.start(), range.step(), range.len())
    {
        return of_numbers((0..len.min(MAX_IDS)).map(|index| start as i128 + step as i128 * index as i128));
    }
    if (is_torch_tensor(ids)? || BufferExport::is_offered_by(ids))
        && let Some(ids) = View::new(ids, Purpose::Describe, None).ok().and_then(|view| of_view(&view))
    {
        return ids;
    }
    // A tensor's elements are slow to take one by one.
    let to_list = intern!(ids.py(), "tolist");
    let ids = if ids.hasattr(to_list)? { ids.call_method0(to_list)? } else { ids.clone() };
    ids.try_iter()?.take(MAX_IDS).map(|id| of_object(&id?)).collect()
}

fn of_object(id: &Bound<'_, PyAny>) -> Result<u32> {
    id.extract().map_err(|_| Failure::invalid(format_args!("{id:?} is not a block id")))
}

fn of_objects<'py>(objects: impl ExactSizeIterator<Item = Bound<'py, PyAny>>) -> Result<Vec<u32>> {
    let mut ids = Vec::with_capacity(objects.len());
    for object in objects {
        ids.push(of_object(&object)?);
    }
    Ok(ids)
}

fn of_numbers(numbers: impl ExactSizeIterator<Item = i128>) -> Result<Vec<u32>> {
    let mut ids = Vec::with_capacity(numbers.len());
    for number in numbers {
        ids.push(number.try_into().map_err(|_| Failure::invalid(format_args!("{number} is not a block id")))?);
    }
    Ok(ids)
}

/// None unless it is a row of the usual integers in host memory.
fn of_view(view: &View) -> Option<Result<Vec<u32>>> {
    fn read<T: Into<i128>>(view: &View) -> Result<Vec<u32>> {
        // SAFETY: the view is contiguous and keeps its memory, and any bits are an integer.
        let number = |index| unsafe { (view.address as *const T).add(index).read_unaligned() }.into();
        of_numbers((0..(view.len / size_of::<T>()).min(MAX_IDS)).map(number))
    }
    match view.element.and_then(Element::dtype).filter(|_| view.device == Device::Cpu && view.rank() == 1)? {
        DType::I32 => Some(read::<i32>(view)),
        DType::U32 => Some(read::<u32>(view)),
        DType::I64 => Some(read::<i64>(view)),
        DType::U64 => Some(read::<u64>(view)),
        _ => None,
    }
}
