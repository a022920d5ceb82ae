//! Laying tensors out in a new safetensors file.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use spinlane::DType;

use super::MAX_HEADER_BYTES;
use super::layout::{HeaderEntry, METADATA_KEY};

pub struct TensorDescription<'a> {
    pub name: &'a str,
    pub dtype: &'a str,
    pub shape: &'a [u64],
    pub len: usize,
}

pub struct FilePlan {
    /// The JSON, padded as the `safetensors` library pads it.
    pub header: Vec<u8>,
    /// The tensors' indexes, in the order in which their bytes follow the header.
    pub order: Vec<usize>,
}

impl FilePlan {
    pub fn new(metadata: &BTreeMap<String, String>, tensors: &[TensorDescription<'_>]) -> Result<Self> {
        let (order, mut fields, mut end) = (aligned_order(tensors), Vec::new(), 0);
        if !metadata.is_empty() {
            fields.push(format!("{METADATA_KEY:?}:{}", serde_json::to_string(metadata)?));
        }
        for &TensorDescription { name, dtype, shape, len } in order.iter().map(|&index| &tensors[index]) {
            ensure!(name != METADATA_KEY, "safetensors does not allow a tensor named {METADATA_KEY}");
            check_dtype(name, dtype)?;
            let data_offsets = (end, end + len as u64);
            let entry = HeaderEntry { dtype: dtype.into(), shape: shape.into(), data_offsets };
            fields.push(format!("{}:{}", serde_json::to_string(name)?, serde_json::to_string(&entry)?));
            end = data_offsets.1;
        }
        let mut header = format!("{{{}}}", fields.join(",")).into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        let len = header.len() as u64;
        ensure!(
            len <= MAX_HEADER_BYTES,
            "the header would have {len} bytes, and safetensors allows {MAX_HEADER_BYTES}"
        );
        Ok(Self { header, order })
    }
}

/// A name that is not known here passes, since a later safetensors may have it.
fn check_dtype(tensor: &str, dtype: &str) -> Result<()> {
    let is_unreadable = match DType::from_short_name(dtype) {
        Some(known) => !known.is_in_safetensors(),
        None => DType::from_name(dtype).is_some(),
    };
    ensure!(!is_unreadable, "the tensor {tensor:?} has the dtype {dtype}, which safetensors cannot read");
    Ok(())
}

/// The file has no gaps, so joined shards could leave a tensor misaligned, which readers that map
/// it refuse. Then the widest dtypes go first.
fn aligned_order(tensors: &[TensorDescription<'_>]) -> Vec<usize> {
    let width = |tensor: &TensorDescription<'_>| {
        DType::from_short_name(tensor.dtype).map_or(1, |dtype| usize::from(dtype.bits).div_ceil(8))
    };
    let mut order: Vec<_> = (0..tensors.len()).collect();
    let advance = |at: usize, tensor| at.is_multiple_of(width(tensor)).then_some(at + tensor.len);
    if tensors.iter().try_fold(0, advance).is_none() {
        order.sort_by_key(|&index| Reverse(width(&tensors[index])));
    }
    order
}
