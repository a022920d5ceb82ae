//! `spinlane soak`.

use crate::running::*;

/// A soak goes on until it has done everything, however slow the machine is, and has timeouts of its own.
fn report_of(arguments: &[&str]) -> String {
    let mut soak = spinlane(&["soak", "--seed", "1"]).args(arguments).start();
    soak.0.wait().unwrap();
    soak.succeeds()
}

fn soak(arguments: &[&str]) {
    let report = report_of(arguments);
    assert!(report.contains("No byte was wrong") && report.contains("All credit is back"), "{report}");
}

#[test]
fn a_short_soak_ends_where_it_began() {
    soak(&["--seconds", "3", "--kills", "20", "--messages", "100000"]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_short_soak_ends_where_it_began_on_a_gpu() {
    soak(&["--seconds", "5", "--kills", "3", "--device", "cuda:0"]);
}

fn soak_cache(arguments: &[&str]) {
    let report = report_of(&[&["--cache"], arguments].concat());
    assert!(report.contains("No byte was wrong, and no capacity has leaked"), "{report}");
}

#[test]
fn a_short_soak_of_the_cache_finds_right_bytes_and_no_leak() {
    soak_cache(&["--seconds", "2", "--kills", "20"]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_short_soak_of_the_cache_finds_right_bytes_and_no_leak_on_a_gpu() {
    soak_cache(&["--seconds", "5", "--kills", "3", "--device", "cuda:0"]);
}
