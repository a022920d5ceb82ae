//! Every limit of size and count. `docs/limits.md` lists them.

use crate::error::{Error, ErrorKind, Result};

pub(super) const MAX_REQUEST_BYTES: usize = 64 << 20;
/// Above the longest list that the other limits allow.
pub(super) const MAX_RESPONSE_BYTES: usize = 2 << 30;
pub(super) const MAX_CONNECTIONS: usize = 4096;
pub(super) const MAX_ALLOCATIONS: usize = 1 << 20;
pub(super) const MAX_TAG_BYTES: usize = 255;
pub(super) const MAX_KEY_BYTES: usize = 4096;
/// Of all keys and values of a layout, with [`KEY_OVERHEAD_BYTES`] for each.
pub(super) const MAX_METADATA_BYTES: usize = 1 << 30;
pub(super) const KEY_OVERHEAD_BYTES: usize = 128;
pub(super) const EVENTS_KEPT: usize = 256;

pub(super) fn check_len(what: &str, len: usize, limit: usize) -> Result<()> {
    if len <= limit {
        return Ok(());
    }
    Err(Error::new(ErrorKind::TooLarge, format!("{what} has {len} bytes, and the limit is {limit}")))
}

/// Quotes text from outside for an error, cut to a length that suits one.
pub(super) fn quoted(text: &str) -> String {
    match text.char_indices().nth(200) {
        Some((cut, _)) => format!("{:?}...", &text[..cut]),
        None => format!("{text:?}"),
    }
}
