//! `spinlane doctor`.

use crate::running::{Scene, Start, after_shell, on_one_core, spinlane};

/// The words of a topic's line, after its name.
pub fn finding(report: &str, topic: &str) -> String {
    let line = report.lines().find_map(|line| line.strip_prefix(topic)).expect(report);
    line.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn every_lack_has_a_cure_and_optional_ones_are_no_failure() {
    let scene = Scene::new();
    let mut doctor = scene.as_ordinary_user(&spinlane(&["doctor"]));
    let report = on_one_core(doctor.env("CUDA_VISIBLE_DEVICES", "")).start().succeeds();
    assert!(finding(&report, "relay").starts_with("ok"), "{report}");
    assert!(finding(&report, "cores").starts_with("lacking 1 core in"), "{report}");
    assert!(finding(&report, "CUDA").starts_with("lacking"), "{report}");
    assert!(finding(&report, "locked memory").starts_with("lacking") && report.contains("ulimit -l"), "{report}");
    for topic in ["huge pages", "NIXL", "RDMA"] {
        assert!(["ok", "lacking"].iter().any(|state| finding(&report, topic).starts_with(state)), "{report}");
    }
    assert_eq!(report.matches("  lacking  ").count(), report.matches("  cure  ").count(), "{report}");
}

#[test]
fn a_relay_that_cannot_work_is_a_failure() {
    after_shell("ulimit -n 8", &spinlane(&["doctor"])).start().fails_with("relay does not work here");
}

#[test]
fn a_nixl_that_does_not_load_is_a_lack() {
    let report = spinlane(&["doctor"]).env("SPINLANE_NIXL_LIB", "/dev/null").start().succeeds();
    let cure = if cfg!(feature = "nixl") { "pip install nixl" } else { "--features nixl" };
    assert!(finding(&report, "NIXL").starts_with("lacking") && report.contains(cure), "{report}");
}

#[test]
#[cfg(feature = "nixl")]
fn the_patch_of_ucx_is_shown_and_has_a_switch() {
    let patch =
        |switch| finding(&spinlane(&["doctor"]).env("SPINLANE_PATCH_UCX", switch).start().succeeds(), "UCX patch");
    assert!(patch("").starts_with("ok UCX 1."), "{}", patch(""));
    assert!(patch("0").contains("is not patched"), "{}", patch("0"));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_gpu_that_cannot_pin_read_only_memory_is_a_lack() {
    let report = spinlane(&["doctor"]).env("SPINLANE_READ_ONLY_PINNING", "0").start().succeeds();
    assert!(finding(&report, "GPU pinning").starts_with("lacking cuda:0"), "{report}");
    assert!(finding(&report, "GPUDirect").contains("cuda:0"), "{report}");
}
