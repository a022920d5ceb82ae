//! Has the C++ compiler compare what we declare by hand with the header of `nixl-sys`.

use std::ffi::c_void;
use std::io::Write;
use std::mem::offset_of;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use super::*;

/// A number for all that the calling convention knows of a type: an integer's size, or 1 for what is
/// only pointed to, and then a 9 for each level of pointers.
pub(super) trait Shape {
    const CODE: u64;
}

macro_rules! shapes {
    ($($type:ty = $code:literal),*) => { $(impl Shape for $type { const CODE: u64 = $code; })* };
}
shapes!(c_void = 1, AgentConfig = 1, i8 = 1, u8 = 1, c_uint = 4, u64 = 8, usize = 8);

impl<T: Shape> Shape for *const T {
    const CODE: u64 = 10 * T::CODE + 9;
}

impl<T: Shape> Shape for *mut T {
    const CODE: u64 = 10 * T::CODE + 9;
}

const SHAPES_IN_CPP: &str = "
    #include <cstddef>
    #include <type_traits>
    #include <utility>
    template <class T> constexpr unsigned long code() {
        if constexpr (std::is_pointer_v<T>) return 10 * code<std::remove_pointer_t<T>>() + 9;
        else if constexpr (std::is_void_v<T> || std::is_class_v<T>) return 1;
        else return sizeof(T);
    }
    template <class... A> auto codes(nixl_capi_status_t (*)(A...)) -> std::index_sequence<code<A>()...>;
";

/// That of the `nixl-sys` in the lock file, unless `NIXL_SYS_HEADER` names another.
fn header() -> PathBuf {
    std::env::var_os("NIXL_SYS_HEADER").map(PathBuf::from).unwrap_or_else(|| {
        let platform = format!("--filter-platform={}-unknown-linux-gnu", std::env::consts::ARCH);
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["metadata", "--format-version=1", "--all-features", &platform]);
        let packages = String::from_utf8(cargo.stderr(Stdio::inherit()).output().unwrap().stdout).unwrap();
        let manifest = packages.split('"').find(|text| text.contains("/nixl-sys") && text.ends_with("/Cargo.toml"));
        PathBuf::from(manifest.expect("cargo knows where nixl-sys is")).with_file_name("wrapper.h")
    })
}

/// The compiler's complaints about these claims.
fn complaints(header: &std::path::Path, claims: &[String]) -> String {
    let mut compiler = Command::new("g++");
    compiler.args(["-std=c++20", "-fsyntax-only", "-xc++", "-", "-include"]).arg(header);
    let mut compiler = compiler.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let checks: String = claims.iter().map(|claim| format!("static_assert({claim}, \"{claim}\");\n")).collect();
    write!(compiler.stdin.take().unwrap(), "{SHAPES_IN_CPP}{checks}").unwrap();
    String::from_utf8(compiler.wait_with_output().unwrap().stderr).unwrap()
}

fn signature(name: &str, codes: &[u64]) -> String {
    let codes: Vec<_> = codes.iter().map(u64::to_string).collect();
    format!("std::is_same_v<decltype(codes(nixl_capi_{name})), std::index_sequence<{}>>", codes.join(", "))
}

#[test]
fn the_declarations_agree_with_the_header() {
    macro_rules! fields {
        ($($field:ident),*) => { [$(format!(
            "offsetof(nixl_capi_agent_config_t, {0}) == {1} && sizeof(nixl_capi_agent_config_t::{0}) == {2}",
            stringify!($field), offset_of!(AgentConfig, $field), size_of_val(&AgentConfig::default().$field)
        )),*] };
    }
    let mut claims: Vec<_> = SIGNATURES.iter().map(|(name, codes)| signature(name, codes)).collect();
    claims.extend(fields!(enable_prog_thread, enable_listen_thread, listen_port, thread_sync));
    claims.extend(fields!(num_workers, pthr_delay_us, lthr_delay_us, capture_telemetry));
    claims.extend([
        format!("sizeof(nixl_capi_agent_config_t) == {}", size_of::<AgentConfig>()),
        format!("sizeof(nixl_capi_status_t) == {}", size_of::<Status>()),
        format!("NIXL_CAPI_MEM_DRAM == {HOST_MEMORY} && NIXL_CAPI_MEM_VRAM == {GPU_MEMORY}"),
        format!("NIXL_CAPI_XFER_OP_READ == {READ} && NIXL_CAPI_THREAD_SYNC_NONE == 0"),
    ]);
    let header = header();
    assert_eq!(complaints(&header, &claims), "");
    let one_pointer_too_many = signature("destroy_agent", &[<*mut Handle>::CODE]);
    assert!(complaints(&header, &[one_pointer_too_many]).contains("static assertion failed"));
}
