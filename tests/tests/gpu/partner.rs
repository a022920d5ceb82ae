//! The other process of a test. It follows orders, so that a test reads from top to bottom.

use spinlane::{Buffer, Device, ErrorKind, Loan, Operation, Options, Path, Peer, Refused, Ticket};
use spinlane_tests::{Child, Driver, Line, Message, Node, assert_payload, lent, patient};

use crate::cuda::{Gpu, assert_holds, refill};
use crate::harness::{Form, endpoint_config, lane_config};

/// `payload(seed, len)`. The seed is also the token of the operations that carry it.
#[derive(Clone, Copy, Debug)]
pub struct Tensor {
    pub seed: u64,
    pub len: usize,
}

/// How one side names a message to the other: by a ticket, or as the next in the channel.
pub type Name = Option<Ticket>;

/// The path of an operation that succeeded, or why it failed.
pub type Answer = Result<Path, ErrorKind>;

const WRITE: u8 = 0;
const WRITE_TICKET: u8 = 1;
const AWAIT_WRITE: u8 = 2;
const READ: u8 = 3;
const BORROW: u8 = 4;
const RELEASE: u8 = 5;
const READ_FOR_EVER: u8 = 6;
const ECHO: u8 = 7;

type Order = (u8, (u64, usize), Device, Option<Path>, Vec<Ticket>);

pub struct Partner {
    pub child: Child,
    pub peer: Peer,
    /// Where the partner's buffers lie: on its lane's device, unless changed.
    pub memory: Device,
}

impl Partner {
    /// Starts a process that has a lane on `device`, and connects it to `node`.
    pub fn join(node: &mut Node, driver: Driver, device: Device) -> Self {
        let child = Child::spawn((node.address.clone(), driver, device), |parent, (address, driver, device)| {
            let mut node = Node::with(&lane_config(driver, device), &endpoint_config(device));
            let peer = node.connect(&address);
            PartnerProcess { node, peer, spare: Vec::new(), loan: None }.serve(parent);
        });
        Self { child, peer: node.accept(), memory: device }
    }

    /// Starts a send or a put to the partner.
    pub fn offer(
        &self,
        node: &mut Node,
        form: Form,
        token: u64,
        source: Buffer,
        options: &Options,
    ) -> Result<(Operation, Name), Refused> {
        write(node, self.peer, form, token, source, options)
    }

    /// Starts a receive or a get from the partner.
    pub fn fetch(
        &self,
        node: &mut Node,
        name: Name,
        token: u64,
        destination: Buffer,
        options: &Options,
    ) -> Result<Operation, Refused> {
        read(node, self.peer, name, token, destination, options)
    }

    /// Borrows a message of the partner's.
    pub fn lend(&self, node: &mut Node, name: Name) -> Loan {
        borrow(node, self.peer, name).unwrap().0
    }

    /// Has it start a send or a put.
    pub fn write(&mut self, node: &mut Node, form: Form, tensor: Tensor, path: Option<Path>) -> Name {
        self.order(if form == Form::Channel { WRITE } else { WRITE_TICKET }, tensor, path, None);
        node.hear::<Vec<Ticket>>(&mut self.child).pop()
    }

    /// Has it answer when that send or put has completed.
    pub fn await_write(&mut self, tensor: Tensor) -> &mut Self {
        self.order(AWAIT_WRITE, tensor, None, None)
    }

    /// Has it receive or get, and check every byte.
    pub fn read(&mut self, name: Name, tensor: Tensor) -> &mut Self {
        self.order(READ, tensor, None, name)
    }

    /// Has it borrow, check every byte and that they lie in its `memory`, and keep the loan.
    pub fn borrow(&mut self, name: Name, tensor: Tensor) -> &mut Self {
        self.order(BORROW, tensor, None, name)
    }

    /// Has it check its loan again, and release it.
    pub fn release(&mut self, tensor: Tensor) -> &mut Self {
        self.order(RELEASE, tensor, None, None)
    }

    /// Has it claim a message and queue its copy behind a stream that stays stalled.
    pub fn read_for_ever(&mut self, node: &mut Node, name: Name, tensor: Tensor) {
        self.order(READ_FOR_EVER, tensor, None, name);
        node.hear(&mut self.child)
    }

    /// Has it send back `count` messages of at most `len` bytes, by the paths that they came.
    pub fn echo(&mut self, count: u64, len: usize) {
        self.order(ECHO, Tensor { seed: count, len }, None, None);
    }

    /// The result of its last order.
    #[track_caller]
    pub fn answer(&mut self, node: &mut Node) -> Answer {
        let (code, path): (i32, Option<Path>) = node.hear(&mut self.child);
        ErrorKind::from_code(code).map_or_else(|| Ok(path.expect("a success has a path")), Err)
    }

    fn order(&mut self, verb: u8, Tensor { seed, len }: Tensor, path: Option<Path>, name: Name) -> &mut Self {
        let order: Order = (verb, (seed, len), self.memory, path, name.into_iter().collect());
        self.child.tell(order);
        self
    }
}

/// Patient options that insist on `path`, if there is one.
pub fn by(path: Option<Path>) -> Options {
    path.map_or(patient(), |path| patient().path(path))
}

