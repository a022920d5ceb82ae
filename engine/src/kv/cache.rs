//! A layout whose memory has been looked at.

use std::fmt;
use std::ops::Range;
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use zerocopy::IntoBytes;

use super::description::RegionPlace;
use super::layout::{KvLayout, KvRegion};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Device, Export, Span};
use crate::sys::cuda::{Context, Residence};

/// What kind of memory addresses lie in, which decides who can copy them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Plain host memory. A copy to or from a GPU is staged through pinned memory.
    #[default]
    Host,
    /// Host memory that CUDA has allocated or registered, which the GPU reaches directly.
    Pinned,
    /// The memory of the lane's GPU.
    Gpu,
}

/// A registered KV cache. Clones are cheap, and work on any lane that has the same device.
#[derive(Clone)]
pub struct KvCache(Arc<Registered>);

struct Registered {
    /// No other cache of this process has had it.
    serial: u64,
    layout: KvLayout,
    kind: MemoryKind,
    /// The device of the lane that registered it.
    lane_device: Device,
    /// For each group: its regions, and the blocks that all of them have.
    groups: Vec<(Range<usize>, usize)>,
    /// What it lies in, in the order of their addresses. There are none unless it allows direct pulls.
    exports: Vec<Export>,
}

// Nothing in it changes once it is made, so a panic cannot leave it half changed.
impl RefUnwindSafe for Registered {}

impl KvCache {
    /// Finds out what memory a layout lies in, as a lane with this GPU sees it.
    pub(crate) fn register(layout: &KvLayout, gpu: Option<&'static Context>) -> Result<Self> {
        let lane_device = gpu.map_or(Device::Cpu, |gpu| Device::Cuda(gpu.ordinal));
        if layout.device != Device::Cpu && layout.device != lane_device {
            return Err(Error::invalid(format!(
                "the layout is on {}, but the lane's device is {lane_device}",
                layout.device
            )));
        }
        let kind = gpu.map_or(Ok(MemoryKind::Host), |gpu| kind_of(layout, gpu))?;
        let last_group = layout.regions.last().map_or(0, |region| region.group);
        let group = |group| {
            let start = layout.regions.partition_point(|region| region.group < group);
            let end = layout.regions.partition_point(|region| region.group <= group);
            (start..end, layout.regions[start..end].iter().map(|region| region.block_count).min().unwrap_or(0))
        };
        let groups = (0..=last_group).map(group).collect();
        let extents = layout.regions.iter().map(|region| region.base..region.base + region.extent_bytes());
        let exports = match layout.is_direct {
            true => Export::covering(extents.collect(), gpu.filter(|_| kind == MemoryKind::Gpu))?,
            false => Vec::new(),
        };
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let serial = SERIALS.fetch_add(1, Ordering::Relaxed);
        Ok(Self(Arc::new(Registered { serial, layout: layout.clone(), kind, lane_device, groups, exports })))
    }

    /// What kind of memory it lies in. A host cache is `Pinned` only if all of it is.
    pub fn memory_kind(&self) -> MemoryKind {
        self.0.kind
    }

    pub(super) fn serial(&self) -> u64 {
        self.0.serial
    }

    pub(crate) fn fingerprint(&self) -> u64 {
        self.0.layout.fingerprint
    }

    /// This cache is the source of a copy to one that has `fingerprint`.
    pub(super) fn check_fingerprint_is(&self, fingerprint: u64) -> Result<()> {
        if self.fingerprint() == fingerprint {
            return Ok(());
        }
        let text =
            format!("the source's fingerprint is {:#x}, and the destination's {fingerprint:#x}", self.fingerprint());
        Err(Error::new(ErrorKind::Mismatch, text))
    }

    /// What a reader maps for a direct pull.
    pub(crate) fn exports(&self) -> &[Export] {
        &self.0.exports
    }

    /// Says where some of its regions lie: within its exports, or else by address.
    pub(crate) fn put_places(&self, regions: &[KvRegion], is_exported: bool, out: &mut Vec<u8>) {
        let exports = if is_exported { self.exports() } else { &[] };
        for region in regions {
            let export = exports.get(exports.partition_point(|export| export.addresses().end <= region.base));
            let (id, address) = export.map_or((0, 0), |export| (export.id(), export.addresses().start));
            out.extend_from_slice(RegionPlace::of(region, id, address).as_bytes());
        }
    }

    pub(crate) fn check_usable_on(&self, lane_device: Device) -> Result<()> {
        if self.0.kind == MemoryKind::Host || self.0.lane_device == lane_device {
            return Ok(());
        }
        let registered_on = self.0.lane_device;
        Err(Error::invalid(format!(
            "the cache was registered for {registered_on}, but the lane's device is {lane_device}"
        )))
    }

    /// Whether some of `span` lies between the first and the last byte of a region.
    pub(crate) fn overlaps(&self, span: Span) -> bool {
        let extent = |region: &KvRegion| Span { address: region.base, len: region.extent_bytes(), ..span };
        self.0.layout.regions.iter().any(|region| extent(region).overlaps(span))
    }

    /// How many blocks a group has: none if there is no such group.
    pub(crate) fn block_count(&self, group: u32) -> usize {
        self.0.groups.get(group as usize).map_or(0, |&(_, block_count)| block_count)
    }

    /// A group's regions in a range of layers, in order.
    #[inline]
    pub(crate) fn regions(&self, group: u32, layers: Range<u32>) -> &[KvRegion] {
        let regions =
            self.0.groups.get(group as usize).map_or(&[][..], |(range, _)| &self.0.layout.regions[range.clone()]);
        let from_start = &regions[regions.partition_point(|region| region.layer < layers.start)..];
        &from_start[..from_start.partition_point(|region| region.layer < layers.end)]
    }
}

fn kind_of(layout: &KvLayout, gpu: &'static Context) -> Result<MemoryKind> {
    let mut kind = if layout.device == Device::Cpu { MemoryKind::Pinned } else { MemoryKind::Gpu };
    // The regions of one allocation follow each other, so it is asked about once.
    let mut checked = 0..0;
    for region in &layout.regions {
        let (mut address, end) = (region.base, region.base + region.extent_bytes());
        // A region may span several allocations.
        while address < end {
            if checked.contains(&address) {
                address = checked.end;
                continue;
            }
            let (residence, allocation) = gpu.locate(address)?;
            match (residence, layout.device) {
                (Residence::Gpu(ordinal), Device::Cuda(wanted)) if ordinal == wanted => {}
                (Residence::Pinned, Device::Cpu) => {}
                (Residence::Unknown, Device::Cpu) => {
                    kind = MemoryKind::Host;
                    break;
                }
                _ => {
                    let text = format!(
                        "layer {} has the address {address:#x}, which is not on {}",
                        region.layer, layout.device
                    );
                    return Err(Error::new(ErrorKind::InvalidArgument, text));
                }
            }
            checked = if allocation.start == checked.end { checked.start..allocation.end } else { allocation };
        }
    }
    Ok(kind)
}

impl fmt::Debug for KvCache {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("KvCache")
            .field("memory_kind", &self.0.kind)
            .field("regions", &self.0.layout.regions.len())
            .finish_non_exhaustive()
    }
}
