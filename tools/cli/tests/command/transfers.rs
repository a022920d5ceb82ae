//! Transfers that succeed.

use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};

use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use spinlane_tests::procfs;

use crate::files::{self, MIXED};
use crate::running::{Scene, Start, after_shell, last_core, on_one_core, spinlane};

pub fn mixed_scene() -> Scene {
    let scene = Scene::new();
    files::write(&scene.input, &MIXED);
    scene
}

#[test]
fn distilgpt2_arrives_byte_identical() {
    let scene = Scene { input: files::distilgpt2().into(), ..Scene::new() };
    for report in scene.transfer(&[], &[]) {
        assert!(report.contains("82 tensors, 336.5 MiB") && report.contains("host-slot"), "{report}");
    }
}

#[test]
fn every_dtype_and_shape_arrives() {
    let options = ["--device", "CPU", "--timeout", "29.5"];
    for report in mixed_scene().transfer(&options, &options) {
        assert!(report.contains("9 tensors") && report.contains("inline, host-slot"), "{report}");
    }
}

#[test]
fn files_without_data_arrive() {
    // A length of 0x280 begins as a pickle does, and one of 0x7b as JSON does.
    let padded = [0x280, 0x7b].map(|len| format!("{:<len$}", "{}"));
    let only_empty = files::header(&[("empty", "F32", &[0], 0)]);
    let long = format!(r#"{{"__metadata__":{{"notes":"{}"}}}}"#, "x".repeat(9 << 20));
    for header in ["{}", " {}\n", r#"{"__metadata__":null}"#, &padded[0], &padded[1], &only_empty, &long] {
        let scene = Scene::new();
        fs::write(&scene.input, files::prefixed(header)).unwrap();
        scene.transfer(&[], &[]);
    }
}

#[test]
fn thousands_of_small_tensors_arrive() {
    let scene = Scene::new();
    let shapes: Vec<_> = (0..5000).map(|index| (format!("t{index}"), [index % 1500])).collect();
    let tensors: Vec<_> = shapes.iter().map(|(name, shape)| (name.as_str(), "U8", &shape[..], shape[0])).collect();
    files::write(&scene.input, &tensors);
    scene.transfer(&[], &[]);
}

#[test]
fn a_tensor_far_larger_than_memory_and_32_bits_arrives() {
    let scene = Scene { output: "/dev/null".into(), ..Scene::new() };
    files::write_sparse(&scene.input, (4 << 30) + (1 << 29));
    let limit = "ulimit -d 65536";
    let receiver = after_shell(limit, &scene.recv()).start();
    after_shell(limit, &scene.send()).start().succeeds();
    assert!(receiver.succeeds().contains("4.5 GiB"));
}

#[test]
fn the_sender_may_start_first_and_use_a_socket_file() {
    let mut scene = mixed_scene();
    scene.address = format!("SHM://{}/socket", scene.folder.path().display());
    let sender = scene.send().start();
    std::thread::sleep(std::time::Duration::from_millis(300));
    scene.recv().start().succeeds();
    sender.succeeds();
    scene.assert_copied();
}

#[test]
fn an_ordinary_user_needs_only_one_core() {
    let scene = mixed_scene();
    fs::set_permissions(scene.output.parent().unwrap(), PermissionsExt::from_mode(0o777)).unwrap();
    fs::set_permissions(&scene.input, PermissionsExt::from_mode(0o644)).unwrap();
    let receiver = on_one_core(&mut scene.as_ordinary_user(&scene.recv())).start();
    on_one_core(&mut scene.as_ordinary_user(&scene.send())).start().succeeds();
    receiver.succeeds();
    scene.assert_copied();
}

#[test]
fn an_old_output_is_replaced_through_a_link_and_keeps_its_mode() {
    let scene = mixed_scene();
    let target = scene.folder.path().join("target");
    fs::write(&target, "old").unwrap();
    fs::set_permissions(&target, PermissionsExt::from_mode(0o640)).unwrap();
    symlink("../target", &scene.output).unwrap();
    scene.transfer(&[], &[]);
    assert!(scene.output.is_symlink());
    assert_eq!(target.metadata().unwrap().permissions().mode() & 0o777, 0o640);
}

#[test]
fn a_bare_file_name_means_the_current_folder() {
    let scene = mixed_scene();
    let mut recv = spinlane(&["recv", &scene.address, "--out", scene.output.file_name().unwrap().to_str().unwrap()]);
    let receiver = recv.current_dir(scene.output.parent().unwrap()).start();
    scene.send().start().succeeds();
    receiver.succeeds();
    scene.assert_copied();
}

#[test]
fn core_pins_the_lane_thread() {
    let (scene, core) = (Scene::new(), last_core().to_string());
    let receiver = scene.listening(scene.recv().args(["--core", &core]));
    assert_eq!(procfs::status(receiver.0.id() as i32, "Cpus_allowed_list"), core);
}

#[test]
fn a_closed_standard_output_is_no_failure() {
    let scene = mixed_scene();
    let commands =
        [scene.recv(), scene.send(), spinlane(&["doctor"]), spinlane(&["demo", scene.input.to_str().unwrap()])];
    for process in commands.map(|mut command| command.stdout(std::io::pipe().unwrap().1).start()) {
        process.succeeds();
    }
    scene.assert_copied();
}

#[test]
fn a_terminal_gets_a_progress_bar_with_names_escaped() {
    let scene = Scene::new();
    files::write(&scene.input, &[("\u{1b}]0;title\u{7}", "U8", &[1 << 20], 1 << 20)]);
    let screen = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    pty::unlockpt(&screen).unwrap();
    let name = pty::ptsname(&screen, Vec::new()).unwrap();
    let terminal = rustix::fs::open(name, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty()).unwrap();
    let receiver = scene.recv().start();
    let sender = scene.send().env("TERM", "xterm").stderr(terminal).start();
    let mut shown = Vec::new();
    // It ends with an error once the sender has closed the terminal.
    let _ = std::io::copy(&mut File::from(screen), &mut shown);
    let shown = String::from_utf8_lossy(&shown);
    assert!(shown.contains("/1.00 MiB") && shown.contains(r"\u{1b}]0;title") && !shown.contains('\u{7}'), "{shown:?}");
    sender.succeeds();
    receiver.succeeds();
}
