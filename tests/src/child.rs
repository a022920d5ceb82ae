//! Runs a function of the test binary in a new process.
//!
//! The binary is executed again, and a constructor takes over before `main`. So the child never
//! sees the harness or its filters, starts with one thread, and has every signal's default action.
//! Functions are named by their distance from that constructor, which is the same in both.

use std::ops::{Deref, DerefMut};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, getppid, kill_process, set_parent_process_death_signal};

use crate::{Line, Message, arm_watchdog};

/// Set in a child, to its parent's process id.
const PARENT_VARIABLE: &str = "SPINLANE_TEST_PARENT";

/// What the kernel calls a user who has no mapping in a user namespace.
pub const OVERFLOW_USER: u32 = 65_534;

static IS_CHILD: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = run_if_child;

/// A child process, and the [`Line`] to it. It is killed when dropped, and when the thread that
/// spawned it ends.
#[derive(Debug)]
pub struct Child {
    process: std::process::Child,
    line: Line,
}

impl Child {
    /// Runs `body` in a new process. It may be a closure that captures nothing: what it needs goes
    /// in `arguments`.
    pub fn spawn<A: Message>(arguments: A, body: fn(&mut Line, A)) -> Self {
        arm_watchdog();
        let (near, far) = UnixStream::pair().expect("make a socket pair");
        let process = Command::new("/proc/self/exe")
            .env(PARENT_VARIABLE, std::process::id().to_string())
            .stdin(OwnedFd::from(far))
            .spawn()
            .expect("execute the test binary again");
        let mut child = Self { process, line: Line::new(near) };
        let test = std::thread::current().name().unwrap_or("a child").to_owned();
        child.tell((test, distance(enter::<A> as *const ()), distance(body as *const ())));
        child.tell(arguments);
        child
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// Sends `SIGKILL`, and waits until the process is gone.
    pub fn kill(&mut self) {
        self.process.kill().expect("kill the child");
        self.wait();
    }

    /// Sends `SIGSTOP`, and waits until all its threads have stopped.
    pub fn stop(&self) {
        kill_process(self.pid(), Signal::STOP).expect("stop the child");
        let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let status = rustix::process::waitid(WaitId::Pid(self.pid()), options).expect("wait for the child");
        assert!(status.is_some_and(|status| status.stopped()), "the child ended before it could be stopped");
    }

    /// Undoes [`stop`](Self::stop).
    pub fn resume(&self) {
        kill_process(self.pid(), Signal::CONT).expect("resume the child");
    }

    /// Waits for the process to end, in whatever way.
    pub fn wait(&mut self) -> ExitStatus {
        self.process.wait().expect("wait for the child")
    }

    /// Waits for the process to end, and fails the test unless its function returned.
    #[track_caller]
    pub fn finish(mut self) {
        let status = self.wait();
        assert!(status.success(), "the child failed ({status}); its message is on standard error");
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.process)
    }
}

impl Deref for Child {
    type Target = Line;

    fn deref(&self) -> &Line {
        &self.line
    }
}

impl DerefMut for Child {
    fn deref_mut(&mut self) -> &mut Line {
        &mut self.line
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Runs `body` in a process of its own, for a test that counts or changes what a process has.
#[track_caller]
pub fn isolated<A: Message>(arguments: A, body: fn(&mut Line, A)) {
    Child::spawn(arguments, body).finish();
}

/// Makes a child of root run as `user_id`.
pub fn become_user(user_id: u32) {
    assert!(is_child(), "only a child may change its user");
    // SAFETY: the call takes no pointer, and the C library applies it to every thread.
    assert_eq!(unsafe { libc::setuid(user_id) }, 0, "cannot become user {user_id}");
    // Changing the user clears both of these, and the second opens /proc/self.
    die_with_parent();
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::Dumpable).expect("become dumpable");
}

/// Makes a child of root, which must have one thread, run as `user_id` in a user namespace of its own.
/// It is [`OVERFLOW_USER`] there, and so is every other user, since none is mapped.
pub fn become_nobody_in_a_namespace(user_id: u32) {
    become_user(user_id);
    // SAFETY: the call takes no pointer.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWUSER) }, 0, "cannot make a user namespace");
    std::fs::write("/proc/self/uid_map", format!("{OVERFLOW_USER} {user_id} 1")).expect("map the user");
}

pub(crate) fn is_child() -> bool {
    IS_CHILD.load(Ordering::Relaxed)
}

fn origin() -> usize {
    // Reading the static also keeps it in the binary.
    *std::hint::black_box(&CONSTRUCTOR) as usize
}

/// What names a function in another process of this binary.
pub(crate) fn distance(function: *const ()) -> usize {
    (function as usize).wrapping_sub(origin())
}

/// Undoes [`distance`].
pub(crate) fn address_at(distance: usize) -> usize {
    origin().wrapping_add(distance)
}

fn die_with_parent() {
    set_parent_process_death_signal(Some(Signal::KILL)).expect("ask to die with the parent");
    let parent = getppid().map(|parent| parent.as_raw_nonzero().to_string());
    if parent != std::env::var(PARENT_VARIABLE).ok() {
        std::process::exit(1);
    }
}

/// A child never returns to the loader, and the verbs binding loads libibverbs in a constructor.
fn run_later_constructors() {
    unsafe extern "C" {
        static __init_array_end: u8;
    }
    let mut entry = std::hint::black_box(&raw const CONSTRUCTOR);
    // SAFETY: the linker puts that symbol after the last entry of the array that holds ours.
    unsafe {
        while entry.add(1).addr() < (&raw const __init_array_end).addr() {
            entry = entry.add(1);
            entry.read_volatile()();
        }
    }
}

extern "C" fn run_if_child() {
    if std::env::var_os(PARENT_VARIABLE).is_none() {
        return;
    }
    IS_CHILD.store(true, Ordering::Relaxed);
    run_later_constructors();

    die_with_parent();
    // SAFETY: `spawn` made standard input a socket, and nothing else reads it.
    let mut parent = Line::new(unsafe { UnixStream::from_raw_fd(0) });
    let (test, entry, body): (String, usize, usize) = parent.hear();
    std::panic::set_hook(Box::new(move |panic| {
        eprintln!("a child of {test} {panic}");
        // SAFETY: the call only ends the process, so that a panic on any thread fails the test.
        unsafe { libc::_exit(101) };
    }));
    // SAFETY: the parent runs this same binary, and measured the distance to an `enter`.
    let entry: unsafe fn(&mut Line, usize) = unsafe { std::mem::transmute(address_at(entry)) };
    // SAFETY: the parent chose that `enter` for this body's type.
    unsafe { entry(&mut parent, address_at(body)) };
    std::process::exit(0);
}

/// # Safety
/// `body` is the address of a `fn(&mut Line, A)`.
unsafe fn enter<A: Message>(parent: &mut Line, body: usize) {
    // SAFETY: the caller vouches for it.
    let body: fn(&mut Line, A) = unsafe { std::mem::transmute(body) };
    let arguments = parent.hear();
    body(parent, arguments);
}
