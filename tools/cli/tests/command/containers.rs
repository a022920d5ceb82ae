//! The command as a container's first process.

mod namespaces {
    use rustix::process::{Pid, Signal, kill_process};
    use spinlane_tests::{eventually, procfs};

    use crate::files;
    use crate::running::{Scene, Start, captured, spinlane};

    #[test]
    #[ignore = "needs namespaces"]
    fn every_command_ends_on_sigterm_and_ctrl_c() {
        let scene = Scene::new();
        files::write(&scene.input, &files::MIXED);
        let socket = scene.folder.path().join("store");
        // Those that serve stop in their own time, and succeed.
        let commands = [
            (scene.recv(), false),
            (spinlane(&["send", &scene.address, scene.input.to_str().unwrap(), "--timeout", "inf"]), false),
            (spinlane(&["top"]), false),
            (spinlane(&["rpc", "serve", "o1tcp://127.0.0.1:0", "--service", "rows"]), true),
            (spinlane(&["store", "serve", "--socket", socket.to_str().unwrap()]), true),
        ];
        for (command, serves) in commands {
            for signal in [Signal::TERM, Signal::INT] {
                // The tests themselves may have been started with SIGINT ignored.
                let mut container = captured("env");
                container.args(["--default-signal", "unshare", "--map-root-user", "--pid", "--kill-child"]);
                let container = container.arg(command.get_program()).args(command.get_args()).start();
                let mut first = 0;
                eventually("the command expects the signal", || {
                    first = procfs::child_of(container.0.id()).unwrap_or_default();
                    procfs::try_status(first, "Name").is_some_and(|name| name != "unshare")
                        && procfs::has_signal(first, if serves { "SigBlk" } else { "SigCgt" }, signal.as_raw())
                });
                kill_process(Pid::from_raw(first).unwrap(), signal).unwrap();
                let (code, _, stderr) = container.finish();
                assert_eq!(code, Some(if serves { 0 } else { 128 + signal.as_raw() }), "{command:?}: {stderr}");
            }
        }
        scene.assert_no_output();
        assert!(!socket.exists());
    }
}
