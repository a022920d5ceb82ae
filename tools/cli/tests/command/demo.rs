//! `spinlane demo`, and that `spinlane bench` is there.

use std::fs;

use rustix::process::{Pid, Signal};
use spinlane_tests::{eventually, procfs};

use crate::files;
use crate::running::{Running, Scene, Start, on_one_core, spinlane};
use crate::transfers::mixed_scene;

/// Checks the row that starts with `name`, and returns its count.
#[track_caller]
pub fn row_count(report: &str, name: &str, path: &str) -> u64 {
    assert!(report.contains("Every byte was checked"), "{report}");
    let row = report.lines().find_map(|line| line.strip_prefix(name)).expect(report);
    let numbers: Vec<f64> = row.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    let [count, p50, p99, _throughput] = numbers[..] else { panic!("{report}") };
    assert!(0.0 < p50 && p50 <= p99 && row.ends_with(path), "{report}");
    count as u64
}

#[test]
fn the_decode_loop_runs_for_an_ordinary_user_on_any_number_of_cores() {
    let scene = Scene::new();
    let demo = || scene.as_ordinary_user(&spinlane(&["demo"]));
    let reports = [demo().start().succeeds(), on_one_core(&mut demo()).start().succeeds()];
    for report in &reports {
        let steps = row_count(report, "token ids, 64 B", "inline");
        assert_eq!(row_count(report, "prefill KV, 16 MiB", "host-slot"), steps.div_ceil(128));
    }
    assert!(reports[1].contains("shared one core"));
}

#[test]
fn a_file_is_measured_by_size() {
    let scene = mixed_scene();
    let report = spinlane(&["demo"]).arg(&scene.input).start().succeeds();
    assert_eq!(row_count(&report, "up to 256 B", "inline"), 4);
    assert_eq!(row_count(&report, "up to 16 MiB", "host-slot"), 2);
    fs::write(&scene.input, files::prefixed("{}")).unwrap();
    assert!(spinlane(&["demo"]).arg(&scene.input).start().succeeds().contains("no tensor data"));
}

#[test]
fn distilgpt2_is_checked_whole() {
    let report = spinlane(&["demo"]).arg(files::distilgpt2()).start().succeeds();
    assert!(report.contains("82 tensors") && report.contains("intact: 336.5 MiB"), "{report}");
}

/// A demo that is too long to finish, and its child's id. With `is_connected`, the child has mapped
/// both pools.
fn long_demo(scene: &Scene, is_connected: bool) -> (Running, Pid) {
    files::write_sparse(&scene.input, 1 << 40);
    let demo = spinlane(&["demo"]).arg(&scene.input).start();
    let mut child = 0;
    eventually("the second process starts", || {
        child = procfs::child_of(demo.0.id()).unwrap_or_default();
        child != 0 && (!is_connected || procfs::mappings(child as u32, "spinlane-pool").len() >= 2)
    });
    (demo, Pid::from_raw(child).unwrap())
}

#[test]
fn the_second_process_never_outlives_the_demo() {
    for is_connected in [false, true] {
        let scene = Scene::new();
        let (demo, child) = long_demo(&scene, is_connected);
        demo.signal(Signal::KILL);
        eventually("it ends", || procfs::has_ended(child.as_raw_pid()));
    }
}

#[test]
fn the_death_of_the_second_process_ends_the_demo() {
    for is_connected in [false, true] {
        let scene = Scene::new();
        let (demo, child) = long_demo(&scene, is_connected);
        rustix::process::kill_process(child, Signal::KILL).unwrap();
        demo.fails_with("the second process died");
    }
}

#[test]
fn help_lists_the_public_commands_alone() {
    let help = spinlane(&["--help"]).start().succeeds();
    assert!(["demo", "send", "recv", "bench", "doctor"].iter().all(|name| help.contains(name)), "{help}");
    assert!(!help.contains("demo-echo"), "{help}");
    assert!(spinlane(&["bench", "--help"]).start().succeeds().contains("relay"));
}
