//! Peers of another version, and peers that lie. The bytes here pin the file-transfer protocol.

use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use spinlane::{EndpointConfig, Engine, Lane, LaneConfig, Peer};
use spinlane_tests::{PATIENCE, patient};

use crate::files;
use crate::running::{Scene, Start};
use crate::transfers::mixed_scene;

const FAILURE: u64 = u64::MAX;
const OFFER: u64 = u64::MAX - 1;
const ACCEPT: u64 = u64::MAX - 2;
const HEADER: u64 = u64::MAX - 3;
const COMMIT: u64 = u64::MAX - 4;
const DONE: u64 = u64::MAX - 5;

fn terms(version: u32, sizes: [u64; 3]) -> Vec<u8> {
    [&b"SPLF"[..], &version.to_le_bytes(), sizes.map(u64::to_le_bytes).as_flattened()].concat()
}

pub struct Stranger(Lane, Peer);

impl Stranger {
    fn open(config: EndpointConfig) -> (Lane, spinlane::Endpoint) {
        let mut lane = Engine::new().unwrap().lane(&LaneConfig::new()).unwrap();
        let endpoint = lane.open(&config.pool_bytes(1 << 20)).unwrap();
        (lane, endpoint)
    }

    fn connect(scene: &Scene) -> Self {
        let (mut lane, endpoint) = Self::open(EndpointConfig::new());
        let peer = lane.connect_blocking(endpoint, &scene.address, &patient()).unwrap();
        Self(lane, peer)
    }

    pub fn accept(scene: &Scene) -> Self {
        let (mut lane, endpoint) = Self::open(EndpointConfig::new().address(&scene.address));
        let peer = lane.accept_blocking(endpoint, Some(PATIENCE)).unwrap();
        Self(lane, peer)
    }

    pub fn say(&mut self, tag: u64, bytes: &[u8]) {
        self.0.send(0, self.1, bytes.to_vec().into(), tag, &patient()).unwrap();
    }

    /// Skips messages until one has this tag.
    pub fn hear(&mut self, tag: u64) -> Vec<u8> {
        let mut bytes = vec![0; 1 << 20];
        loop {
            let message = self.0.recv_blocking(self.1, &mut bytes, &patient()).unwrap();
            if message.tag == tag {
                return bytes[..message.len].into();
            }
        }
    }
}

#[test]
fn the_receiver_checks_all_that_a_sender_says() {
    let header = files::header(&[("a", "U8", &[4], 4), ("b", "U8", &[4], 4)]).into_bytes();
    let (header_bytes, data) = (header.len() as u64, 8 + header.len() as u64);
    let honest = [
        (OFFER, terms(1, [data + 8, header_bytes, 1 << 40])),
        (HEADER, header.clone()),
        (data, b"aaaa".into()),
        (data + 4, b"bbbb".into()),
        (COMMIT, vec![]),
    ];
    // Which message is replaced, by what, and what the receiver then says.
    let lies = [
        (0, (OFFER, terms(2, [0; 3])), "versions 2 and 1"),
        (0, (OFFER, b"hello".into()), "is not `spinlane send`"),
        (0, (OFFER, terms(1, [data + 8, header_bytes, 4])[..20].into()), "wrong length"),
        (0, (OFFER, terms(1, [u64::MAX, 1 << 60, 4])), "the limit is"),
        (0, (OFFER, terms(1, [data + 8, header_bytes, 0])), "pieces of no bytes"),
        (0, (OFFER, terms(1, [data + 9, header_bytes, 4])), "trailing"),
        (0, (7, vec![]), "out of turn"),
        (1, (HEADER, vec![b'x'; header.len()]), "not valid safetensors"),
        (1, (HEADER, b"{}".into()), "has 2 bytes"),
        (2, (data + 4, b"bbbb".into()), "out of turn"),
        (2, (data, b"aaa".into()), "has 3 bytes, not 4"),
        (2, (data, vec![0; 100_000]), "too long"),
        (3, (COMMIT, vec![]), "out of turn"),
        (4, (data + 8, b"more".into()), "out of turn"),
    ];
    let start = |scene: &Scene, messages: &[(u64, Vec<u8>)]| {
        let (receiver, mut sender) = (scene.recv().start(), Stranger::connect(scene));
        messages.iter().for_each(|(tag, bytes)| sender.say(*tag, bytes));
        (receiver, sender)
    };
    let scene = Scene::new();
    for (position, lie, cause) in lies {
        let mut messages = honest.clone();
        messages[position] = lie;
        let (receiver, mut sender) = start(&scene, &messages);
        let reason = String::from_utf8(sender.hear(FAILURE)).unwrap();
        assert!(reason.contains(cause), "{reason}");
        receiver.fails_with(cause);
        scene.assert_no_output();
    }
    let (receiver, mut sender) = start(&scene, &honest);
    sender.hear(DONE);
    receiver.succeeds();
    assert!(std::fs::read(&scene.output).unwrap().ends_with(b"aaaabbbb"));
}

