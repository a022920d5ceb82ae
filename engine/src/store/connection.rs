//! A client's connection: one request, then its response.

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{RecvFlags, SocketType};
use spinlane_ring::fork::{Fd, Lineage};

use super::frame::{self, FrameBuffer};
use super::limits::{MAX_REQUEST_BYTES, MAX_RESPONSE_BYTES, check_len, quoted};
use super::wire::{ErrorResponse, ExportAllocationRequest, StoreMessage, StoreRequest};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::poll::wait_for;
use crate::sys::socket::{Location, Socket};
use crate::sys::{duration_ns, now_ns};

/// How long a daemon may take over what needs no waiting. It may be freeing a model meanwhile.
pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
/// How long after a caller's timeout the daemon's answer may still come. The daemon counts that
/// timeout itself, and even one of zero must leave it time to say yes.
const ANSWER_GRACE: Duration = Duration::from_secs(2);
/// How often a waiting client looks at the clock, and asks whether it is cancelled.
const CHECK_PERIOD: Duration = Duration::from_millis(200);
/// How often a client with a timeout tries a socket at which nothing listens yet.
const CONNECT_PERIOD: Duration = Duration::from_millis(20);

/// The caller's function that says whether to give up a wait.
#[derive(Clone)]
pub(super) struct CancelCheck(pub(super) Arc<dyn Fn() -> bool + Send + Sync>);

impl std::fmt::Debug for CancelCheck {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("CancelCheck")
    }
}

pub(super) struct DaemonConnection {
    /// The error says why the connection has closed.
    socket: Result<Socket>,
    received: FrameBuffer,
    lineage: Lineage,
    pub(super) must_cancel: Option<CancelCheck>,
    /// The caller's, during a call that takes one. It bounds the wait for each answer.
    pub(super) timeout: Option<Duration>,
}

impl DaemonConnection {
    pub(super) fn open(path: &Path, timeout: Option<Duration>, must_cancel: Option<CancelCheck>) -> Result<Self> {
        let socket = Socket::connect_as(SocketType::STREAM, &Location::File(path.into())).map_err(|cause| {
            let unreachable = |text| Error::new(ErrorKind::Unreachable, text);
            match cause {
                Errno::NOENT | Errno::CONNREFUSED | Errno::PROTOTYPE => {
                    unreachable(format!("no store listens at {path:?}; start one with `spinlane store serve`"))
                }
                Errno::AGAIN => unreachable(format!("the store at {path:?} takes no more connections")),
                Errno::ACCESS => Error::new(
                    ErrorKind::PermissionDenied,
                    format!("this user may not open {path:?}; a store admits other users only with --allow-user"),
                ),
                _ => Error::system(format_args!("connect to {path:?}"), cause),
            }
        })?;
        // The socket blocks, since sleeping in `recv` saves a call to `poll`. Every other call on it
        // passes DONTWAIT.
        rustix::io::ioctl_fionbio(&socket, false)
            .and_then(|()| set_socket_timeout(&socket, Timeout::Recv, Some(CHECK_PERIOD)))
            .map_err(|cause| Error::system("set up the connection to the store", cause))?;
        Ok(Self {
            socket: Ok(socket),
            received: FrameBuffer::default(),
            lineage: Lineage::current(),
            must_cancel,
            timeout,
        })
    }

    /// With a timeout, it waits that long for a daemon that starts late. The connection gets what is left of it.
    pub(super) fn open_when_listening(
        path: &Path,
        timeout: Option<Duration>,
        must_cancel: Option<CancelCheck>,
    ) -> Result<Self> {
        let start = Instant::now();
        loop {
            let time_left = timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
            let pause = time_left.unwrap_or_default().min(CONNECT_PERIOD);
            match Self::open(path, time_left, must_cancel.clone()) {
                Err(error) if error.kind() == ErrorKind::Unreachable && !pause.is_zero() => std::thread::sleep(pause),
                other => return other,
            }
            if must_cancel.as_ref().is_some_and(|must_cancel| must_cancel.0()) {
                return Err(ErrorKind::Cancelled.into());
            }
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.socket.is_ok() && !self.lineage.is_inherited()
    }

    pub(super) fn check_process(&self) -> Result<()> {
        super::check_process(self.lineage)
    }

    pub(super) fn check_open(&self) -> Result<()> {
        self.check_process().and(self.socket.as_ref().map(drop).map_err(Error::clone))
    }

    pub(super) fn close(&mut self) {
        self.socket = Err(Error::fixed(ErrorKind::Closed, "the client has given up its lock; remap takes a reader's"));
    }

    pub(super) fn call<R: StoreRequest>(&mut self, request: &R) -> Result<R::Response> {
        Ok(self.call_within(request, Some(ANSWER_TIMEOUT))?.0)
    }

    /// A refusal or a shortage of descriptors leaves the connection open. Any other failure closes it,
    /// since a late response would be taken for the next request's.
    pub(super) fn call_within<R: StoreRequest>(
        &mut self,
        request: &R,
        max_silence: Option<Duration>,
    ) -> Result<(R::Response, Option<Fd>)> {
        self.check_process()?;
        let socket = self.socket.as_ref().map_err(Error::clone)?;
        let frame = frame::encode(request);
        check_len("the request", frame::body_len(&frame), MAX_REQUEST_BYTES)?;
        let started_ns = now_ns();
        let after = |duration| started_ns.saturating_add(duration_ns(duration));
        let limits = WaitLimits {
            times_out_at_ns: after(self.timeout.map(|timeout| timeout.saturating_add(ANSWER_GRACE))),
            unreachable_at_ns: after(max_silence),
            must_cancel: self.must_cancel.as_ref(),
        };
        match send(socket, &frame, limits).and_then(|()| receive::<R>(socket, &mut self.received, limits)) {
            Ok(answer) => answer,
            Err(error) => {
                self.socket = Err(error.clone());
                Err(error)
            }
        }
    }
}

/// What ends the wait for one answer.
#[derive(Clone, Copy)]
struct WaitLimits<'a> {
    times_out_at_ns: u64,
    unreachable_at_ns: u64,
    must_cancel: Option<&'a CancelCheck>,
}

