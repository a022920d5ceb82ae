//! The listener at which peers fetch an endpoint's metadata over TCP. Integers are little-endian.
//!
//! ```text
//! listener  | SPLR | version:16 | nonce:128 |
//! caller    | SPLR | version:16 | nonce:128 | proof:256 |
//! listener  | status:32 | length:32 | proof:256 | metadata |
//! ```
//!
//! A proof is the SHA-256 of the token's SHA-256, the prover's role, the other's nonce and, from
//! the listener, the metadata's SHA-256. No token is the empty one.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::net::SocketFlags;
use sha2::{Digest, Sha256};
use spinlane_ring::fork::Fd;

use super::agent::{AgentState, SharedAgent};
use super::config::NixlConfig;
use super::to_control::ToNixlControl;
use super::token::Token;
use crate::error::{Error, ErrorKind, Result};
use crate::relay::wire::address::Address;
use crate::relay::wire::codec::{Decoder, Field};
use crate::relay::wire::metadata::{MAX_METADATA_BYTES, Metadata, Secret};
use crate::sys::cpu::CpuMask;
use crate::sys::random;
use crate::threads::Mailbox;

const MAGIC: [u8; 4] = *b"SPLR";
const VERSION: u16 = 1;
const TIMEOUT: Duration = Duration::from_secs(5);
/// Further callers wait in the kernel's queue.
const MAX_CALLERS: usize = 64;

pub(crate) struct MetadataListener {
    fd: Fd,
    /// Where peers are told to come.
    pub(crate) address: Address,
    /// Each caller's thread has a clone.
    callers: Arc<()>,
}

fn resolve(address: &Address) -> Result<Vec<SocketAddr>> {
    let resolved = address.host_and_port().unwrap_or_default().to_socket_addrs();
    Ok(resolved
        .map_err(|cause| Error::new(ErrorKind::Unreachable, format!("cannot resolve {address}: {cause}")))?
        .collect())
}

pub(super) fn secret() -> Result<Secret> {
    Ok((u128::from(random::seed()?) << 64 | u128::from(random::seed()?)).to_le_bytes())
}

fn proof(token: &[u8], role: u8, nonce: Secret, subject: &[u8]) -> [u8; 32] {
    Sha256::new()
        .chain_update(Sha256::digest(token))
        .chain_update([role])
        .chain_update(nonce)
        .chain_update(Sha256::digest(subject))
        .finalize()
        .into()
}

impl MetadataListener {
    pub(crate) fn bind(address: &Address, config: &NixlConfig) -> Result<Self> {
        let (places, mut bound) = (resolve(address)?, SocketAddr::from(([0; 4], 0)));
        let bind = || {
            let listener = TcpListener::bind(&places[..])?;
            listener.set_nonblocking(true)?;
            bound = listener.local_addr()?;
            Ok(OwnedFd::from(listener))
        };
        let fd = Fd::create(bind).map_err(|cause: io::Error| address.cannot_listen(cause))?;
        let host = match (&config.advertised_host, address.host_and_port()) {
            (Some(host), _) => host.clone(),
            (None, Some((host, _))) if !bound.ip().is_unspecified() => host.into(),
            _ => rustix::system::uname().nodename().to_string_lossy().into(),
        };
        Ok(Self { fd, address: address.with_host(&host, bound.port())?, callers: Arc::default() })
    }

