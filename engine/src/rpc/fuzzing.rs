//! The parsers of rpc, for [`crate::fuzzing`].

use zerocopy::{FromBytes, IntoBytes};

use super::Backend;
use super::handshake::{ConnectionLimits, Greeting};
use super::url::Url;
use super::wire::{Header, MessageKind, RemoteRange, parse_rdma_request};
use crate::fuzzing::Target;
use crate::sys::verbs::QueuePairAddress;

const LIMITS: ConnectionLimits = ConnectionLimits { request_bytes: 100, reply_bytes: 100, inflight: 4 };

pub(crate) const TARGETS: &[Target] = &[
    Target { name: "rpc-url", samples: urls, parse: parse_url },
    Target { name: "ofl-greeting", samples: greetings, parse: parse_greeting },
    Target { name: "ofl-frame", samples: frames, parse: parse_frame },
];

fn urls() -> Vec<Vec<u8>> {
    [
        "o1tcp://[::1]:18620?max_req=1M&max_resp=4096",
        "o1rdma://192.0.2.1:1?bind=192.0.2.2&dev=rxe0&gid=1",
        "o1shm://name",
    ]
    .map(Vec::from)
    .into()
}

fn parse_url(bytes: &[u8]) -> bool {
    let url = std::str::from_utf8(bytes).ok().and_then(|text| text.parse::<Url>().ok());
    url.inspect(|url| assert!(!url.to_string().contains(char::is_control))).is_some()
}

fn greetings() -> Vec<Vec<u8>> {
    let queue_pair = QueuePairAddress { number: 1, first_sequence_number: 2, gid: [3; 16], mtu: 4 };
    let hello = Greeting::hello("service", "host", Backend::Tcp, LIMITS, queue_pair);
    [hello, Greeting::acceptance("service", Backend::Tcp, LIMITS, queue_pair)]
        .map(|greeting| greeting.as_bytes().to_vec())
        .into()
}

fn parse_greeting(bytes: &[u8]) -> bool {
    if let Ok(Some(hello)) = Greeting::parse(bytes, MessageKind::Hello) {
        let terms = hello.negotiate("service", hello.backend().map(|_| LIMITS));
        return match terms {
            Ok(terms) => {
                assert!(terms.request_bytes <= 100 && terms.reply_bytes <= 100 && (1..=4).contains(&terms.inflight));
                true
            }
            Err(reason) => {
                assert!(!reason.contains(char::is_control));
                false
            }
        };
    }
    let Ok(Some(ack)) = Greeting::parse(bytes, MessageKind::HelloAck) else { return false };
    let granted = ack.granted(Backend::Tcp, LIMITS);
    assert!(
        granted
            .as_ref()
            .map_or_else(|error| !error.to_string().contains(char::is_control), |count| (1..=4).contains(count))
    );
    granted.is_ok()
}

fn request() -> Header {
    let mut request = Header::new(MessageKind::Request, 4);
    (request.op, request.id, request.generation) = (1.into(), 2.into(), 3.into());
    request
}

fn frames() -> Vec<Vec<u8>> {
    let (mut over_rdma, range) = (request(), RemoteRange { address: 4096.into(), key: 5.into(), len: 0.into() });
    over_rdma.ranges = 1.into();
    let response = request().response(0, 0, 6);
    vec![
        request().as_bytes().into(),
        response.as_bytes().into(),
        [over_rdma.as_bytes(), range.as_bytes(), b"body"].concat(),
    ]
}

fn parse_frame(bytes: &[u8]) -> bool {
    if let Ok((_, ranges, payload)) = parse_rdma_request(bytes, LIMITS.request_bytes) {
        assert!(ranges.len() <= super::MAX_RANGES && payload.len() <= 100);
        return true;
    }
    let Ok((header, _)) = Header::ref_from_prefix(bytes) else { return false };
    let is_accepted =
        header.check_stream_request(LIMITS.request_bytes).is_ok() || header.check_response(&request()).is_ok();
    assert!(!is_accepted || header.len.get() <= 100);
    is_accepted
}
