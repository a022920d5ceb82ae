//! A build that lacks the feature `nixl`.

use crate::running::{Start, spinlane};
use crate::transfers::mixed_scene;

#[test]
fn a_file_crosses_on_one_host_and_a_network_address_names_the_feature() {
    let mut scene = mixed_scene();
    scene.transfer(&[], &[]);
    scene.address = "nixl://127.0.0.1:7700".into();
    for mut command in [scene.send(), scene.recv()] {
        command.start().fails_with("--features nixl");
    }
}

#[test]
fn the_soak_runs_every_other_service() {
    let report = spinlane(&["soak", "--seconds", "0"]).start().succeeds();
    assert!(report.contains("Without NIXL") && report.contains("No byte was wrong"), "{report}");
}
