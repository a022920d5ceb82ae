//! What `send` and `recv` share: their protocol, the connection, and the way to and from a GPU.

mod link;
mod network;
pub mod protocol;
mod staging;

use std::time::Duration;

use spinlane::{Device, Path};

pub use link::{Link, Message, Step, details, report_refusal};
pub use network::{Network, TOKEN_VARIABLE, is_network};
pub use staging::Staging;

use crate::terminal::{count, rate, size};

/// The longest message that a side takes on `device`. On the host, pieces that stay in the cache
/// are the quickest. On a GPU most tensors lie whole, and the large ones go by device slots.
pub fn max_piece_bytes(device: Device) -> usize {
    if device == Device::Cpu { 1 << 20 } else { 128 << 20 }
}

/// How many buffers of this size a side keeps in flight, so that the disk and the relay overlap.
fn buffer_count(piece_bytes: usize) -> usize {
    ((8 << 20) / piece_bytes.max(1)).clamp(2, 64)
}

/// The paths that messages took, in the order of their numbers.
#[derive(Default)]
pub struct Paths(Vec<Path>);

impl Paths {
    pub fn add(&mut self, path: Option<Path>) {
        if let Some(path) = path.filter(|path| !self.0.contains(path)) {
            self.0.push(path);
            self.0.sort_by_key(|path| path.code());
        }
    }

    pub fn list(&self) -> String {
        if self.0.is_empty() {
            "none".into()
        } else {
            self.0.iter().map(Path::to_string).collect::<Vec<_>>().join(", ")
        }
    }
}

/// What a finished transfer did.
pub struct Summary {
    pub tensors: usize,
    pub file_bytes: u64,
    pub paths: Paths,
}

impl Summary {
    pub fn describe(&self, device: Device, elapsed: Duration) -> String {
        format!(
            "{}, {} in {:.2} s ({}); device: {device}; path: {}",
            count(self.tensors, "tensor"),
            size(self.file_bytes),
            elapsed.as_secs_f64(),
            rate(self.file_bytes, elapsed),
            self.paths.list()
        )
    }
}
