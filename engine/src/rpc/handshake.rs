//! The hello and its ack, and what each side makes of them. Nothing here does I/O.

use zerocopy::little_endian::{I32, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::wire::{HEADER_BYTES, Header, MessageKind, PREFIX_BYTES, violation};
use super::{Backend, MAX_BYTES, MAX_INFLIGHT};
use crate::error::{Error, ErrorKind, Result, check_range};
use crate::sys::verbs::{MessageLimits, QueuePairAddress};
use crate::threads::printable;

const MAX_SERVICE_BYTES: usize = 63;
const MAX_TEXT_BYTES: usize = 127;
const TERMS_BYTES: u32 = 240;
pub(super) const GREETING_BYTES: usize = size_of::<Greeting>();

/// What bounds a connection's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ConnectionLimits {
    pub(super) request_bytes: u32,
    pub(super) reply_bytes: u32,
    pub(super) inflight: u32,
}

impl ConnectionLimits {
    pub(super) fn new(request_bytes: usize, reply_bytes: usize, inflight: usize) -> Result<Self> {
        check_range("max_request_bytes", request_bytes, 0..=MAX_BYTES)?;
        check_range("max_reply_bytes", reply_bytes, 0..=MAX_BYTES)?;
        check_range("max_inflight", inflight, 1..=MAX_INFLIGHT)?;
        Ok(Self { request_bytes: request_bytes as u32, reply_bytes: reply_bytes as u32, inflight: inflight as u32 })
    }

    /// Over RDMA a request is one message, with its header and its ranges. Returns what an error should
    /// call the limit of a request.
    pub(super) fn fit_requests_to(&mut self, device: MessageLimits) -> &'static str {
        let longest = device.send_bytes.saturating_sub(PREFIX_BYTES as u32);
        if self.request_bytes <= longest {
            return "the client's max_request_bytes";
        }
        self.request_bytes = longest;
        "the longest request that the RDMA device can send"
    }
}

pub(super) fn check_service(name: &str) -> Result<()> {
    if name.len() > MAX_SERVICE_BYTES || name.contains('\0') {
        return Err(Error::invalid(format!(
            "{name:?} is no service name: use up to {MAX_SERVICE_BYTES} bytes, no NUL"
        )));
    }
    Ok(())
}

/// A hello or its ack.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Greeting {
    header: Header,
    backend: U32,
    request_bytes: U32,
    reply_bytes: U32,
    inflight: U32,
    queue_pair_number: U32,
    first_sequence_number: U32,
    gid: [u8; 16],
    mtu: U32,
    status: I32,
    service: [u8; MAX_SERVICE_BYTES + 1],
    /// The client's host name, or the server's reason.
    text: [u8; MAX_TEXT_BYTES + 1],
}

const _: () = assert!(GREETING_BYTES == HEADER_BYTES + TERMS_BYTES as usize);

/// Cuts the text so that a NUL follows it.
fn field<const BYTES: usize>(text: &str) -> [u8; BYTES] {
    let mut field = [0; BYTES];
    let len = (0..BYTES).rfind(|&len| text.is_char_boundary(len)).unwrap_or(0);
    field[..len].copy_from_slice(&text.as_bytes()[..len]);
    field
}

