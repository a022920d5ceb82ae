//! A second process, which is this program with the same arguments, and the control socket to it.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::io::retry_on_intr;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketFlags, SocketType,
};
use rustix::process::Signal;
use serde::Serialize;
use serde::de::DeserializeOwned;

const ROLE: &str = "SPINLANE_BENCH_ROLE";
const MAX_MESSAGE_BYTES: usize = 64 << 10;
const GONE: &str = "the benchmark's other process has ended";

/// Carries values of up to 64 KiB as JSON, and descriptors. It is for set-up, not for timed work.
#[derive(Debug)]
pub struct ControlSocket(OwnedFd);

impl ControlSocket {
    /// In a process that [`Partner::spawn`] started, its role and its end of the control socket.
    pub fn to_parent() -> Result<Option<(String, Self)>> {
        let Ok(role) = std::env::var(ROLE) else { return Ok(None) };
        let socket = std::io::stdin().as_fd().try_clone_to_owned()?;
        let is_ours = rustix::net::sockopt::socket_type(&socket) == Ok(SocketType::SEQPACKET);
        ensure!(is_ours, "{ROLE} is for the benchmark's own processes; unset it");
        Ok(Some((role, Self(socket))))
    }

    /// Makes a wait for a value fail after this long.
    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        Ok(set_socket_timeout(&self.0, Timeout::Recv, Some(timeout))?)
    }

    /// Sends one value.
    pub fn send<T: Serialize + ?Sized>(&self, value: &T) -> Result<()> {
        let bytes = serde_json::to_vec(value)?;
        ensure!(
            bytes.len() <= MAX_MESSAGE_BYTES,
            "a message of {} bytes is too long for the control socket",
            bytes.len()
        );
        retry_on_intr(|| rustix::net::send(&self.0, &bytes, SendFlags::NOSIGNAL)).context(GONE).map(drop)
    }

    /// Waits for the next value.
    pub fn recv<T: DeserializeOwned>(&self) -> Result<T> {
        let mut bytes = vec![0; MAX_MESSAGE_BYTES];
        let len = retry_on_intr(|| rustix::io::read(&self.0, &mut bytes[..]));
        ensure!(len != Err(rustix::io::Errno::AGAIN), "the benchmark's other process does not answer");
        let len = len.context(GONE)?;
        ensure!(len > 0, GONE);
        serde_json::from_slice(&bytes[..len]).context("the benchmark's processes are out of step")
    }

    /// Sends a value and waits for one. With `()` on both sides it is a barrier.
    pub fn swap<T: Serialize + ?Sized, R: DeserializeOwned>(&self, value: &T) -> Result<R> {
        self.send(value)?;
        self.recv()
    }

    /// Sends a copy of a descriptor.
    pub fn send_fd(&self, fd: BorrowedFd<'_>) -> Result<()> {
        let (fds, mut space) = ([fd], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&fds));
        retry_on_intr(|| rustix::net::sendmsg(&self.0, &[IoSlice::new(b"f")], &mut control, SendFlags::NOSIGNAL))
            .context(GONE)
            .map(drop)
    }

    /// Waits for what `send_fd` sent.
    pub fn recv_fd(&self) -> Result<OwnedFd> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC;
        retry_on_intr(|| rustix::net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut [0])], &mut control, flags))
            .context(GONE)?;
        let fd = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
            _ => None,
        });
        fd.context(GONE)
    }
}

/// A child process. It is killed when this is dropped, or when the thread that started it ends.
#[derive(Debug)]
pub struct Partner {
    /// Our end of the control socket.
    pub control_socket: ControlSocket,
    child: Child,
}

impl Partner {
    /// Runs this program again, with the arguments and the CPU mask that it started with. There,
    /// [`ControlSocket::to_parent`] gives `role`.
    pub fn spawn(role: &str) -> Result<Self> {
        let (ours, theirs) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let mask = super::cores::inherited_mask()?;
        let mut command = Command::new(std::env::current_exe().context("cannot find this program's file")?);
        command.args(std::env::args_os().skip(1)).env(ROLE, role).stdin(theirs).stdout(Stdio::null());
        // SAFETY: both are bare system calls, which may be made between fork and exec.
        unsafe {
            command.pre_exec(move || {
                rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
                Ok(rustix::thread::sched_setaffinity(None, &mask)?)
            });
        }
        Ok(Self {
            control_socket: ControlSocket(ours),
            child: command.spawn().context("cannot start the benchmark's other process")?,
        })
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Hangs up, waits for it to exit, and fails if it did.
    pub fn finish(mut self) -> Result<()> {
        // It fails only if the child has gone already.
        let _ = rustix::net::shutdown(&self.control_socket.0, rustix::net::Shutdown::Write);
        let status = self.child.wait()?;
        ensure!(status.success(), "the benchmark's other process ended with {status}");
        Ok(())
    }
}

impl Drop for Partner {
    fn drop(&mut self) {
        // Both do nothing once it has been waited for.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
