//! Memory: the caller's buffers, pools and shareable regions.

mod atomic;
mod buffer;
mod device;
mod dtype;
mod export;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod gpu_mapping;
mod hold;
mod loan;
mod pool;
mod region;
mod scratch;
mod shared;
mod size;
pub(crate) mod tensor;
mod valid_span;

pub use buffer::{Buffer, Destination, Source};
pub use device::Device;
pub use dtype::DType;
pub use loan::Loan;
pub use scratch::ScratchPool;
pub use size::parse_size;
pub use tensor::TensorInfo;

pub(crate) use atomic::{AtomicLayout, AtomicMemory, load_bytes, store_bytes};
pub(crate) use buffer::{Owner, checked_part, copy_now};
pub(crate) use device::Span;
pub(crate) use export::{Export, GpuBacking, GpuExport, GpuImport};
pub(crate) use gpu_mapping::GpuMapping;
pub(crate) use hold::{Hold, LaneShared};
pub(crate) use pool::{Locality, Pool, check_fits_in_memory};
pub(crate) use region::{Region, reopen, reopen_read_only};
pub(crate) use shared::{SharedMemory, create_filled_segment, create_segment, join_segment};
pub(crate) use spinlane_ring::mapping::HostMapping;
pub(crate) use valid_span::ValidSpan;