fn until_nul(field: &[u8]) -> &[u8] {
    field.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// A peer's text, made safe for logs and terminals.
fn peer_text(field: &[u8]) -> String {
    printable(String::from_utf8_lossy(until_nul(field)))
}

impl Greeting {
    fn new(kind: MessageKind, service: &str, text: &str) -> Self {
        let header = Header::new(kind, TERMS_BYTES);
        Self { header, service: field(service), text: field(text), ..Self::new_zeroed() }
    }

    fn with_terms(mut self, backend: Backend, limits: ConnectionLimits, queue_pair: QueuePairAddress) -> Self {
        (self.backend, self.inflight) = (backend.code().into(), limits.inflight.into());
        (self.request_bytes, self.reply_bytes) = (limits.request_bytes.into(), limits.reply_bytes.into());
        (self.queue_pair_number, self.first_sequence_number) =
            (queue_pair.number.into(), queue_pair.first_sequence_number.into());
        (self.gid, self.mtu) = (queue_pair.gid, queue_pair.mtu.into());
        self
    }

    pub(super) fn hello(
        service: &str,
        host: &str,
        backend: Backend,
        limits: ConnectionLimits,
        queue_pair: QueuePairAddress,
    ) -> Self {
        Self::new(MessageKind::Hello, service, host).with_terms(backend, limits, queue_pair)
    }

    pub(super) fn acceptance(
        service: &str,
        backend: Backend,
        limits: ConnectionLimits,
        queue_pair: QueuePairAddress,
    ) -> Self {
        Self::new(MessageKind::HelloAck, service, "ok").with_terms(backend, limits, queue_pair)
    }

    /// A reason that is too long loses its advice whole, which is for the server's log anyway.
    pub(super) fn refusal(service: &str, status: i32, reason: &str) -> Self {
        let cause = reason.split_once("; ").filter(|_| reason.len() > MAX_TEXT_BYTES);
        let reason = cause.map_or(reason, |(cause, _)| cause);
        Self { status: status.into(), ..Self::new(MessageKind::HelloAck, service, reason) }
    }

    /// The greeting that `bytes` hold, once they hold all of it. A bad header fails without its body.
    pub(super) fn parse(bytes: &[u8], kind: MessageKind) -> Result<Option<Self>> {
        if let Ok((header, _)) = Header::ref_from_prefix(bytes) {
            header.check_kind(kind)?;
            if header.len != TERMS_BYTES {
                return Err(violation("the peer's handshake has the wrong length"));
            }
        }
        Ok(Self::read_from_bytes(bytes).ok())
    }

    pub(super) fn queue_pair(&self) -> QueuePairAddress {
        let (number, first_sequence_number) = (self.queue_pair_number.get(), self.first_sequence_number.get());
        QueuePairAddress { number, first_sequence_number, gid: self.gid, mtu: self.mtu.get() }
    }

    pub(super) fn backend(&self) -> Option<Backend> {
        Backend::from_code(self.backend.get())
    }

    /// The server's answer to this hello: the connection's limits, or the reason to refuse. `offer`
    /// has the server's own limits, unless it lacks the hello's backend.
    pub(super) fn negotiate(&self, service: &str, offer: Option<ConnectionLimits>) -> Result<ConnectionLimits, String> {
        if until_nul(&self.service) != service.as_bytes() {
            return Err(format!("this is the service {service:?}, not \"{}\"", peer_text(&self.service)));
        }
        let Some(offer) = offer else {
            let backend = self.backend().map_or_else(|| self.backend.to_string(), |backend| backend.to_string());
            return Err(format!("the backend {backend} is not offered here"));
        };
        let (request_bytes, reply_bytes) = (self.request_bytes.get(), self.reply_bytes.get());
        for (name, asked, limit) in
            [("max_req", request_bytes, offer.request_bytes), ("max_resp", reply_bytes, offer.reply_bytes)]
        {
            if asked > limit {
                return Err(format!(
                    "the limits do not fit: {name} is {asked} bytes, and the server's limit is {limit}"
                ));
            }
        }
        Ok(ConnectionLimits { request_bytes, reply_bytes, inflight: self.inflight.get().clamp(1, offer.inflight) })
    }

    /// How many calls this ack lets a client have in flight.
    pub(super) fn granted(&self, backend: Backend, asked: ConnectionLimits) -> Result<u32> {
        let inflight = self.inflight.get();
        let reason = if self.status != 0 {
            format!("{} (status {})", peer_text(&self.text), self.status)
        } else if self.backend() != Some(backend) {
            format!("it answered with backend {}", self.backend)
        } else if self.request_bytes < asked.request_bytes || self.reply_bytes < asked.reply_bytes {
            format!("it lowered the byte limits to {} and {}", self.request_bytes, self.reply_bytes)
        } else if !(1..=asked.inflight).contains(&inflight) {
            format!("it granted {inflight} calls in flight, not 1 to {}", asked.inflight)
        } else {
            return Ok(inflight);
        };
        Err(Error::new(ErrorKind::Rejected, format!("the server refused the connection: {reason}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ASKED: ConnectionLimits = ConnectionLimits { request_bytes: 100, reply_bytes: 50, inflight: 4 };

    #[test]
    fn the_rdma_fields_lie_where_ofl_has_them() {
        let queue_pair = QueuePairAddress { number: 0x0a0b, first_sequence_number: 0x0c_0d0e, gid: [9; 16], mtu: 5 };
        let hello = Greeting::hello("s", "h", Backend::Rdma, ASKED, queue_pair);
        let golden = b"\x02\0\0\0\x64\0\0\0\x32\0\0\0\x04\0\0\0\x0b\x0a\0\0\x0e\x0d\x0c\0\
            \t\t\t\t\t\t\t\t\t\t\t\t\t\t\t\t\x05\0\0\0\0\0\0\0s\0";
        assert_eq!(&hello.as_bytes()[HEADER_BYTES..][..golden.len()], golden);
        assert_eq!(hello.queue_pair(), queue_pair);
    }

    #[test]
    fn a_request_and_its_prefix_fit_the_devices_longest_message() {
        let fitted = |request_bytes, max_msg_sz, is_soft_roce| {
            let mut limits = ConnectionLimits { request_bytes, ..ASKED };
            let name = limits.fit_requests_to(MessageLimits::new(max_msg_sz, is_soft_roce));
            (limits.request_bytes, name.contains("RDMA device"))
        };
        assert_eq!(fitted(1 << 30, 1 << 30, false), ((1 << 30) - 320, true));
        assert_eq!(fitted((1 << 30) - 320, 1 << 30, false), ((1 << 30) - 320, false));
        assert_eq!(fitted(16 << 20, 8 << 20, true), (16 << 20, false));
    }

    #[test]
    fn a_client_takes_only_an_ack_that_keeps_its_terms() {
        let granted = |backend, limits| {
            let ack = Greeting::acceptance("s", backend, limits, QueuePairAddress::default());
            ack.granted(Backend::Tcp, ASKED).map_err(|error| error.kind())
        };
        assert_eq!(granted(Backend::Tcp, ConnectionLimits { inflight: 1, request_bytes: 101, ..ASKED }), Ok(1));
        assert_eq!(granted(Backend::Rdma, ASKED), Err(ErrorKind::Rejected));
        for limits in [
            ConnectionLimits { inflight: 0, ..ASKED },
            ConnectionLimits { inflight: 5, ..ASKED },
            ConnectionLimits { request_bytes: 99, ..ASKED },
            ConnectionLimits { reply_bytes: 49, ..ASKED },
        ] {
            assert_eq!(granted(Backend::Tcp, limits), Err(ErrorKind::Rejected), "{limits:?}");
        }
    }

    #[test]
    fn a_long_refusal_keeps_its_cause_and_no_part_of_its_advice() {
        let told = |cause: &str| peer_text(&Greeting::refusal("s", -7, &format!("{cause}; raise the limit")).text);
        assert_eq!(told("no room"), "no room; raise the limit");
        assert_eq!(told(&"x".repeat(120)), "x".repeat(120));
    }

    #[test]
    fn text_is_cut_between_characters_and_cannot_steer_a_terminal() {
        assert_eq!(field::<4>("aéé"), *b"a\xc3\xa9\0");
        let refusal = Greeting::refusal("s", -11, "no\x1b[2J\n");
        assert!(refusal.granted(Backend::Tcp, ASKED).unwrap_err().to_string().contains(r"no\u{1b}[2J\n (status -11)"));
    }
}
