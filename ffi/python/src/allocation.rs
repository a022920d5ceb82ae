//! Host memory for a message or a reply that has no `out`.

use spinlane::{Buffer, Device, ErrorKind};

use crate::errors::{Failure, Result};

/// Asking how much memory is available costs little beside filling this much.
const MAX_UNCHECKED_BYTES: usize = 16 << 20;

/// Room for a message whose length a peer has chosen. Linux would grant any amount and then kill the
/// process, so one message may have half of what the machine and the cgroup still have.
pub(crate) fn message_buffer(len: usize) -> Result<Buffer> {
    if len > MAX_UNCHECKED_BYTES {
        let limit = spinlane::bindings::available_host_bytes() / 2;
        if len > limit {
            let text = format!(
                "the message has {len} bytes, and a read with no `out` allocates at most half of the available \
                 memory, {limit} bytes now; give it an `out`, or discard the message"
            );
            return Err(Failure::new(ErrorKind::TooLarge, text));
        }
    }
    Ok(Buffer::zeroed(Device::Cpu, len)?)
}

/// Splits a host buffer whose first `len` bytes are wanted into one that holds those, and one that
/// is free again if that was worth a copy.
pub(crate) fn trim(buffer: Buffer, len: usize) -> (Buffer, Option<Buffer>) {
    let copy = || {
        let mut copy = Buffer::zeroed(Device::Cpu, len).ok()?;
        copy.write(0, buffer.as_slice()?.get(..len)?).ok().map(|()| copy)
    };
    match (len < buffer.capacity() / 2).then(copy).flatten() {
        Some(copy) => (copy, Some(buffer)),
        None => (buffer, None),
    }
}
