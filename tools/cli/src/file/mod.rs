//! Safetensors files: their layout, reading a model from one or from a folder of shards, and writing
//! one whole or not at all.

mod folder;
mod index;
mod input;
mod joined;
mod layout;
mod model;
mod output;
mod plan;

#[cfg(any(test, fuzzing))]
pub use index::Index;
pub use joined::JoinedFile;
pub use layout::{Layout, MAX_HEADER_BYTES};
pub use model::Model;
pub use output::Output;
pub use plan::{FilePlan, TensorDescription};
