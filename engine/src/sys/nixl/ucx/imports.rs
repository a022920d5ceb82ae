//! Points some of the functions that UCX imports at others. No other library's calls change.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{mem, slice};

/// A function that stands in for an import.
pub(super) struct Wrapper {
    pub(super) address: usize,
    /// The C library's function.
    pub(super) original: usize,
    /// Gets the address of an earlier wrapper, such as that of another copy of spinlane, which must still be called.
    pub(super) earlier: &'static AtomicUsize,
}

pub(super) type StandIn = fn(name: &[u8]) -> Option<Wrapper>;

const DT_PLTRELSZ: usize = 2;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;

/// Redirects the imports of each copy of UCX that is loaded, and says whether there were any.
///
/// # Safety
/// Each stand-in has the signature of its import.
pub(super) unsafe fn redirect_imports(stand_in: StandIn) -> bool {
    // SAFETY: the loader fills the struct, and keeps the name while the file is loaded.
    unsafe {
        // UCX is never unloaded, so the code that it calls must not be either.
        let mut own: libc::Dl_info = mem::zeroed();
        if libc::dladdr(stand_in as *const c_void, &mut own) != 0 {
            libc::dlopen(own.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
        }
    }
    let mut redirected = 0;
    for_each_library(&mut |path, library| {
        if is_libucs(path.to_bytes()) {
            // SAFETY: the loader describes the library, and the caller vouches for the stand-ins.
            redirected += unsafe { redirect(library, stand_in) }.unwrap_or(0);
        }
    });
    redirected > 0
}

/// Whether `path` is UCX's library of system calls.
pub(in crate::sys::nixl) fn is_libucs(path: &[u8]) -> bool {
    is_library(path, b"libucs")
}

/// Whether `path` is the library `name`, under that name or a wheel's, which adds a hash.
pub(super) fn is_library(path: &[u8], name: &[u8]) -> bool {
    let file = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    matches!(file.strip_prefix(name), Some([b'.' | b'-', ..]))
}

type Visitor<'a> = &'a mut dyn FnMut(&CStr, &libc::dl_phdr_info);

/// Shows `visitor` each loaded library and its path. The loader is locked meanwhile.
pub(super) fn for_each_library(mut visitor: Visitor<'_>) {
    unsafe extern "C" fn visit(library: *mut libc::dl_phdr_info, _: usize, visitor: *mut c_void) -> c_int {
        // SAFETY: the library is loaded, its name is a C string, and the last argument is our own.
        unsafe { (*visitor.cast::<Visitor<'_>>())(CStr::from_ptr((*library).dlpi_name), &*library) };
        0
    }
    // SAFETY: the visitor outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut visitor).cast()) };
}

/// Returns how many imports it has redirected.
///
/// # Safety
/// `library` must come from the loader, which has made the addresses in its dynamic section absolute.
unsafe fn redirect(library: &libc::dl_phdr_info, stand_in: StandIn) -> Option<usize> {
    let (base, mut redirected) = (library.dlpi_addr as usize, 0);
    // SAFETY: these tables are the ones that the loader itself has read.
    unsafe {
        let headers = slice::from_raw_parts(library.dlpi_phdr, library.dlpi_phnum.into());
        let segment = |kind| {
            let header = headers.iter().find(|header| header.p_type == kind)?;
            Some((base + header.p_vaddr as usize, header.p_memsz as usize))
        };
        let (start, len) = segment(libc::PT_DYNAMIC)?;
        let dynamic = slice::from_raw_parts(start as *const [usize; 2], len / size_of::<[usize; 2]>());
        let value =
            |tag| dynamic.iter().take_while(|entry| entry[0] != 0).find(|entry| entry[0] == tag).map(|entry| entry[1]);
        let address = |tag| value(tag).filter(|&address| address >= base);
        let (symbols, names) = (address(DT_SYMTAB)? as *const libc::Elf64_Sym, address(DT_STRTAB)? as *const c_char);
        let end = base + headers.iter().map(|header| (header.p_vaddr + header.p_memsz) as usize).max()?;
        let page = rustix::param::page_size();
        let sealed = segment(libc::PT_GNU_RELRO).map_or(0..0, |(start, len)| start / page..(start + len) / page);

        for (table, len) in [(DT_JMPREL, DT_PLTRELSZ), (DT_RELA, DT_RELASZ)] {
            let (Some(table), Some(len)) = (address(table), value(len)) else { continue };
            for [offset, info, _] in slice::from_raw_parts(table as *const [usize; 3], len / size_of::<[usize; 3]>()) {
                let name = CStr::from_ptr(names.add((*symbols.add(info >> 32)).st_name as usize));
                let Some(wrapper) = stand_in(name.to_bytes()) else { continue };
                let slot = base + offset;
                let allow = |access| {
                    !sealed.contains(&(slot / page)) || libc::mprotect((slot / page * page) as _, page, access) == 0
                };
                if allow(libc::PROT_READ | libc::PROT_WRITE) {
                    let entry = AtomicUsize::from_ptr(slot as *mut usize);
                    let old = entry.load(Ordering::Relaxed);
                    // An address within the library is the loader's stub for an import that is not bound yet.
                    if ![0, wrapper.address, wrapper.original].contains(&old) && !(base..end).contains(&old) {
                        wrapper.earlier.store(old, Ordering::Relaxed);
                    }
                    // Release: another thread may call the old function or the new, and the new one finds the old.
                    entry.store(wrapper.address, Ordering::Release);
                    allow(libc::PROT_READ);
                    redirected += 1;
                }
            }
        }
    }
    Some(redirected)
}
