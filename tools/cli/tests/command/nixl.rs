//! `send`, `recv`, `demo` and `doctor` over NIXL.

use std::collections::BTreeSet;
use std::fs;
use std::io::Read;
use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;
use spinlane_tests::network::{DEVICE, FAR_HOST, Network};
use spinlane_tests::{eventually, isolated};

use crate::demo::row_count;
use crate::doctor::finding;
use crate::files;
use crate::running::{Running, Scene, Start, spinlane};
use crate::transfers::mixed_scene;

/// Over TCP on one device, with no token unless the test gives one.
fn on_device(mut command: Command, device: &str) -> Command {
    command.env("UCX_NET_DEVICES", device).env("UCX_TLS", "tcp").env_remove("SPINLANE_TOKEN");
    command
}

fn on_loopback(command: Command) -> Command {
    on_device(command, "lo")
}

/// Starts a receiver on any port, and gives the scene the address that it prints.
fn listen(scene: &mut Scene, scheme: &str, options: &[&str]) -> Running {
    scene.address = format!("{scheme}://127.0.0.1:0");
    let mut receiver = on_loopback(scene.recv()).args(options).start();
    let (stderr, mut line) = (receiver.0.stderr.as_mut().unwrap(), Vec::new());
    while !line.ends_with(b"\n") {
        assert_eq!(stderr.take(1).read_to_end(&mut line).unwrap(), 1, "{line:?}");
    }
    let line = String::from_utf8(line).unwrap();
    scene.address = line.trim().strip_prefix("spinlane: waiting for a sender at ").expect(&line).into();
    receiver
}

#[test]
fn a_file_crosses_by_the_path_that_its_address_asks_for() {
    let mut scene = mixed_scene();
    for (scheme, is_nixl) in [("NIXL", true), ("auto", false)] {
        let receiver = listen(&mut scene, scheme, &[]);
        on_loopback(scene.send()).start().succeeds();
        scene.assert_copied();
        let received = receiver.succeeds();
        assert_eq!(received.contains("nixl"), is_nixl, "{received}");
        fs::remove_file(&scene.output).unwrap();
    }
}

#[test]
fn only_a_sender_with_the_token_gets_in() {
    let mut scene = mixed_scene();
    let file = scene.folder.path().join("the token");
    fs::write(&file, "\u{feff}open sesame\r\n").unwrap();
    let receiver = listen(&mut scene, "nixl", &["--token-file", file.to_str().unwrap()]);
    on_loopback(scene.send()).start().fails_with("--token-file or SPINLANE_TOKEN");
    on_loopback(scene.send()).env("SPINLANE_TOKEN", "open barley").start().fails_with("tokens differ");
    on_loopback(scene.send()).env("SPINLANE_TOKEN", "open sesame").start().succeeds();
    scene.assert_copied();
    let (code, _, stderr) = receiver.finish();
    assert_eq!((code, stderr.matches("has another token").count()), (Some(0), 2), "{stderr}");
}

#[test]
fn bad_settings_name_their_cause() {
    let mut scene = Scene::new();
    let recv = |scene: &Scene, options: &[&str]| on_loopback(scene.recv()).args(options).start();
    recv(&scene, &["--backend", "ucx"]).fails_with("need an address that starts with nixl://");
    scene.address = "nixl://127.0.0.1:0".into();
    for (option, value, cause) in [
        ("--token-file", "/dev/null", "is empty"),
        ("--token-file", "/dev/zero", "at most 4096 bytes"),
        ("--token-file", "/", "cannot read the token file /"),
        ("--parameter", "UCX_TLS", "NAME=VALUE"),
        ("--parameter", "wrokers=1", "has no parameter"),
        ("--backend", "UXC", "those installed are"),
        ("--peer-timeout", "0.1", "at least 1s"),
    ] {
        recv(&scene, &[option, value]).fails_with(cause);
    }
    on_loopback(scene.recv()).env("SPINLANE_NIXL_LIB", &scene.input).start().fails_with("pip install nixl");
    scene.address = "nixl://127.0.0.1".into();
    recv(&scene, &[]).fails_with("HOST:PORT");
    scene.assert_no_output();
}

#[test]
fn either_side_reports_the_death_of_the_other() {
    for kills_sender in [true, false] {
        let mut scene = Scene::new();
        files::write_sparse(&scene.input, 1 << 40);
        let receiver = listen(&mut scene, "nixl", &[]);
        let sender = on_loopback(scene.send()).start();
        receiver.wait_until_it_has_written(4 << 20);
        let (victim, survivor) = if kills_sender { (sender, receiver) } else { (receiver, sender) };
        victim.signal(Signal::KILL);
        survivor.fails_with("the peer is gone");
        scene.assert_no_output();
    }
}

