//! The listener at which peers fetch an endpoint's metadata over TCP, and the call to it.

use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::JoinHandle;

use rustix::event::PollFlags;
use rustix::io::Errno;

use super::agent::{AgentState, SharedAgent};
use super::config::NixlConfig;
use super::silence::SilenceTimer;
use super::to_control::ToNixlControl;
use super::token::Token;
use crate::error::{Error, ErrorKind, Result};
use crate::net::{self, Acceptor};
use crate::relay::wire::address::Address;
use crate::relay::wire::metadata::{Metadata, Secret};
use crate::relay::wire::rendezvous::{self as wire, wrong_token};
use crate::sys::cpu::CpuMask;
use crate::sys::poll::{Interest, Poller, Waker, wait_for};
use crate::sys::tcp::{TcpListener, TcpStream};
use crate::sys::{now_ns, random};
use crate::threads::Mailbox;

const TIMEOUT_NS: u64 = 5_000_000_000;
/// The keys in the poller of the listener's thread.
const STOP_KEY: u64 = 0;
const LISTENER_KEY: u64 = 1;
/// Further callers wait in the kernel's queue.
const MAX_CALLERS: usize = 64;

pub(crate) struct MetadataListener {
    acceptor: Acceptor<TcpListener>,
    /// Where peers are told to come.
    pub(crate) address: Address,
    /// Each caller's thread has a clone.
    callers: Arc<()>,
}

/// Accepts callers, until it is dropped. It never takes the agent's lock, so a busy endpoint still greets at once.
pub(super) struct ListenerThread {
    stop: Arc<Waker>,
    thread: Option<JoinHandle<()>>,
}

