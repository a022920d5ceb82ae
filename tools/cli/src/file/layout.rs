//! Where the tensors of a safetensors file lie.
//!
//! ```text
//! 0                      8             8 + N
//! | N, little-endian u64 | JSON header | the tensors, with no gaps
//! ```
//!
//! The `safetensors` crate refuses a dtype that is newer than itself. Moving a tensor needs only
//! its offsets, so the header is read here.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use spinlane::DType;

/// The format's own limit.
pub const MAX_HEADER_BYTES: u64 = 100_000_000;
/// The size of the header's length.
pub(super) const PREFIX_BYTES: u64 = 8;
pub(super) const METADATA_KEY: &str = "__metadata__";

/// What the header says of one tensor. Offsets count from the header's end.
#[derive(Deserialize, Serialize)]
pub(super) struct HeaderEntry {
    pub dtype: String,
    pub shape: Vec<u64>,
    pub data_offsets: (u64, u64),
}

/// Offsets count from the start of the file.
pub struct Tensor {
    pub name: String,
    pub dtype: String,
    pub shape: Vec<u64>,
    pub start: u64,
    pub end: u64,
}

/// The tensors of a file, which fill it from the header's end to its own.
pub struct Layout {
    /// In the file's order.
    pub tensors: Vec<Tensor>,
    /// The writer's notes.
    pub metadata: BTreeMap<String, String>,
}

/// A tensor, or a part of one that is too long for one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece<'a> {
    /// The tensor's name.
    pub name: &'a str,
    /// From the start of the file.
    pub offset: u64,
    pub len: usize,
}

impl Layout {
    /// Reads the JSON `header` of a file that has `file_bytes` in all.
    pub fn parse(header: &[u8], file_bytes: u64) -> Result<Self> {
        let mut entries: BTreeMap<String, &RawValue> =
            serde_json::from_slice(header).context("its header is not a valid JSON object")?;
        let metadata = entries.remove(METADATA_KEY).map(notes).unwrap_or_default();
        let data_start = PREFIX_BYTES + header.len() as u64;
        let mut tensors = Vec::with_capacity(entries.len());
        for (name, entry) in entries {
            tensors.push(locate(&name, entry, data_start).with_context(|| format!("its tensor {name:?} is damaged"))?);
        }
        tensors.sort_by_key(|tensor| (tensor.start, tensor.end));

        let mut end = data_start;
        for Tensor { name, start, end: next_end, .. } in &tensors {
            ensure!(*start >= end, "its tensor {name:?} overlaps another");
            ensure!(*start == end, "the {} bytes before its tensor {name:?} belong to no tensor", start - end);
            end = *next_end;
        }
        ensure!(end <= file_bytes, "it is truncated: it has {file_bytes} bytes, and its header describes {end}");
        ensure!(end == file_bytes, "it has {} trailing bytes that belong to no tensor", file_bytes - end);
        Ok(Self { tensors, metadata })
    }

    pub fn tensor_count(&self) -> usize {
        self.tensors.len()
    }

    /// The size of all tensors together.
    pub fn data_bytes(&self) -> u64 {
        self.tensors.iter().map(|tensor| tensor.end - tensor.start).sum()
    }

    /// The length of the longest of the [`pieces`](Self::pieces).
    pub fn longest_piece(&self, max_bytes: usize) -> usize {
        self.tensors.iter().map(|tensor| (tensor.end - tensor.start) as usize).max().unwrap_or(0).min(max_bytes)
    }

    /// The tensors in the file's order, cut to at most `max_bytes`. An empty tensor has no piece.
    pub fn pieces(&self, max_bytes: usize) -> impl Iterator<Item = Piece<'_>> {
        self.tensors.iter().flat_map(move |Tensor { name, start, end, .. }| {
            let piece_at = move |offset| Piece { name, offset, len: max_bytes.min((end - offset) as usize) };
            (*start..*end).step_by(max_bytes).map(piece_at)
        })
    }
}

/// The format allows only text. Other values are kept as their JSON, since no tensor depends on them.
fn notes(entry: &RawValue) -> BTreeMap<String, String> {
    let values: BTreeMap<String, &RawValue> = serde_json::from_str(entry.get()).unwrap_or_default();
    let text = |value: &RawValue| serde_json::from_str(value.get()).unwrap_or_else(|_| value.get().to_owned());
    values.into_iter().map(|(key, value)| (key, text(value))).collect()
}

fn locate(name: &str, entry: &RawValue, data_start: u64) -> Result<Tensor> {
    let HeaderEntry { dtype, shape, data_offsets: (start, end) } = serde_json::from_str(entry.get())?;
    let bytes = end.checked_sub(start).context("its offsets run backwards")?;
    // The size of a dtype that is not known here goes unchecked.
    if let Some(DType { bits, .. }) = DType::from_short_name(&dtype) {
        let needed_bits = shape.iter().fold(u128::from(bits), |bits, &extent| bits.saturating_mul(extent.into()));
        ensure!(needed_bits.div_ceil(8) == bytes.into(), "{bytes} bytes do not make {dtype} of shape {shape:?}");
    }
    let end = data_start.checked_add(end).ok_or_else(|| anyhow!("it ends beyond any file, at {end}"))?;
    Ok(Tensor { name: name.into(), dtype, shape, start: data_start + start, end })
}
