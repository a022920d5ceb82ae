//! The peers' processes.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use spinlane::Device;

use super::actor::Actor;
use super::jobs::PATIENCE;
use super::weights;

/// Not on the command line, where other users could read it.
const TOKEN: &str = "SPINLANE_SOAK_TOKEN";
/// A connect that a shortage has hit may fail only at its timeout.
const RETRIED_CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(serde::Serialize, serde::Deserialize)]
pub(super) struct PeerArguments {
    pub(super) name: String,
    /// Of shared memory, and then of NIXL if there is one.
    pub(super) addresses: Vec<String>,
    pub(super) store: PathBuf,
    /// The first process will run short of descriptors, so calls to it may fail and are tried again.
    pub(super) expects_shortage: bool,
}

/// The life of a peer, which ends by a signal or with a failure.
pub(super) fn join(arguments: &PeerArguments, device: Device, seed: u64) -> Result<()> {
    let (token, expects_shortage) = (std::env::var(TOKEN).ok(), arguments.expects_shortage);
    let (mut actor, endpoint) =
        (Actor::new(device, seed, &arguments.name, token.as_deref())?, usize::from(token.is_some()));
    actor.expects_shortage = expects_shortage;
    let address = arguments.addresses.get(endpoint).context("the run has no such address")?;
    let path = arguments.store.clone();
    let store = std::thread::spawn(move || weights::use_for_ever(&path, seed, expects_shortage));
    if !expects_shortage {
        actor.connect(endpoint, address, PATIENCE)?;
    }
    while !store.is_finished() {
        if actor.links.is_empty() {
            ensure!(expects_shortage, "it lost its connection to a process that is alive");
            // The first process notices if this never succeeds.
            let _ = actor.connect(endpoint, address, RETRIED_CONNECT_TIMEOUT);
        }
        actor.step()?;
    }
    store.join().ok().context("its thread for the store panicked")?.context("the store")
}

/// Keeps the actor busy until `is_done`. It fails if a peer does, or after `timeout`.
pub(super) fn step_until(
    actor: &mut Actor,
    peers: &mut [PeerProcess],
    timeout: Duration,
    mut is_done: impl FnMut(&Actor) -> bool,
) -> Result<()> {
    let start = Instant::now();
    while !is_done(actor) {
        ensure!(start.elapsed() < timeout, "waited for {timeout:?}");
        actor.step()?;
        peers.iter_mut().try_for_each(PeerProcess::check_alive)?;
    }
    Ok(())
}

pub(super) struct PeerProcess {
    child: Child,
    is_stopped: bool,
}

pub(super) fn this_program() -> Result<Command> {
    Ok(Command::new(std::env::current_exe().context("cannot find this program's file")?))
}

impl PeerProcess {
    /// It ends with this process at the latest.
    pub(super) fn start(command: &mut Command) -> Result<Self> {
        // SAFETY: it is a bare system call, which may be made between fork and exec.
        unsafe { command.pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)) };
        Ok(Self { child: command.stdin(Stdio::null()).spawn().context("cannot start a peer")?, is_stopped: false })
    }

    pub(super) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    pub(super) fn signal(&mut self, signal: Signal) -> Result<()> {
        self.is_stopped = signal == Signal::STOP;
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    pub(super) fn check_alive(&mut self) -> Result<()> {
        match self.child.try_wait()? {
            Some(status) => bail!("a peer ended with {status}"),
            None => Ok(()),
        }
    }

    /// Asks a daemon to stop, and waits until it has.
    pub(super) fn terminate(mut self) -> Result<()> {
        self.signal(Signal::TERM)?;
        let status = self.child.wait()?;
        ensure!(status.success(), "a daemon ended with {status}");
        Ok(())
    }

    /// Fails if it had ended by itself.
    pub(super) fn kill(mut self) -> Result<()> {
        self.child.kill()?;
        let status = self.child.wait()?;
        ensure!(status.signal() == Some(libc::SIGKILL), "a peer ended with {status}");
        Ok(())
    }
}

impl Drop for PeerProcess {
    fn drop(&mut self) {
        // Both do nothing once it has been waited for.
        let _ = (self.child.kill(), self.child.wait());
    }
}

pub(super) struct PeerStarter {
    arguments: PeerArguments,
    /// None without NIXL.
    token: Option<String>,
    device: Device,
    seeds: fastrand::Rng,
}

impl PeerStarter {
    pub(super) fn new(arguments: PeerArguments, token: Option<String>, device: Device, seed: u64) -> Self {
        Self { arguments, token, device, seeds: fastrand::Rng::with_seed(seed.rotate_left(32) ^ 1) }
    }

    pub(super) fn has_nixl(&self) -> bool {
        self.token.is_some()
    }

    /// Without NIXL, every peer uses shared memory.
    pub(super) fn start(&mut self, over_nixl: bool, expects_shortage: bool) -> Result<PeerProcess> {
        self.arguments.expects_shortage = expects_shortage;
        let arguments = serde_json::to_string(&self.arguments)?;
        let mut command = this_program()?;
        command.args(["soak", "--join", &arguments, "--device", &self.device.to_string()]);
        command.args(["--seed", &self.seeds.u64(..).to_string()]).env_remove(TOKEN);
        command.envs(self.token.iter().filter(|_| over_nixl).map(|token| (TOKEN, token)));
        PeerProcess::start(&mut command)
    }
}
