//! A peer's GPU memory, its device pool and its exports, as the control thread maps and keeps it.
//!
//! A mapping keeps its owner's GPU memory, so it must go as soon as the owner does, whether or not the lane is
//! polled. So the connection owns it, and the lane has a reference only while an operation reads it.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};

use spinlane_ring::fork::Fd;

use crate::error::{ErrorKind, Result};
use crate::memory::{GpuImport, SharedMemory, Span};
use crate::relay::wire::packet::{ExportPart, malformed};
use crate::sys::cuda::Context;

#[derive(Default)]
pub(super) struct GpuImports {
    /// The export whose parts are arriving. A failure is kept until the last of them.
    partial: Option<(u64, Result<GpuImport>)>,
    mapped: HashMap<u64, Arc<SharedMemory>>,
    pool: Option<Arc<SharedMemory>>,
}

impl GpuImports {
    pub(super) fn keep_pool(&mut self, pool: SharedMemory) -> (Span, Weak<SharedMemory>) {
        (pool.span(), Arc::downgrade(self.pool.insert(Arc::new(pool))))
    }

    /// Returns what has become of the export, once this is its last part.
    pub(super) fn on_part(
        &mut self,
        gpu: Option<&'static Context>,
        part: &ExportPart,
        fds: Result<Vec<Fd>>,
    ) -> Option<Result<&Arc<SharedMemory>>> {
        let gpu = gpu.filter(|gpu| gpu.can_read(part.gpu)).ok_or(ErrorKind::PathUnavailable.into());
        let memory = match part.ipc_handle {
            Some(handle) => gpu.and_then(|gpu| GpuImport::of_allocation(gpu, handle, part.total_len)),
            None => {
                let earlier = self.partial.take().filter(|(id, _)| *id == part.id).map(|(_, import)| import);
                let import = earlier.unwrap_or_else(|| GpuImport::in_parts(gpu?, part.total_len));
                let import = import.and_then(|mut import| {
                    let fds = fds?;
                    let fd = fds.first().ok_or_else(|| malformed("a part of its cache has no descriptor"))?;
                    import.add_part(fd.as_fd(), part.len).map(|()| import)
                });
                if !part.is_last {
                    self.partial = Some((part.id, import));
                    return None;
                }
                import.map(GpuImport::finish)
            }
        };
        Some(memory.map(|memory| &*self.mapped.entry(part.id).insert_entry(Arc::new(memory)).into_mut()))
    }

    pub(super) fn forget(&mut self, id: u64) {
        self.mapped.remove(&id);
    }
}
