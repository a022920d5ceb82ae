//! Memory that an operation owns while it is in flight, and memory that a blocking call borrows.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::gpu_mapping::allocate_on_gpu;
use super::shared::zero_on_gpu;
use super::{Device, Hold, Region, Span};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::cuda::{DeviceMemory, OwnedStream};

/// Bytes in host or GPU memory.
///
/// An asynchronous call takes the buffer and its completion gives it back, so nothing can free or
/// change the bytes meanwhile. Dropping a buffer frees its memory, or returns it to its pool.
pub struct Buffer {
    address: usize,
    len: usize,
    capacity: usize,
    device: Device,
    owner: Owner,
}

pub(crate) enum Owner {
    Foreign,
    Vec(Vec<u8>),
    Gpu { _memory: DeviceMemory },
    Region(Arc<Region>),
    Pool(Hold),
}

impl Buffer {
    /// Allocates `len` zero bytes.
    pub fn zeroed(device: Device, len: usize) -> Result<Self> {
        let Some(context) = device.context()? else {
            let mut bytes = Vec::new();
            bytes
                .try_reserve_exact(len)
                .map_err(|_| Error::new(ErrorKind::OutOfMemory, format!("cannot allocate {len} bytes")))?;
            bytes.resize(len, 0);
            return Ok(bytes.into());
        };
        let memory = allocate_on_gpu(|| DeviceMemory::new(context, len))?;
        // SAFETY: the memory is ours.
        unsafe { zero_on_gpu(context, memory.address(), len) }?;
        Ok(Self::new(memory.address(), len, device, Owner::Gpu { _memory: memory }))
    }

    /// Allocates `len` zero bytes that peers can map, so that
    /// [`publish`](crate::Lane::publish) lends them with no copy. A peer that is lent any part of
    /// the allocation can read all of it until it is freed.
    pub fn shareable(device: Device, len: usize) -> Result<Self> {
        Ok(Self::in_region(Region::create(device, len)?, len, device))
    }

    /// Allocates `len` zero bytes of host memory that GPUs reach directly. It is
    /// [shareable](Self::shareable) too. `gpu` is any GPU that will use it.
    pub fn pinned(gpu: Device, len: usize) -> Result<Self> {
        let context =
            gpu.context()?.ok_or_else(|| Error::invalid("memory is pinned for a GPU; give one as the device"))?;
        Ok(Self::in_region(Region::in_host(len, Some(context))?, len, Device::Cpu))
    }

    /// Maps shareable memory that was made elsewhere: for the CPU a `memfd` that allows sealing,
    /// and for a GPU the descriptor of a CUDA VMM allocation. `len` is its whole size.
    ///
    /// # Safety
    /// Nothing else touches the memory while a slice of the buffer lives or an operation has it.
    pub unsafe fn from_fd(fd: OwnedFd, len: usize, device: Device) -> Result<Self> {
        Ok(Self::in_region(Region::adopt(fd, device, len)?, len, device))
    }

    /// Wraps memory that stays the caller's, such as a torch tensor.
    ///
    /// # Safety
    /// `len` bytes at `pointer` lie on `device` and outlive the buffer. While an operation has the
    /// buffer, or a slice of it lives, nothing else writes them, or reads them if they are being
    /// written; GPU work that the operation's streams order counts as before or after it. Memory
    /// that is only ever a source may be read-only.
    #[inline]
    pub unsafe fn from_raw(pointer: *mut u8, len: usize, device: Device) -> Self {
        Self::new(pointer as usize, len, device, Owner::Foreign)
    }

    #[inline]
    pub(crate) fn new(address: usize, len: usize, device: Device, owner: Owner) -> Self {
        Self { address, len, capacity: len, device, owner }
    }

    fn in_region(region: Region, len: usize, device: Device) -> Self {
        Self::new(region.memory.span().address, len, device, Owner::Region(region.share()))
    }

