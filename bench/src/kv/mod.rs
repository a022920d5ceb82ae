//! `bench kv`: handing blocks of a KV cache from an owner's process to a reader's.
//!
//! The first process only prints. Each job has a new reader, which starts its owner, so a job that
//! fails, even by a CUDA fault, does not stop the others.
//!
//! A block is 32 layers × K/V × 32 KiB. Each sample takes new random block ids on both sides, and every byte is checked
//! after the clock has stopped. Every block is pulled once beforehand, so no sample maps a cache or first touches a page.
//! The caches come from `cudaMalloc` on a GPU, and are shareable memory on the host. The owner's lane has a worker, and
//! the reader drives its own. `--threads` sets `copy_threads`, and above 1 also NIXL's `threads`.
//!
//! | Case | The time is | Its floor is |
//! |---|---|---|
//! | `pull` | From `pull` to its completion. The offer is open, and the owner's lane is awake | a bare copy of as many pieces |
//! | `busy` | The same while the owner keeps four kernels of 2 ms queued. Both contenders start at the same moments of its time slice | the same bare copy |
//! | `many` | From the first call to the last completion of `--leases` pulls | one bare copy of all their pieces |
//! | `overtake` | From the first call of four large pulls to the completion of a small one that is made right after them | the small pull alone |
//! | `killed` | From `kill -9` of an owner until its GPU memory is free. Nothing else may use the GPU | the same with no reader |
//! | `waiting` | The CPU time of a pull, its offer and its release, while `--waiting` pulls wait | the same with a tenth as many |
//! | `peers` | The same with `--peers` idle peers on each side | the same with a hundredth as many |
//!
//! | A bare copy | Is |
//! |---|---|
//! | on a GPU | One kernel that reads the owner's cache through CUDA IPC, with the block ids already on the GPU. It is the quickest of 16 variants |
//! | on the host | A `memcpy` of each piece, by `--threads` pinned threads that are already running |
//! | over NIXL | One READ from prepared lists, with the relay's TCP segment size and a pool of `--threads` threads |
//!
//! | Field | Means |
//! |---|---|
//! | `cpu_ms`, `floor_cpu_ms` | The CPU time of both processes for one sample, spinning included, from before the offer until the owner's lane has parked |
//! | `parked_owner_p50_ns` | A direct pull that must first wake the owner's lane |
//! | `share_percent` | The row's time over that of the four large pulls |
//! | `later_share_percent` | The same for a second small pull, which is made a quarter of the way through |
//! | `times_kept` | How often a killed owner's memory was not free within 3 s. Such a sample counts as 3 s |
//! | `lanes` | `sleeping` if both lanes arm their doorbells between requests, so that the time includes the system calls that wake them |

#[cfg(feature = "nixl")]
mod bare_nixl;
mod cache;
mod floor;
mod kernels;
mod killed;
mod node;
mod overhead;
mod overtake;
mod owner;
mod pulls;
mod reader;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use spinlane::Device;

use crate::harness::{Cases, Choice, Common, ControlSocket, DeviceOption, Partner, Report, Row, help_of, name_of};

/// An offer's ids must fit in one message of the control socket.
const MAX_BLOCKS_AT_ONCE: usize = 8192;

/// In the order in which they run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
enum Case {
    /// One pull of each size, beside the floor
    Pull,
    /// One pull of each size while the owner runs kernels back to back (GPU)
    Busy,
    /// Many pulls of the smallest size at once
    Many,
    /// A pull of the smallest size that is made after four of the largest
    Overtake,
    /// How long a killed owner's memory stays taken (GPU)
    Killed,
    /// The CPU time of a request, with few and with many that wait for their offers (host)
    Waiting,
    /// The CPU time of a request, with few and with many idle peers (host)
    Peers,
}

// Which cases suit a device depends on the path too, so `Job` decides.
impl Choice for Case {}

/// What the pulls of a job are held to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
enum PathKind {
    /// One copy, out of the owner's cache
    Direct,
    /// Through the owner's pool
    Pooled,
    /// Over NIXL on loopback (host)
    Nixl,
}

/// What one reader measures.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Job {
    case: Case,
    path: PathKind,
    threads: usize,
}

impl Job {
    fn name(self) -> String {
        format!("{}-{}", name_of(self.case), name_of(self.path))
    }

    fn suits(self, device: Device) -> bool {
        let is_on_gpu = device != Device::Cpu;
        match self.case {
            _ if is_on_gpu && self.path == PathKind::Nixl => false,
            Case::Pull | Case::Many | Case::Overtake => true,
            Case::Busy => is_on_gpu,
            Case::Killed => is_on_gpu && self.path == PathKind::Direct,
            Case::Waiting => !is_on_gpu,
            Case::Peers => !is_on_gpu && self.path != PathKind::Nixl,
        }
    }
}

/// What a process other than the first is for.
#[derive(Serialize, Deserialize)]
enum Role {
    Reader(Job),
    Owner { job: Job, block_count: usize },
}

impl Role {
    fn spawn(&self) -> Result<Partner> {
        Partner::spawn(&serde_json::to_string(self)?)
    }
}

/// What a reader tells the first process.
#[derive(Serialize, Deserialize)]
enum Progress {
    Row(Row),
    Ended(Result<(), String>),
}