impl Drop for ListenerThread {
    fn drop(&mut self) {
        self.stop.wake();
        // A panic there has been reported already.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

pub(super) fn secret() -> Result<Secret> {
    Ok((u128::from(random::seed()?) << 64 | u128::from(random::seed()?)).to_le_bytes())
}

impl MetadataListener {
    pub(crate) fn bind(address: &Address, config: &NixlConfig) -> Result<Self> {
        let listener =
            net::listen(&address.host_port().resolve()?).map_err(|cause| net::cannot_listen(address, cause))?;
        let bound = listener.address();
        let host = match &config.advertised_host {
            Some(host) => host.clone(),
            None if bound.ip().is_unspecified() => net::reachable_ip(&listener)?.to_string(),
            None => address.host_port().host.into(),
        };
        let address = address.with_host(&host, bound.port())?;
        Ok(Self { acceptor: Acceptor::new(listener, LISTENER_KEY), address, callers: Arc::default() })
    }

    pub(super) fn start(
        mut self,
        agent: Arc<SharedAgent>,
        token: Token,
        control: Arc<Mailbox<ToNixlControl>>,
        cores: CpuMask,
    ) -> Result<ListenerThread> {
        let (poller, stop) = (Poller::new()?, Arc::new(Waker::new()?));
        poller.add(&*stop, STOP_KEY, Interest::IN)?;
        let thread = cores.spawn("spinlane-listen", move || {
            while !poller.ready(self.acceptor.watch(&poller)).contains(&STOP_KEY) {
                self.serve(&poller, &agent, &token, &control, &cores);
            }
        })?;
        Ok(ListenerThread { stop, thread: Some(thread) })
    }

    /// Starts a thread for each caller that waits.
    fn serve(
        &mut self,
        poller: &Poller,
        agent: &Arc<SharedAgent>,
        token: &Token,
        control: &Arc<Mailbox<ToNixlControl>>,
        cores: &CpuMask,
    ) {
        while self.has_room()
            && let Some(socket) = self.acceptor.accept(poller)
        {
            control.post(ToNixlControl::Called);
            let (agent, token, control, caller) = (agent.clone(), token.clone(), control.clone(), self.callers.clone());
            let answer_caller = move || {
                let refusal = answer_caller(TimedStream::new(socket), &agent, &token).err().map(|error| error.kind());
                drop(caller);
                if let Some(reason @ (ErrorKind::PermissionDenied | ErrorKind::Incompatible | ErrorKind::Protocol)) =
                    refusal
                {
                    control.post(ToNixlControl::Refused(reason));
                }
            };
            // Without a thread the socket closes, and the caller tries again.
            drop(cores.spawn("spinlane-answer", answer_caller));
        }
        if !self.has_room() {
            self.acceptor.pause(poller);
        }
    }

    fn has_room(&self) -> bool {
        Arc::strong_count(&self.callers) <= MAX_CALLERS
    }
}

fn answer_caller(mut stream: TimedStream, agent: &SharedAgent, token: &Token) -> Result<()> {
    let nonce = secret()?;
    stream.write(&wire::greeting(nonce))?;
    let (callers_nonce, Some(token)) = wire::read_request(&mut |len| stream.read(len), token.forms(), nonce)? else {
        stream.write(&wire::refusal())?;
        return Err(ErrorKind::PermissionDenied.into());
    };
    let metadata = agent.with(AgentState::encoded_metadata)?;
    stream.write(&wire::reply(token, callers_nonce, &metadata))
}

pub(super) fn fetch(places: &[SocketAddr], token: &Token, timer: &SilenceTimer<'_>) -> Result<Metadata> {
    let is_refused = |fetched: &Result<_>| fetched.as_ref().is_err_and(|error| *error == wrong_token());
    let mut attempts = token.forms().map(|form| fetch_with(places, form, timer));
    attempts.find(|fetched| !is_refused(fetched)).unwrap_or_else(|| Err(wrong_token()))
}

fn fetch_with(places: &[SocketAddr], token: &[u8], timer: &SilenceTimer<'_>) -> Result<Metadata> {
    let goes_on = || {
        timer.check();
        true
    };
    let socket = net::dial(places, None, TIMEOUT_NS, goes_on).map_err(broken)?;
    // The kernel accepts connections for a process that is stopped.
    timer.await_bytes(socket.as_fd());
    let (mut stream, nonce) = (TimedStream::new(socket), secret()?);
    let listeners_nonce = wire::read_greeting(&mut |len| stream.read(len))?;
    timer.on_greeting();
    stream.write(&wire::request(token, nonce, listeners_nonce))?;
    Metadata::decode(&wire::read_reply(&mut |len| stream.read(len), token, nonce)?)
}

/// A connect tries again after `PeerGone` and `Unreachable`, and a shortage fails it at once.
fn broken(cause: Errno) -> Error {
    match cause {
        Errno::CONNREFUSED | Errno::CONNRESET | Errno::PIPE => Error::new(ErrorKind::PeerGone, cause.to_string()),
        Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS => Error::system("talk to the peer", cause),
        _ => Error::new(ErrorKind::Unreachable, cause.to_string()),
    }
}

/// A connection with one deadline for all that is said on it.
struct TimedStream {
    stream: TcpStream,
    deadline_ns: u64,
}

impl TimedStream {
    fn new(stream: TcpStream) -> Self {
        Self { stream, deadline_ns: now_ns() + TIMEOUT_NS }
    }

    /// It may return early, and the caller then comes back.
    fn wait(&self, events: PollFlags) -> Result<()> {
        if now_ns() >= self.deadline_ns {
            let text = "the listener does not answer; its process may be stopped, or short of descriptors";
            return Err(Error::fixed(ErrorKind::Unreachable, text));
        }
        wait_for(self.stream.as_fd(), events, self.deadline_ns);
        Ok(())
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let mut sent = 0;
        while sent < bytes.len() {
            self.wait(PollFlags::OUT)?;
            sent += self.stream.send(&[IoSlice::new(&bytes[sent..])]).map_err(broken)?;
        }
        Ok(())
    }

    fn read(&mut self, len: usize) -> Result<Vec<u8>> {
        let (mut bytes, mut filled) = (Vec::new(), 0);
        bytes.try_reserve_exact(len).map_err(|_| broken(Errno::NOMEM))?;
        bytes.resize(len, 0);
        while filled < len {
            self.wait(PollFlags::IN)?;
            filled += self.stream.receive(&mut bytes[filled..]).map_err(broken)?;
        }
        Ok(bytes)
    }
}
