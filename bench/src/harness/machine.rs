//! What a figure was measured on.

/// The processor, its count and the kernel.
pub fn describe() -> String {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let cpuinfo = read("/proc/cpuinfo");
    let model = cpuinfo.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(':')?.1.trim()));
    let count = cpuinfo.lines().filter(|line| line.starts_with("processor")).count();
    let kind = if cpuinfo.contains(" hypervisor") { "virtual CPUs" } else { "CPUs" };
    let build = if cfg!(debug_assertions) { "; this is a debug build, so use --release for real figures" } else { "" };
    let kernel = read("/proc/sys/kernel/osrelease");
    format!("{}, {count} {kind}, Linux {}{build}", model.unwrap_or(std::env::consts::ARCH), kernel.trim())
}
