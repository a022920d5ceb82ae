//! Where `libnixl_capi.so` may be.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, iter};

pub(super) const LIBRARY: &str = "libnixl_capi.so";

/// The likeliest first. Python is asked only if the caller gets that far.
pub(super) fn candidates() -> impl Iterator<Item = PathBuf> {
    let installed = ["lib64".into(), format!("lib/{}-linux-gnu", env::consts::ARCH), "lib".into()]
        .map(|folder| Path::new("/opt/nvidia/nvda_nixl").join(folder).join(LIBRARY));
    let packages = iter::once_with(own_packages).flatten().chain(iter::once_with(python_packages).flatten());
    let elsewhere = installed.into_iter().chain(packages.flat_map(|folder| wheels_in(&folder)));
    // A bare name has the loader search its own path.
    in_use().into_iter().chain([LIBRARY.into()]).chain(elsewhere.filter(|path| path.is_file()))
}

/// The files that this process has mapped.
fn mapped_files() -> Vec<PathBuf> {
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    let path_in = |line: &[u8]| Some(OsStr::from_bytes(&line[line.iter().position(|&byte| byte == b'/')?..]).into());
    maps.split(|&byte| byte == b'\n').filter_map(path_in).collect()
}

/// Two NIXLs in one process would share some of their libraries, so one that is loaded comes first.
/// That is also how a host program chooses: it loads the one that it wants.
fn in_use() -> Option<PathBuf> {
    let loaded = mapped_files().into_iter().find(|path| path.ends_with("libnixl.so"))?;
    Some(loaded.with_file_name(LIBRARY)).filter(|path| path.is_file())
}

/// The major version of the CUDA runtime that is loaded, or else the newest that the driver runs.
fn cuda_in_use() -> Option<u32> {
    let version_of = |path: &PathBuf| {
        let name = path.file_name()?.to_str()?.strip_prefix("libcudart")?;
        name.split_once(".so.")?.1.split('.').next()?.parse().ok()
    };
    mapped_files().iter().find_map(version_of).or_else(crate::sys::cuda::driver_major_version)
}

/// The file that holds the code at `address`.
pub(super) fn file_at(address: usize) -> Option<PathBuf> {
    // SAFETY: the loader fills the struct, with a name that lasts while the file is loaded.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let is_known = libc::dladdr(address as _, &mut info) != 0 && !info.dli_fname.is_null();
        is_known.then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

/// The folders of Python packages that this code was installed into or, as a wheel's command is, beside.
fn own_packages() -> Vec<PathBuf> {
    let file = file_at(own_packages as fn() -> _ as usize).unwrap_or_default();
    let is_packages = |folder: &&Path| folder.ends_with("site-packages") || folder.ends_with("dist-packages");
    match file.ancestors().find(is_packages) {
        Some(folder) => vec![folder.into()],
        None => packages_beside_program().unwrap_or_default(),
    }
}

/// For a program in the `bin` of a virtual environment, which need not be active.
fn packages_beside_program() -> Option<Vec<PathBuf>> {
    let program = env::current_exe().ok()?;
    let prefix = program.parent().filter(|folder| folder.ends_with("bin"))?.parent()?;
    let versions = fs::read_dir(prefix.join("lib")).ok()?.flatten();
    let versions = versions.filter(|entry| entry.file_name().as_bytes().starts_with(b"python3"));
    prefix.join("pyvenv.cfg").is_file().then(|| versions.map(|entry| entry.path().join("site-packages")).collect())
}

fn python_packages() -> Vec<PathBuf> {
    let mut python = Command::new("python3");
    python.args(["-c", r"import sys; print(*sys.path, sep='\0', end='')"]).stdin(Stdio::null());
    let listed = python.output().map(|output| output.stdout).unwrap_or_default();
    // The list starts with the current directory, which is no place to load code from.
    listed
        .split(|&byte| byte == 0)
        .map(|path| PathBuf::from(OsStr::from_bytes(path)))
        .filter(|path| path.is_absolute())
        .collect()
}

/// A wheel keeps the library in a folder such as `.nixl_cu13.mesonpy.libs`. The one for the CUDA in use
/// comes first, then those for an older CUDA, which its driver runs too. Otherwise the newest comes first.
fn wheels_in(packages: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(packages).into_iter().flatten().flatten();
    let mut wheels: Vec<_> = entries.filter(|entry| entry.file_name().as_bytes().starts_with(b".nixl")).collect();
    let in_use = if wheels.len() > 1 { cuda_in_use() } else { None };
    wheels.sort_by_cached_key(|wheel| {
        let name = wheel.file_name().to_string_lossy().into_owned();
        let cuda = name.strip_prefix(".nixl_cu").and_then(|rest| rest.split('.').next()?.parse::<u32>().ok());
        (in_use.is_some() && cuda > in_use, std::cmp::Reverse(cuda))
    });
    wheels.iter().map(|wheel| wheel.path().join(LIBRARY)).collect()
}
