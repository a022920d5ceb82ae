//! `bench kv`: what it reports, and never a speed.

use serde_json::Value;

use crate::bench::{bench, column, rows};
use crate::running::{Start, spinlane};

fn measure(options: &[&str]) -> Vec<Value> {
    let (rows, _) = rows(bench(&["kv"]).args(options));
    for row in &rows {
        let [p50, p99, floor] = ["p50_ns", "p99_ns", "floor_p50_ns"].map(|name| row[name].as_u64().expect(name));
        assert!(0 < p50 && p50 <= p99 && floor > 0, "{row}");
    }
    rows
}

#[test]
fn each_path_is_measured_beside_memcpy_on_as_many_threads() {
    let rows = measure(&["--cases", "pull", "--paths", "direct,pooled", "--blocks", "1", "--threads", "1,2"]);
    for (case, path) in [("pull-direct", "direct"), ("pull-pooled", "host-slot")] {
        assert_eq!(column(&rows, case, "path"), [path; 2]);
        assert_eq!(column(&rows, case, "threads"), [1, 2]);
        assert!(column(&rows, case, "cpu_ms").iter().all(|ms| ms.as_f64() > Some(0.0)));
    }
}

#[test]
fn the_cases_with_several_requests_say_how_many_there_were() {
    let sizes = ["--blocks", "1", "--threads", "1", "--leases", "3", "--waiting", "20", "--peers", "3"];
    let rows = measure(&[&["--cases", "many,overtake,waiting,peers", "--paths", "direct"], &sizes[..]].concat());
    assert_eq!(column(&rows, "many-direct", "bytes"), [6 << 20]);
    assert_eq!(column(&rows, "overtake-direct", "large_bytes"), [8 << 20]);
    assert_eq!(column(&rows, "waiting-direct", "floor_waiting"), [2; 2]);
    assert_eq!(column(&rows, "peers-direct", "lanes"), ["busy", "sleeping"]);
}

#[test]
#[cfg(feature = "nixl")]
fn pulls_over_nixl_are_measured_beside_a_bare_read() {
    let rows = measure(&["--cases", "pull", "--paths", "nixl", "--blocks", "1", "--threads", "2"]);
    assert_eq!(column(&rows, "pull-nixl", "path"), ["nixl"]);
}

#[test]
fn bad_options_name_their_cause() {
    for (option, value, cause) in [
        ("--device", "cuda:63", "cannot use cuda:63"),
        ("--cases", "Killed", "killed does not run on cpu"),
        ("--blocks", "0", "write 1 to 1024"),
        ("--blocks", "65", "lower --leases or --blocks"),
    ] {
        spinlane(&["bench", "kv", option, value]).start().fails_with(cause);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn pulls_are_measured_beside_a_bare_kernel_on_a_gpu() {
    let rows = measure(&["--device", "cuda:0", "--cases", "busy", "--blocks", "1"]);
    for (case, path) in [("busy-direct", "direct"), ("busy-pooled", "device-slot")] {
        assert_eq!(column(&rows, case, "path"), [path]);
        assert!(column(&rows, case, "owner_kernels")[0].as_u64() > Some(0));
    }
}