#[test]
fn the_demo_and_the_doctor_use_nixl() {
    let scene = mixed_scene();
    let report = on_loopback(spinlane(&["demo", "--endpoint", "nixl://"])).arg(&scene.input).start().succeeds();
    assert_eq!(row_count(&report, "up to 16 MiB", "nixl-staged"), 2);
    let report = on_loopback(spinlane(&["doctor"])).start().succeeds();
    assert!(finding(&report, "NIXL").starts_with("ok a test message crossed /"), "{report}");
}

mod namespaces {
    use super::*;

    #[test]
    #[ignore = "needs network namespaces"]
    fn a_wrong_host_name_or_network_device_is_named() {
        isolated((), |_, ()| {
            let (network, mut scene) = (Network::enter(), mixed_scene());
            let send = |scene: &Scene, device| on_device(scene.send(), device).args(["--timeout", "2"]).start();
            scene.address = "nixl://no-such-host.invalid:7700".into();
            send(&scene, DEVICE).fails_with("resolve");

            scene.address = format!("nixl://{FAR_HOST}:7700");
            send(&scene, DEVICE).fails_with("refused");
            send(&scene, "eth9").fails_with("eth9");
            // The handshake finds its way, and UCX does not.
            let receiver = network.on_far_host(&mut on_device(scene.recv(), DEVICE)).start();
            // Loading NIXL may take longer than the sender tries.
            let sockets = || fs::read_to_string(format!("/proc/{}/net/tcp", receiver.0.id())).unwrap();
            eventually("the receiver listens", || sockets().contains(&format!(":{:X} ", 7700)));
            let said = send(&scene, "lo").fails_with("UCX");
            assert!(said.lines().last().unwrap().contains("UCX"), "{said}");
        });
    }

    #[test]
    #[ignore = "needs network namespaces"]
    fn commands_with_both_ends_on_this_host_listen_only_on_loopback() {
        isolated((), |_, ()| {
            let (_network, scene) = (Network::enter(), mixed_scene());
            let demo = ["demo", "--endpoint", "nixl://", scene.input.to_str().unwrap()];
            let bench = ["bench", "nixl", "--cases", "get", "--sizes", "4KiB", "--seconds", "0.05"];
            for arguments in [&demo[..], &bench] {
                let mut running = spinlane(arguments).env_remove("UCX_NET_DEVICES").start();
                let mut listeners = BTreeSet::new();
                while running.0.try_wait().unwrap().is_none() {
                    let sockets = fs::read_to_string("/proc/thread-self/net/tcp").unwrap();
                    let rows = sockets.lines().map(|row| Vec::from_iter(row.split_whitespace()));
                    listeners.extend(rows.filter(|row| row[3] == "0A").map(|row| row[1].to_owned()));
                    std::thread::sleep(Duration::from_millis(2));
                }
                let is_skipped = running.succeeds().contains("skipped");
                assert!(is_skipped || listeners.len() >= 2, "{arguments:?}: {listeners:?}");
                assert!(
                    listeners.iter().all(|address| address.starts_with("0100007F:")),
                    "{arguments:?}: {listeners:?}"
                );
            }
        });
    }

    #[test]
    #[ignore = "needs network namespaces"]
    fn distilgpt2_reaches_a_late_receiver_on_another_host() {
        isolated(files::distilgpt2().to_str().unwrap().to_owned(), |_, model| {
            let network = Network::enter();
            let scene = Scene { address: format!("auto://{FAR_HOST}:7700"), input: model.into(), ..Scene::new() };
            let sender = on_device(scene.send(), DEVICE).env("SPINLANE_TOKEN", "secret").start();
            // The far host's refusals.
            let idle_bytes = network.received_bytes();
            eventually("the sender tries", || network.received_bytes() > idle_bytes + 500);
            let receiver = network.on_far_host(on_device(scene.recv(), DEVICE).env("SPINLANE_TOKEN", "secret")).start();
            assert!(sender.succeeds().contains("82 tensors") && receiver.succeeds().contains("nixl"));
            scene.assert_copied();
            assert!(network.sent_bytes() > fs::metadata(&scene.input).unwrap().len());
        });
    }
}