impl WaitLimits<'_> {
    fn check(self) -> Result<()> {
        if self.must_cancel.is_some_and(|must_cancel| must_cancel.0()) {
            return Err(ErrorKind::Cancelled.into());
        }
        let (kind, text) = match now_ns() {
            now_ns if now_ns >= self.times_out_at_ns => {
                (ErrorKind::TimedOut, "timed out: the store does not answer; it may be stopped, or busy")
            }
            now_ns if now_ns >= self.unreachable_at_ns => {
                (ErrorKind::Unreachable, "the store does not answer; it may be stopped, or another program")
            }
            _ => return Ok(()),
        };
        Err(Error::fixed(kind, text))
    }
}

/// It may end early. The caller's next try shows whatever happened.
fn wait_briefly(socket: &Socket, events: PollFlags) {
    wait_for(socket.as_fd(), events, now_ns() + duration_ns(Some(CHECK_PERIOD)));
}

fn send(socket: &Socket, mut bytes: &[u8], limits: WaitLimits<'_>) -> Result<()> {
    while !bytes.is_empty() {
        match socket.send_some(bytes, &[]) {
            Ok(len) => bytes = &bytes[len..],
            // The daemon may have said why it closed.
            Err(Errno::PIPE | Errno::CONNRESET) => break,
            Err(Errno::AGAIN | Errno::INTR) => {
                limits.check()?;
                wait_briefly(socket, PollFlags::OUT);
            }
            Err(cause) => return Err(Error::system("send to the store", cause)),
        }
    }
    Ok(())
}

/// The inner error is the daemon's refusal, or that its descriptor found no room here.
fn receive<R: StoreRequest>(
    socket: &Socket,
    received: &mut FrameBuffer,
    limits: WaitLimits<'_>,
) -> Result<Result<(R::Response, Option<Fd>)>> {
    let mut fd = Ok(None);
    loop {
        if let Some(body) = received.first(MAX_RESPONSE_BYTES)? {
            let answer = decode::<R>(body)?;
            received.consume(body.len());
            let fd = fd.map_err(|cause: Errno| Error::system("receive an allocation from the store", cause));
            return Ok(answer.and_then(|response| Ok((response, fd?))));
        }
        let result = if R::TYPE == ExportAllocationRequest::TYPE {
            // Taking in a descriptor holds off `fork`, so it must not sleep.
            wait_briefly(socket, PollFlags::IN);
            socket.receive_parts(received.space())
        } else {
            rustix::net::recv(socket, received.space(), RecvFlags::empty()).map(|(len, _)| (len, Ok(Vec::new())))
        };
        match result {
            Ok((0, _)) | Err(Errno::CONNRESET) => {
                return Err(Error::fixed(ErrorKind::PeerGone, "the store has exited, or closed the connection"));
            }
            Ok((len, fds)) => {
                received.filled(len);
                fd = fd.and_then(|fd| Ok(fd.or(fds?.into_iter().next())));
            }
            Err(Errno::AGAIN | Errno::INTR) => limits.check()?,
            Err(cause) => return Err(Error::system("receive from the store", cause)),
        }
    }
}

pub(super) fn malformed(text: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Protocol, format!("the store broke the protocol: {text}"))
}

pub(super) fn decode<R: StoreRequest>(body: &[u8]) -> Result<Result<R::Response>> {
    match frame::type_of(body)? {
        kind if kind == R::Response::TYPE => frame::unpack(body).map(Ok).map_err(malformed),
        kind if kind == ErrorResponse::TYPE => {
            let ErrorResponse { error, spinlane_kind, .. } = frame::unpack(body).map_err(malformed)?;
            let kind = spinlane_kind.and_then(ErrorKind::from_code).unwrap_or(ErrorKind::InvalidArgument);
            Ok(Err(Error::new(kind, error.replace(char::is_control, " "))))
        }
        kind => Err(malformed(format_args!("it answered {} with {}", R::TYPE, quoted(kind)))),
    }
}