/// Repeats a call that has `then` until it is accepted, as it is once its message has arrived.
pub fn when_ready(
    node: &mut Node,
    mut buffer: Buffer,
    mut call: impl FnMut(&mut Node, Buffer) -> Result<Operation, Refused>,
) -> Operation {
    for _ in 0..100 {
        match call(node, buffer) {
            Ok(operation) => return operation,
            Err(Refused { error, returned, .. }) if error.kind() == ErrorKind::NotReady => buffer = returned,
            Err(refused) => panic!("{refused}"),
        }
        crate::harness::linger(node);
    }
    panic!("the call was never ready");
}

fn write(
    node: &mut Node,
    peer: Peer,
    form: Form,
    token: u64,
    source: Buffer,
    options: &Options,
) -> Result<(Operation, Name), Refused> {
    match form {
        Form::Channel => Ok((node.lane.send(token, peer, source, token, options)?, None)),
        Form::Ticket => node.lane.put(token, node.endpoint, source, options).map(|(put, ticket)| (put, Some(ticket))),
    }
}

fn read(
    node: &mut Node,
    peer: Peer,
    name: Name,
    token: u64,
    destination: Buffer,
    options: &Options,
) -> Result<Operation, Refused> {
    match name {
        None => node.lane.recv(token, peer, destination, options),
        Some(ticket) => node.lane.get(token, node.endpoint, &ticket, destination, options),
    }
}

fn borrow(node: &mut Node, peer: Peer, name: Name) -> Result<(Loan, Path), ErrorKind> {
    let borrowed = match name {
        None => node.lane.borrow_blocking(peer, &patient()),
        Some(ticket) => node.lane.borrow_ticket_blocking(node.endpoint, &ticket, &patient()),
    };
    borrowed.map(|done| (done.loan.unwrap(), done.path.unwrap())).map_err(|error| error.kind())
}

fn encoded(answer: Answer) -> impl Message {
    (answer.err().map_or(0, ErrorKind::code), answer.ok())
}

/// The partner's own side.
struct PartnerProcess {
    node: Node,
    peer: Peer,
    /// Reused, because zeroing a new one waits for a time slice of the GPU.
    spare: Vec<Buffer>,
    loan: Option<(Loan, Path)>,
}

impl PartnerProcess {
    fn serve(&mut self, parent: &mut Line) -> ! {
        loop {
            let (verb, (seed, len), memory, path, mut tickets): Order = self.node.hear(parent);
            let (tensor, name) = (Tensor { seed, len }, tickets.pop());
            match verb {
                WRITE | WRITE_TICKET => {
                    let form = if verb == WRITE { Form::Channel } else { Form::Ticket };
                    let source = refill(self.buffer(memory, len), seed, len);
                    let (_, name) = write(&mut self.node, self.peer, form, seed, source, &by(path)).unwrap();
                    parent.tell(Vec::from_iter(name));
                }
                AWAIT_WRITE => parent.tell(encoded(self.finish(seed))),
                READ => parent.tell(encoded(self.read(name, tensor, memory))),
                BORROW => parent.tell(encoded(self.borrow(name, tensor, memory))),
                RELEASE => {
                    let (loan, path) = self.loan.take().unwrap();
                    assert_payload(&lent(&loan), seed, len);
                    let released = self.node.lane.release_blocking(loan);
                    parent.tell(encoded(released.map(|()| path).map_err(|error| error.kind())));
                }
                READ_FOR_EVER => {
                    let (gpu, destination, peer) = (Gpu::start(), self.buffer(memory, len), self.peer);
                    let stream = gpu.stream();
                    let (_shut, options) = (stream.stall(), patient().after(stream.handle()).then(stream.handle()));
                    when_ready(&mut self.node, destination, |node, to| read(node, peer, name, seed, to, &options));
                    parent.tell(());
                }
                _ => {
                    let mut buffer = self.buffer(memory, len);
                    for _ in 0..seed {
                        buffer.set_len(len).unwrap();
                        let came = self.node.lane.recv_blocking(self.peer, &mut buffer, &patient()).unwrap();
                        buffer.set_len(came.len).unwrap();
                        self.node.lane.send_blocking(self.peer, &buffer, came.tag, &by(came.path)).unwrap();
                    }
                }
            }
        }
    }

    fn buffer(&mut self, device: Device, len: usize) -> Buffer {
        let fits = self.spare.iter().position(|buffer| buffer.device() == device && buffer.capacity() >= len);
        let mut buffer = fits.map_or_else(|| Buffer::zeroed(device, len).unwrap(), |index| self.spare.remove(index));
        buffer.set_len(len).unwrap();
        buffer
    }

    fn finish(&mut self, token: u64) -> Answer {
        let completion = self.node.completion(token);
        self.spare.extend(completion.buffer);
        completion.status.map(|()| completion.path.unwrap())
    }

    fn read(&mut self, name: Name, Tensor { seed, len }: Tensor, memory: Device) -> Answer {
        let destination = self.buffer(memory, len);
        read(&mut self.node, self.peer, name, seed, destination, &patient()).unwrap();
        self.finish(seed).inspect(|_| assert_holds(self.spare.last().unwrap(), seed, len))
    }

    fn borrow(&mut self, name: Name, Tensor { seed, len }: Tensor, memory: Device) -> Answer {
        let (loan, path) = self.loan.insert(borrow(&mut self.node, self.peer, name)?);
        assert_eq!(loan.device(), memory);
        assert_payload(&lent(loan), seed, len);
        Ok(*path)
    }
}
