//! Starting the command, watching it and judging how it ended.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, set_parent_process_death_signal};
use spinlane_tests::{PATIENCE, eventually, procfs, unique_address};
use tempfile::TempDir;

/// `SPINLANE_BIN` names the binary where the tests were copied to another machine.
pub fn binary() -> PathBuf {
    std::env::var_os("SPINLANE_BIN").map_or(env!("CARGO_BIN_EXE_spinlane").into(), PathBuf::from)
}

pub fn captured(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn spinlane(arguments: &[&str]) -> Command {
    let mut command = captured(binary());
    command.args(arguments);
    command
}

/// `command`, after a line of shell such as `ulimit -l 8192`.
pub fn after_shell(line: &str, command: &Command) -> Command {
    let mut shell = captured("sh");
    shell.args(["-c", &format!(r#"{line} && exec "$@""#), "sh"]).arg(command.get_program()).args(command.get_args());
    shell
}

/// A folder and an address for one transfer.
pub struct Scene {
    pub address: String,
    pub input: PathBuf,
    pub output: PathBuf,
    pub folder: TempDir,
}

impl Scene {
    pub fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("spinlane test ").tempdir().unwrap();
        let (input, output) = (folder.path().join("in é.safetensors"), folder.path().join("out/copy é.safetensors"));
        fs::create_dir(output.parent().unwrap()).unwrap();
        Self { address: unique_address(), input, output, folder }
    }

    pub fn send(&self) -> Command {
        spinlane(&["send", &self.address, self.input.to_str().unwrap()])
    }

    pub fn recv(&self) -> Command {
        spinlane(&["recv", &self.address, "--out", self.output.to_str().unwrap()])
    }

    /// Starts a receiver, and waits until it listens.
    pub fn listening(&self, recv: &mut Command) -> Running {
        let receiver = recv.start();
        let name = format!("/{}\n", self.address.trim_start_matches("shm://"));
        let sockets = || String::from_utf8_lossy(&fs::read("/proc/net/unix").unwrap()).into_owned();
        eventually("the receiver listens", || sockets().contains(&name));
        receiver
    }

    /// Moves the input, checks the copy, and returns what the sender and the receiver printed.
    pub fn transfer(&self, send_options: &[&str], recv_options: &[&str]) -> [String; 2] {
        let receiver = self.recv().args(recv_options).start();
        let sent = self.send().args(send_options).start().succeeds();
        // Before the receiver is waited for: the sender's success alone promises the file.
        self.assert_copied();
        [sent, receiver.succeeds()]
    }

    pub fn assert_copied(&self) {
        assert!(Command::new("cmp").arg(&self.input).arg(&self.output).status().unwrap().success());
        assert_eq!(self.files_beside_output(), 0);
    }

    pub fn files_beside_output(&self) -> usize {
        let entries = fs::read_dir(self.output.parent().unwrap()).unwrap();
        entries.filter(|entry| entry.as_ref().unwrap().path() != self.output).count()
    }

    pub fn assert_no_output(&self) {
        eventually("no draft is left", || self.files_beside_output() == 0);
        assert!(!self.output.exists());
    }

    /// Runs as a user who is not root, and may lock 8 MiB at most.
    pub fn as_ordinary_user(&self, command: &Command) -> Command {
        const NOBODY: u32 = 65534;
        // That user may be unable to reach the build folder.
        let copy = self.folder.path().join("spinlane");
        fs::set_permissions(&self.folder, PermissionsExt::from_mode(0o755)).unwrap();
        // By another process, since a file that this one has open for writing cannot be run.
        assert!(copy.exists() || Command::new("cp").arg(binary()).arg(&copy).status().unwrap().success());
        let limit = "{ ulimit -l 8192 2>/dev/null || true; }";
        let mut shell = after_shell(limit, Command::new(copy).args(command.get_args()));
        if rustix::process::geteuid().is_root() {
            shell.uid(NOBODY).gid(NOBODY);
        }
        shell
    }
}

pub trait Start {
    fn start(&mut self) -> Running;
}

impl Start for Command {
    fn start(&mut self) -> Running {
        // A failure in an isolated test, or the watchdog, ends the process without dropping anything.
        // SAFETY: the closure makes one system call, and does not allocate.
        unsafe { self.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        Running(self.spawn().unwrap())
    }
}

/// A process that is killed when dropped, and when the thread that started it ends.
pub struct Running(pub Child);

impl Running {
    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    pub fn wait_until_it_has_written(&self, bytes: u64) {
        eventually("the receiver writes", || {
            let counters = fs::read_to_string(format!("/proc/{}/io", self.0.id())).unwrap();
            counters.lines().find_map(|line| line.strip_prefix("wchar: ")).unwrap().parse::<u64>().unwrap() >= bytes
        });
    }

    /// The exit code, the standard output and the standard error.
    pub fn finish(mut self) -> (Option<i32>, String, String) {
        // Some commands move gigabytes, which takes a busy machine most of the usual patience.
        let deadline = Instant::now() + 4 * PATIENCE;
        while self.0.try_wait().unwrap().is_none() {
            assert!(Instant::now() < deadline, "gave up waiting until the command ends");
            std::thread::sleep(Duration::from_millis(1));
        }
        let stdout = self.0.stdout.take().map(std::io::read_to_string).transpose().unwrap().unwrap_or_default();
        let stderr = self.0.stderr.take().map(std::io::read_to_string).transpose().unwrap().unwrap_or_default();
        (self.0.wait().unwrap().code(), stdout, stderr)
    }

    /// Returns the standard output. The standard error is no terminal, so it must be empty.
    #[track_caller]
    pub fn succeeds(self) -> String {
        let (code, stdout, stderr) = self.finish();
        assert_eq!((code, stderr.as_str()), (Some(0), ""), "{stdout}");
        stdout
    }

    /// Returns the standard error.
    #[track_caller]
    pub fn fails_with(self, cause: &str) -> String {
        let (code, _, stderr) = self.finish();
        assert!(matches!(code, Some(1 | 2)) && stderr.contains(cause), "expected {cause:?}, got {code:?}: {stderr}");
        stderr
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn last_core() -> usize {
    let mask = rustix::thread::sched_getaffinity(None).unwrap();
    (0..rustix::thread::CpuSet::MAX_CPU).rfind(|&core| mask.is_set(core)).unwrap()
}

pub fn on_one_core(command: &mut Command) -> &mut Command {
    let mut mask = rustix::thread::CpuSet::new();
    mask.set(last_core());
    // SAFETY: the closure makes one system call, and does not allocate.
    unsafe { command.pre_exec(move || Ok(rustix::thread::sched_setaffinity(None, &mask)?)) }
}

#[test]
fn a_command_ends_with_a_test_that_drops_nothing() {
    let mut test = spinlane_tests::Child::spawn((), |parent, ()| {
        let sleeper = captured("sleep").arg("60").start();
        parent.tell(sleeper.0.id());
        parent.hear::<()>();
    });
    let sleeper: u32 = test.hear();
    test.kill();
    eventually("the command ends", || procfs::has_ended(sleeper as i32));
}