    /// Cuts a shareable buffer in two and returns the part from `at` on, so that the parts can be
    /// in flight separately. The memory is freed with the last part.
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        // SAFETY: this buffer gives up the range.
        let tail = unsafe { self.alias(at..self.len) }?;
        (self.len, self.capacity) = (at, at);
        Ok(tail)
    }

    /// A second buffer over a range of a shareable one. The memory is freed with the last of them.
    ///
    /// # Safety
    /// While either buffer is read, or is a source in flight, the bytes that they have in common
    /// are not written through the other.
    pub unsafe fn alias(&self, range: Range<usize>) -> Result<Self> {
        let Owner::Region(region) = &self.owner else {
            return Err(Error::fixed(ErrorKind::InvalidArgument, "only a shareable buffer can be divided"));
        };
        let len = range
            .end
            .checked_sub(range.start)
            .ok_or(Error::fixed(ErrorKind::InvalidArgument, "the range runs backwards"))?;
        Ok(Self::new(self.part(range.start, len)?.address, len, self.device, Owner::Region(region.clone())))
    }

    /// How many bytes an operation sends from it, or may receive into it.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The greatest length that it can be given.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Changes the length, within the capacity. No byte changes.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        if len > self.capacity {
            return Err(Error::limit(ErrorKind::TooSmall, "the buffer's capacity", len, self.capacity));
        }
        self.len = len;
        Ok(())
    }

    /// Where the bytes lie.
    #[inline]
    pub fn device(&self) -> Device {
        self.device
    }

    /// The first byte: a device pointer for GPU memory.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.address as *mut u8
    }

    /// The bytes, unless they are on a GPU or were lost in a fork.
    #[inline]
    pub fn as_slice(&self) -> Option<&[u8]> {
        // SAFETY: the buffer owns initialised host memory, which no peer can write.
        self.host_bytes().map(|bytes| unsafe { &*bytes })
    }

    /// The bytes, unless they are on a GPU or were lost in a fork.
    #[inline]
    pub fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        // SAFETY: as in `as_slice`.
        self.host_bytes().map(|bytes| unsafe { &mut *bytes })
    }

    /// Copies `bytes` in at `offset`, and waits. For a GPU this is a convenience, not a fast path.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let to = self.part(offset, bytes.len())?;
        // SAFETY: both ranges are borrowed for the call.
        unsafe { copy_now(self.device, to.address, bytes.as_ptr() as usize, bytes.len()) }
    }

    /// Fills `bytes` from `offset` on, and waits. For a GPU this is a convenience, not a fast path.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let from = self.part(offset, bytes.len())?;
        // SAFETY: both ranges are borrowed for the call.
        unsafe { copy_now(self.device, bytes.as_mut_ptr() as usize, from.address, bytes.len()) }
    }

    /// Gives back the vector that the buffer was made from, cut to the buffer's length.
    pub fn into_vec(self) -> Result<Vec<u8>, Self> {
        match self.owner {
            Owner::Vec(mut bytes) => {
                bytes.truncate(self.len);
                Ok(bytes)
            }
            _ => Err(self),
        }
    }

    #[inline]
    pub(crate) fn owner(&self) -> &Owner {
        &self.owner
    }

    /// Whether it is host memory that this process has.
    #[inline]
    pub(crate) fn is_on_this_host(&self) -> bool {
        self.span().is_ok_and(|span| !span.on_gpu)
    }

    /// The memory, if this process has it.
    #[inline]
    pub(crate) fn span(&self) -> Result<Span, ErrorKind> {
        match &self.owner {
            Owner::Region(region) if region.lineage.is_inherited() => Err(ErrorKind::Forked),
            Owner::Pool(hold) if hold.is_inherited() => Err(ErrorKind::Forked),
            _ => Ok(Span { address: self.address, len: self.len, on_gpu: self.device != Device::Cpu }),
        }
    }

    #[inline]
    fn host_bytes(&self) -> Option<*mut [u8]> {
        let span = self.span().ok().filter(|span| !span.on_gpu)?;
        // An empty foreign buffer may be null.
        let start = if span.len == 0 { std::ptr::dangling_mut() } else { self.as_ptr() };
        Some(std::ptr::slice_from_raw_parts_mut(start, span.len))
    }

    fn part(&self, offset: usize, len: usize) -> Result<Span> {
        checked_part(self.span()?, offset, len)
    }
}

pub(crate) fn checked_part(span: Span, offset: usize, len: usize) -> Result<Span> {
    span.part(offset, len)
        .ok_or_else(|| Error::limit(ErrorKind::InvalidArgument, "the length", offset.saturating_add(len), span.len))
}

/// Copies between the host and `device`, and waits for that alone.
///
/// # Safety
/// Both ranges are valid for the call and do not overlap.
pub(crate) unsafe fn copy_now(device: Device, to: usize, from: usize, len: usize) -> Result<()> {
    if len == 0 {
        return Ok(());
    }
    let Some(context) = device.context()? else {
        // SAFETY: the caller vouches for the ranges.
        unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, len) };
        return Ok(());
    };
    let stream = OwnedStream::new(context, false)?;
    // SAFETY: the caller vouches for the ranges, and we wait for the copy.
    unsafe { context.copy(stream.get(), to, from, len) }?;
    context.synchronize(stream.get())
}

impl From<Vec<u8>> for Buffer {
    #[inline]
    fn from(mut bytes: Vec<u8>) -> Self {
        Self::new(bytes.as_mut_ptr() as usize, bytes.len(), Device::Cpu, Owner::Vec(bytes))
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Buffer").field("len", &self.len).field("device", &self.device).finish_non_exhaustive()
    }
}

/// What a blocking call reads: made from a byte slice, a vector or a [`Buffer`], by reference.
#[derive(Debug)]
pub struct Source<'a>(pub(crate) Result<Span, ErrorKind>, PhantomData<&'a [u8]>);

/// What a blocking call writes: made from a byte slice, a vector or a [`Buffer`], by mutable
/// reference.
#[derive(Debug)]
pub struct Destination<'a>(pub(crate) Result<Span, ErrorKind>, PhantomData<&'a mut [u8]>);

impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for Source<'a> {
    #[inline]
    fn from(bytes: &'a T) -> Self {
        let bytes = bytes.as_ref();
        Self(Ok(Span { address: bytes.as_ptr() as usize, len: bytes.len(), on_gpu: false }), PhantomData)
    }
}

impl<'a> From<&'a Buffer> for Source<'a> {
    #[inline]
    fn from(buffer: &'a Buffer) -> Self {
        Self(buffer.span(), PhantomData)
    }
}

impl<'a, T: AsMut<[u8]> + ?Sized> From<&'a mut T> for Destination<'a> {
    #[inline]
    fn from(bytes: &'a mut T) -> Self {
        let bytes = bytes.as_mut();
        Self(Ok(Span { address: bytes.as_mut_ptr() as usize, len: bytes.len(), on_gpu: false }), PhantomData)
    }
}

impl<'a> From<&'a mut Buffer> for Destination<'a> {
    #[inline]
    fn from(buffer: &'a mut Buffer) -> Self {
        Self(buffer.span(), PhantomData)
    }
}
