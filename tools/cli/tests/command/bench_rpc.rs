//! `spinlane bench rpc` and `bench decode`. They assert what is reported, and never a speed.

use crate::bench::{bench, has_cores, rows};

#[test]
fn every_rpc_case_has_a_floor() {
    let (rows, remarks) = rows(&mut bench(&["rpc"]));
    if !has_cores(2) {
        return assert!(remarks.contains("skipped"), "{remarks}");
    }
    let cases: Vec<_> = rows.iter().map(|row| row["case"].as_str().unwrap()).collect();
    let mut expected = vec!["tcp", "tcp-libofl", "shm", "shm-nonblocking", "shm-c"];
    expected.retain(|&case| case != "tcp-libofl" || !remarks.contains("tcp-libofl is skipped"));
    expected.retain(|&case| case != "shm-c" || !remarks.contains("The C API is skipped"));
    expected.extend(["tcp-64-connections", "shm-64-connections", "request", "request", "reply", "reply"]);
    assert_eq!(cases, expected);
    assert!(rows.iter().all(|row| row["p50_ns"].as_u64() > Some(0) && row["floor_p50_ns"].as_u64() > Some(0)));
}

#[test]
fn the_decode_step_is_measured_or_said_to_be_skipped() {
    let (rows, remarks) = rows(&mut bench(&["decode"]));
    assert_eq!(rows.len(), 4 * usize::from(has_cores(5)) + usize::from(has_cores(2)), "{remarks}");
    assert_eq!(remarks.contains("skipped"), !has_cores(5));
    assert!(rows.iter().all(|row| row["p999_ns"].as_u64() > Some(0) && row["bulk_gb_per_s"].as_f64() > Some(0.0)));
    assert!(rows.iter().all(|row| row["p999_ratio"].is_f64() && row["p999_over_unloaded_p99"].is_f64()));
}