#[test]
fn a_peers_words_cannot_steer_the_terminal() {
    let scene = Scene::new();
    let (receiver, mut sender) = (scene.recv().start(), Stranger::connect(&scene));
    sender.0.send_blocking(sender.1, b"\x1b[2J\nforged", FAILURE, &patient()).unwrap();
    receiver.fails_with(r"the sender failed: \u{1b}[2J\nforged");
}

#[test]
fn the_sender_refuses_an_answer_of_another_version() {
    let scene = mixed_scene();
    let (sender, mut receiver) = (scene.send().start(), Stranger::accept(&scene));
    receiver.hear(OFFER);
    receiver.say(ACCEPT, &terms(2, [0; 3]));
    receiver.hear(FAILURE);
    sender.fails_with("versions 2 and 1");
}

#[test]
fn the_sender_fails_if_the_receiver_takes_everything_and_never_confirms() {
    let scene = mixed_scene();
    let (sender, mut receiver) = (scene.send().start(), Stranger::accept(&scene));
    let offer = receiver.hear(OFFER);
    receiver.say(ACCEPT, &offer);
    receiver.hear(COMMIT);
    drop(receiver);
    sender.fails_with("the receiver died");
}

/// How the engine's handshake begins, in a version that does not exist.
const FUTURE_GREETING: &[u8] = b"SPLN\xff\x7f";

fn raw_socket(scene: &Scene) -> (OwnedFd, SocketAddrUnix) {
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap();
    net::sockopt::set_socket_timeout(&socket, net::sockopt::Timeout::Recv, Some(PATIENCE)).unwrap();
    (socket, SocketAddrUnix::new_abstract_name(scene.address.replace("shm://", "spinlane/").as_bytes()).unwrap())
}

fn greet(scene: &Scene, greeting: &[u8]) {
    let (socket, address) = raw_socket(scene);
    spinlane_tests::eventually("the receiver accepts", || net::connect(&socket, &address).is_ok());
    net::send(&socket, greeting, SendFlags::empty()).unwrap();
    net::recv(&socket, &mut [0; 128], net::RecvFlags::empty()).unwrap();
}

#[test]
fn an_engine_of_another_version_is_an_error_on_either_side() {
    let scene = mixed_scene();
    let receiver = scene.recv().start();
    greet(&scene, FUTURE_GREETING);
    receiver.fails_with("another version");

    let (listener, address) = raw_socket(&scene);
    net::bind(&listener, &address).unwrap();
    net::listen(&listener, 1).unwrap();
    let sender = scene.send().start();
    let socket = net::accept_with(&listener, SocketFlags::CLOEXEC).unwrap();
    net::send(&socket, FUTURE_GREETING, SendFlags::empty()).unwrap();
    sender.fails_with("version 32767");
}

#[test]
fn a_stray_connection_does_not_end_the_wait_for_a_sender() {
    let scene = mixed_scene();
    let receiver = scene.recv().start();
    greet(&scene, b"GET / HTTP/1.1");
    scene.send().start().succeeds();
    let (code, _, stderr) = receiver.finish();
    assert!(code == Some(0) && stderr.contains("refused a connection"), "{stderr}");
    scene.assert_copied();
}