    /// Starts a thread for each caller that waits, and says whether there was one.
    pub(super) fn serve(
        &self,
        agent: &Arc<SharedAgent>,
        token: &Token,
        control: &Arc<Mailbox<ToNixlControl>>,
        cores: &CpuMask,
    ) -> bool {
        let mut has_accepted = false;
        while Arc::strong_count(&self.callers) <= MAX_CALLERS
            && let Ok(socket) = rustix::net::accept_with(&self.fd, SocketFlags::CLOEXEC)
        {
            has_accepted = true;
            let (agent, token, control, caller) = (agent.clone(), token.clone(), control.clone(), self.callers.clone());
            let answer_caller = move || {
                let refusal =
                    answer_caller(TimedStream::new(socket.into()), &agent, &token).err().map(|error| error.kind());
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
        has_accepted
    }
}

impl AsFd for MetadataListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

fn answer_caller(mut stream: TimedStream, agent: &SharedAgent, token: &Token) -> Result<()> {
    let nonce = secret()?;
    stream.write((MAGIC, VERSION, nonce), &[])?;
    let callers_nonce = stream.read_greeting()?;
    // Comparing hashes of the proofs takes a time that says nothing about them.
    let proof_hash = Sha256::digest(stream.read(32)?);
    let Some(token) = token.forms().find(|form| Sha256::digest(proof(form, b'c', nonce, &[])) == proof_hash) else {
        stream.write((ErrorKind::PermissionDenied.code() as u32, 0u32, [0u8; 32]), &[])?;
        return Err(ErrorKind::PermissionDenied.into());
    };
    let metadata = agent.with(AgentState::encoded_metadata)?;
    stream.write((0u32, metadata.len() as u32, proof(token, b'l', callers_nonce, &metadata)), &metadata)
}

pub(super) fn fetch(address: &Address, token: &Token) -> Result<Metadata> {
    let is_refused = |fetched: &Result<_>| fetched.as_ref().is_err_and(|error| *error == wrong_token());
    let mut attempts = token.forms().map(|form| fetch_with(address, form));
    attempts.find(|fetched| !is_refused(fetched)).unwrap_or_else(|| Err(wrong_token()))
}

fn wrong_token() -> Error {
    Error::fixed(ErrorKind::PermissionDenied, "the two sides' tokens differ, or only one has a token")
}

fn fetch_with(address: &Address, token: &[u8]) -> Result<Metadata> {
    let mut connected = Err(io::ErrorKind::NotFound.into());
    for place in resolve(address)? {
        connected = connected.or_else(|_| TcpStream::connect_timeout(&place, TIMEOUT));
    }
    let (mut stream, nonce) = (TimedStream::new(connected.map_err(broken)?), secret()?);
    let listeners_nonce = stream.read_greeting()?;
    stream.write((MAGIC, VERSION, nonce, proof(token, b'c', listeners_nonce, &[])), &[])?;
    match Decoder(&stream.read(40)?).take::<(u32, u32, [u8; 32])>() {
        Some((0, len, listeners_proof)) if len as usize <= MAX_METADATA_BYTES => {
            let metadata = stream.read(len as usize)?;
            if listeners_proof == proof(token, b'l', nonce, &metadata) {
                Metadata::decode(&metadata)
            } else {
                Err(wrong_token())
            }
        }
        Some((status, ..)) if status as i32 == ErrorKind::PermissionDenied.code() => Err(wrong_token()),
        _ => Err(ErrorKind::Protocol.into()),
    }
}

fn broken(cause: io::Error) -> Error {
    use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof, WouldBlock};
    match cause.kind() {
        ConnectionRefused | ConnectionReset | BrokenPipe | UnexpectedEof => {
            Error::new(ErrorKind::PeerGone, cause.to_string())
        }
        WouldBlock => ErrorKind::Unreachable.into(),
        _ => Error::new(ErrorKind::Unreachable, cause.to_string()),
    }
}

/// A connection with one deadline for all that is said on it.
struct TimedStream {
    stream: TcpStream,
    deadline: Instant,
}

impl TimedStream {
    fn new(stream: TcpStream) -> Self {
        Self { stream, deadline: Instant::now() + TIMEOUT }
    }

    fn time_left(&self) -> Result<Option<Duration>> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if left.is_zero() { Err(ErrorKind::Unreachable.into()) } else { Ok(Some(left)) }
    }

    fn write<'a>(&mut self, head: impl Field<'a>, body: &[u8]) -> Result<()> {
        let mut bytes = Vec::new();
        head.put(&mut bytes);
        bytes.extend_from_slice(body);
        self.stream.set_write_timeout(self.time_left()?).and_then(|()| self.stream.write_all(&bytes)).map_err(broken)
    }

    fn read(&mut self, len: usize) -> Result<Vec<u8>> {
        let (mut bytes, mut filled) = (vec![0; len], 0);
        while filled < len {
            match self.stream.set_read_timeout(self.time_left()?).and_then(|()| self.stream.read(&mut bytes[filled..]))
            {
                Ok(0) => return Err(ErrorKind::PeerGone.into()),
                Ok(more) => filled += more,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(broken(cause)),
            }
        }
        Ok(bytes)
    }

    /// Returns the other side's nonce.
    fn read_greeting(&mut self) -> Result<Secret> {
        match Decoder(&self.read(6)?).take() {
            Some((MAGIC, VERSION)) => Decoder(&self.read(16)?).take().ok_or(ErrorKind::Protocol.into()),
            Some((MAGIC, _)) => Err(ErrorKind::Incompatible.into()),
            _ => Err(Error::fixed(ErrorKind::Protocol, "what answers there is not a spinlane endpoint")),
        }
    }
}
