//! The rings and credits by themselves, beside rtrb and crossbeam: `cargo bench -p spinlane-bench`.

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, criterion_group, criterion_main};
use crossbeam::queue::ArrayQueue;
use spinlane_bench::harness::{choose_cores, pin, spin_until};
use spinlane_ring::credits::{Credit, Credits, GRANULE_BYTES};
use spinlane_ring::doorbell::Pending;
use spinlane_ring::parcel::ParcelId;
use spinlane_ring::returns::{Return, ReturnSlot, Verdict};
use spinlane_ring::spsc::{Consumer, Producer};
use spinlane_ring::sync::AtomicU64;

const CAPACITY: usize = 256;

/// As large as a lane's command.
type Message = [u64; 7];

/// A bounded queue, as a push that says whether there was room, and a pop.
trait Queue {
    const NAME: &str;

    fn ends() -> (impl FnMut(Message) -> bool + Send, impl FnMut() -> Option<Message> + Send);
}

struct Spinlane;
struct Rtrb;
struct Crossbeam;

impl Queue for Spinlane {
    const NAME: &str = "spinlane";

    fn ends() -> (impl FnMut(Message) -> bool + Send, impl FnMut() -> Option<Message> + Send) {
        let (mut sender, mut receiver) = spinlane_ring::queue::bounded(CAPACITY);
        (move |message| sender.push(message).is_ok(), move || receiver.pop())
    }
}

impl Queue for Rtrb {
    const NAME: &str = "rtrb";

    fn ends() -> (impl FnMut(Message) -> bool + Send, impl FnMut() -> Option<Message> + Send) {
        let (mut producer, mut consumer) = rtrb::RingBuffer::new(CAPACITY);
        (move |message| producer.push(message).is_ok(), move || consumer.pop().ok())
    }
}

impl Queue for Crossbeam {
    const NAME: &str = "crossbeam";

    fn ends() -> (impl FnMut(Message) -> bool + Send, impl FnMut() -> Option<Message> + Send) {
        let queue = std::sync::Arc::new(ArrayQueue::new(CAPACITY));
        let other = queue.clone();
        (move |message| queue.push(message).is_ok(), move || other.pop())
    }
}

/// Times `here` on one core while `there` runs on another.
fn on_two_cores(cores: &[usize], here: impl FnOnce(), there: impl FnOnce() + Send) -> Duration {
    let ready = std::sync::Barrier::new(2);
    std::thread::scope(|scope| {
        let other = scope.spawn(|| {
            pin(cores[1]).unwrap();
            ready.wait();
            there();
            Instant::now()
        });
        pin(cores[0]).unwrap();
        ready.wait();
        let start = Instant::now();
        here();
        Instant::now().max(other.join().unwrap()) - start
    })
}

fn bench_queue<Q: Queue>(group: &mut BenchmarkGroup<'_, WallTime>, cores: &[usize]) {
    let (mut push, mut pop) = Q::ends();
    group
        .bench_function(format!("one thread/{}", Q::NAME), |bencher| bencher.iter(|| (push(black_box([1; 7])), pop())));
    if cores.len() < 2 {
        return eprintln!("{} between threads is skipped: it needs 2 cores", Q::NAME);
    }
    let mut send = |number| spin_until(|| push([number; 7]).then_some(())).unwrap();
    let mut expect = |number| assert_eq!(spin_until(&mut pop).unwrap(), [number; 7]);
    group.bench_function(format!("stream/{}", Q::NAME), |bencher| {
        bencher.iter_custom(|count| {
            on_two_cores(cores, || (0..count).for_each(&mut send), || (0..count).for_each(&mut expect))
        })
    });
    let (mut push_back, mut pop_back) = Q::ends();
    let mut ask = |number| {
        send(number);
        assert_eq!(spin_until(&mut pop_back).unwrap(), [number; 7]);
    };
    let mut answer = |_| assert!(push_back(spin_until(&mut pop).unwrap()));
    group.bench_function(format!("round trip/{}", Q::NAME), |bencher| {
        bencher.iter_custom(|count| {
            on_two_cores(cores, || (0..count).for_each(&mut ask), || (0..count).for_each(&mut answer))
        })
    });
}

fn queues(criterion: &mut Criterion) {
    let (mut group, cores) = (criterion.benchmark_group("queue"), choose_cores(&[]).unwrap());
    bench_queue::<Spinlane>(&mut group, &cores);
    bench_queue::<Rtrb>(&mut group, &cores);
    bench_queue::<Crossbeam>(&mut group, &cores);
}

/// Scatters the steps of a benchmark over `range`, the same way in every run.
fn scatter(step: &mut u64, range: usize) -> usize {
    *step = step.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
    (((*step >> 32) * range as u64) >> 32) as usize
}

/// One credit comes back, in any order, and another is taken. The peers are queues of free slots
/// of one size, which is the least that credits can cost.
fn credits(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("credits");
    for held in [1, 32, 2048] {
        let (mut credits, mut step) = (Credits::new(1 << 32, held), 0);
        let mut out: Vec<Credit> = (0..held).map(|_| credits.take(GRANULE_BYTES).unwrap()).collect();
        group.bench_function(format!("any size, {held} held/spinlane"), |bencher| {
            bencher.iter(|| {
                credits.give_back(out.swap_remove(scatter(&mut step, held)));
                out.push(credits.take(scatter(&mut step, 1 << 20) as u64).unwrap());
            })
        });
    }
    let ((mut producer, mut consumer), free) = (rtrb::RingBuffer::new(CAPACITY), ArrayQueue::new(CAPACITY));
    group.bench_function("one size/rtrb", |bencher| bencher.iter(|| (producer.push(black_box(7u32)), consumer.pop())));
    group.bench_function("one size/crossbeam", |bencher| bencher.iter(|| (free.push(black_box(7u32)), free.pop())));

    let (slots, consumed) = ([(); CAPACITY].map(|()| ReturnSlot::default()), AtomicU64::new(0));
    // SAFETY: the slots and the cursor outlive both ends.
    let (mut reader, mut owner) = unsafe { (Producer::new(&slots, &consumed), Consumer::new(&slots, &consumed)) };
    let id = ParcelId { slot: 1, generation: 2, nonce: 3 };
    group.bench_function("checked return/spinlane", |bencher| {
        bencher.iter(|| {
            reader.push(Return::new(black_box(id), Verdict::Read)).unwrap();
            owner.pop().and_then(|message| message.verdict_on(black_box(id))).unwrap()
        })
    });
}

/// The word by which a lane finds all its queues empty with one load.
fn pending(criterion: &mut Criterion) {
    let (mut group, pending) = (criterion.benchmark_group("pending"), Pending::default());
    group.bench_function("nothing to take", |bencher| bencher.iter(|| black_box(&pending).take()));
    group.bench_function("raise and take", |bencher| bencher.iter(|| (black_box(&pending).raise(), pending.take())));
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(200)).measurement_time(Duration::from_secs(1)).nresamples(10_000);
    targets = queues, credits, pending
}
criterion_main!(benches);
