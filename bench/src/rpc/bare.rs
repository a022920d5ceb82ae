//! The floor of TCP: a socket on loopback that both sides spin on, with no header.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};

use anyhow::{Result, bail};

use crate::relay::ping_pong::{Exchange, stamp_reply};
use crate::relay::{Pair, Payload};

pub(super) struct Socket(TcpStream);

impl Socket {
    pub(super) fn new(pair: &Pair<'_>) -> Result<Self> {
        let stream = if pair.is_sender {
            TcpStream::connect(pair.control_socket.recv::<String>()?)?
        } else {
            let listener = TcpListener::bind("127.0.0.1:0")?;
            pair.control_socket.send(&listener.local_addr()?.to_string())?;
            listener.accept()?.0
        };
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(Self(stream))
    }

    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        spin(bytes.len(), |done| self.0.write(&bytes[done..]))
    }

    fn recv(&mut self, bytes: &mut [u8]) -> Result<()> {
        spin(bytes.len(), |done| self.0.read(&mut bytes[done..]))
    }
}

#[inline(always)]
fn spin(len: usize, mut step: impl FnMut(usize) -> std::io::Result<usize>) -> Result<()> {
    let mut done = 0;
    while done < len {
        match step(done) {
            Ok(0) => bail!("the other process has closed its socket"),
            Ok(moved) => done += moved,
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

impl Exchange for Socket {
    fn call(&mut self, request: &mut Payload, reply: &mut Payload) -> Result<()> {
        self.send(request.bytes())?;
        self.recv(reply.bytes())
    }

    fn serve(&mut self, count: usize, request: &mut Payload, reply: &mut Payload) -> Result<bool> {
        for _ in 0..count {
            self.recv(request.bytes())?;
            stamp_reply(request.bytes(), reply.bytes());
            self.send(reply.bytes())?;
        }
        Ok(true)
    }
}