/// The options of `bench kv`.
#[derive(Debug, clap::Args)]
pub struct Kv {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    data: DeviceOption,
    #[command(flatten)]
    cases: Cases<Case>,
    /// Pull only by these paths [default: all that suit the device]
    #[arg(long, alias = "path", value_name = "PATH,...", value_delimiter = ',', ignore_case = true)]
    paths: Vec<PathKind>,
    /// The sizes of a pull, in blocks of 2 MiB [default: 8,64,256, or on a GPU 8,64,512]
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = parse_count::<1024>)]
    blocks: Vec<usize>,
    /// How many threads copy within host memory, or read over NIXL
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "1,4", value_parser = parse_count::<16>)]
    threads: Vec<usize>,
    /// How many pulls the case `many` makes at once
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = parse_count::<1024>)]
    leases: usize,
    /// How many requests wait in the case `waiting`, beside a tenth as many
    #[arg(long, value_name = "N", default_value_t = 1500, value_parser = parse_count::<30_000>)]
    waiting: usize,
    /// How many peers are idle in the case `peers`, beside a hundredth as many
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = parse_count::<10_000>)]
    peers: usize,
}

fn parse_count<const MAX: usize>(text: &str) -> Result<usize> {
    text.parse().ok().filter(|count| (1..=MAX).contains(count)).with_context(|| format!("write 1 to {MAX}"))
}

impl Kv {
    pub(crate) fn run(mut self) -> Result<()> {
        let cores = self.common.cores()?;
        if self.blocks.is_empty() {
            self.blocks = vec![8, 64, if self.data.device == Device::Cpu { 256 } else { 512 }];
        }
        self.blocks.sort_unstable();
        let Some((role, parent)) = ControlSocket::to_parent()? else { return self.lead(&cores) };
        match serde_json::from_str(&role)? {
            Role::Owner { job, block_count } => owner::serve(&parent, self.data.device, job, block_count, &cores),
            Role::Reader(job) => {
                let result = Run { options: &self, job, cores: &cores, parent: &parent }.measure();
                parent.send(&Progress::Ended(result.map_err(|error| format!("{error:#}"))))
            }
        }
    }

    fn smallest(&self) -> usize {
        self.blocks[0]
    }

    fn largest(&self) -> usize {
        self.blocks[self.blocks.len() - 1]
    }

    fn jobs(&self) -> Result<Vec<Job>> {
        let mut jobs = Vec::new();
        for case in self.cases.on(self.data.device)? {
            let has_threads =
                self.data.device == Device::Cpu && matches!(case, Case::Pull | Case::Many | Case::Overtake);
            let paths = if self.paths.is_empty() { PathKind::value_variants() } else { &self.paths };
            for &path in paths {
                let counts = if has_threads { &self.threads[..] } else { &[1] };
                jobs.extend(counts.iter().map(|&threads| Job { case, path, threads }));
            }
        }
        jobs.retain(|job| job.suits(self.data.device));
        let cases = self.cases.asked.iter().filter(|&&case| jobs.iter().all(|job| job.case != case));
        let paths = self.paths.iter().filter(|&&path| jobs.iter().all(|job| job.path != path));
        if let Some(name) = paths.map(|&path| name_of(path)).chain(cases.map(|&case| name_of(case))).next() {
            bail!(
                "{name} does not run on {} with these options; change --device, --cases or --paths",
                self.data.device
            );
        }
        ensure!(
            self.leases * self.smallest() <= MAX_BLOCKS_AT_ONCE || jobs.iter().all(|job| job.case != Case::Many),
            "the case many takes {MAX_BLOCKS_AT_ONCE} blocks in all at most; lower --leases or --blocks"
        );
        Ok(jobs)
    }

    fn lead(&self, cores: &[usize]) -> Result<()> {
        let mut jobs = self.jobs()?;
        let mut report = self.common.report()?;
        self.data.describe(&mut report)?;
        if jobs.iter().any(|job| job.path == PathKind::Nixl)
            && let Err(error) = spinlane::nixl_library()
        {
            ensure!(self.paths.is_empty(), error);
            report.skip("nixl", error)?;
            jobs.retain(|job| job.path != PathKind::Nixl);
        }
        let mut failed = Vec::new();
        for jobs in jobs.chunk_by(|a, b| a.case == b.case) {
            report.title(help_of(jobs[0].case))?;
            for &job in jobs {
                if report.has_cores(&job.name(), job.threads.max(2), cores)?
                    && let Err(error) = run_job(job, &mut report)
                {
                    report.note(format_args!("{} failed: {error:#}", job.name()))?;
                    failed.push(job.name());
                }
            }
        }
        failed.dedup();
        ensure!(failed.is_empty(), "these failed: {}", failed.join(", "));
        Ok(())
    }
}

fn run_job(job: Job, report: &mut Report) -> Result<()> {
    let reader = Role::Reader(job).spawn()?;
    loop {
        match reader.control_socket.recv()? {
            Progress::Row(row) => report.row(&row)?,
            Progress::Ended(result) => return result.map_err(|error| anyhow!(error)),
        }
    }
}

/// A job, in its reader's process.
struct Run<'a> {
    options: &'a Kv,
    job: Job,
    /// The reader's, and then that of the owner's worker. There are two at least.
    cores: &'a [usize],
    parent: &'a ControlSocket,
}

impl Run<'_> {
    fn measure(&self) -> Result<()> {
        match self.job.case {
            Case::Pull | Case::Busy => pulls::measure(self, 1, &self.options.blocks),
            Case::Many => pulls::measure(self, self.options.leases, &[self.options.smallest()]),
            Case::Overtake => overtake::measure(self),
            Case::Killed => killed::measure(self),
            Case::Waiting | Case::Peers => overhead::measure(self),
        }
    }

    fn report(&self, row: Row) -> Result<()> {
        self.parent.send(&Progress::Row(row))
    }
}
