//! What is checked, and what can come of it.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use spinlane::{ErrorKind, Path};

use super::memory::LARGE_BYTES;
use super::profile::Profile;

const SMALL_BYTES: usize = 64;
pub(super) const ECHO_BYTES: usize = 1 << 20;

/// Why there is no result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Halt {
    Skipped(String),
    Failed(String),
}

pub(super) type Outcome<T = Timing> = Result<T, Halt>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Timing {
    /// As the completion gave it.
    pub(super) path: String,
    /// That of the quickest round, since the first ones map memory and make connections.
    pub(super) time: Duration,
}

impl Halt {
    pub(super) fn failed(error: impl Into<anyhow::Error>) -> Self {
        Self::Failed(format!("{:#}", error.into()))
    }

    /// For opening something that a machine or a build may lack. An error of a transfer is never a reason to skip.
    pub(super) fn of_opening(error: spinlane::Error) -> Self {
        if error.kind() == ErrorKind::Unavailable { Self::Skipped(error.to_string()) } else { Self::failed(error) }
    }

    pub(super) fn at_other_side(self) -> Self {
        match self {
            Self::Skipped(reason) => Self::Skipped(format!("the other side: {reason}")),
            Self::Failed(reason) => Self::Failed(format!("the other side: {reason}")),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Transport {
    Shm,
    Nixl,
    Tcp,
    Rdma,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    Channel,
    Ticket,
    Lease,
    Rpc,
}

/// One row of the table. Both sides insist on its path.
#[derive(Clone, Copy)]
pub(super) struct Case {
    pub(super) form: Form,
    pub(super) len: usize,
    pub(super) path: Path,
    /// Whether its memory is a memfd or of CUDA's virtual memory, and not from `malloc` or `cudaMalloc`.
    pub(super) is_shareable: bool,
}

/// The cases of one transport and one kind of memory.
pub(super) struct Group {
    pub(super) transport: Transport,
    /// A side that has no GPU then uses host memory.
    pub(super) on_gpu: bool,
    pub(super) cases: &'static [Case],
}

pub(super) const fn large(form: Form, path: Path) -> Case {
    Case { form, len: if matches!(form, Form::Rpc) { ECHO_BYTES } else { LARGE_BYTES }, path, is_shareable: false }
}

const fn small(form: Form, path: Path) -> Case {
    Case { len: SMALL_BYTES, ..large(form, path) }
}

const fn shareable(form: Form, path: Path) -> Case {
    Case { is_shareable: true, ..large(form, path) }
}

/// A failed read can break a link over NIXL, which ends the check. So those come last, and GPUDirect last of all.
pub(super) const GROUPS: &[Group] = {
    use Form::{Channel, Lease, Rpc, Ticket};
    use Path::{DeviceSlot, Direct, HostSlot, InPlace, Inline, Nixl, NixlStaged, RpcRdma, RpcRdmaStaged, RpcTcp};
    &[
        Group {
            transport: Transport::Shm,
            on_gpu: false,
            cases: &[
                small(Channel, Inline),
                large(Channel, HostSlot),
                shareable(Channel, InPlace),
                large(Ticket, HostSlot),
                large(Lease, HostSlot),
                shareable(Lease, Direct),
                small(Rpc, HostSlot),
                large(Rpc, HostSlot),
            ],
        },
        Group {
            transport: Transport::Shm,
            on_gpu: true,
            cases: &[
                small(Channel, HostSlot),
                large(Channel, HostSlot),
                large(Channel, DeviceSlot),
                shareable(Channel, InPlace),
                large(Ticket, HostSlot),
                large(Ticket, DeviceSlot),
                large(Lease, HostSlot),
                large(Lease, DeviceSlot),
                large(Lease, Direct),
                shareable(Lease, Direct),
                large(Rpc, HostSlot),
            ],
        },
        Group { transport: Transport::Tcp, on_gpu: false, cases: &[small(Rpc, RpcTcp), large(Rpc, RpcTcp)] },
        Group { transport: Transport::Tcp, on_gpu: true, cases: &[large(Rpc, RpcTcp)] },
        Group {
            transport: Transport::Rdma,
            on_gpu: false,
            cases: &[small(Rpc, RpcRdma), large(Rpc, RpcRdma), large(Rpc, RpcRdmaStaged)],
        },
        Group { transport: Transport::Rdma, on_gpu: true, cases: &[large(Rpc, RpcRdmaStaged)] },
        Group {
            transport: Transport::Nixl,
            on_gpu: false,
            cases: &[
                small(Channel, Inline),
                large(Channel, NixlStaged),
                large(Ticket, NixlStaged),
                large(Lease, NixlStaged),
                large(Channel, Nixl),
                large(Ticket, Nixl),
                large(Lease, Nixl),
            ],
        },
        Group {
            transport: Transport::Nixl,
            on_gpu: true,
            cases: &[
                large(Channel, NixlStaged),
                large(Ticket, NixlStaged),
                large(Lease, NixlStaged),
                large(Channel, Nixl),
                large(Ticket, Nixl),
                large(Lease, Nixl),
                shareable(Lease, Nixl),
            ],
        },
    ]
};

impl Case {
    pub(super) fn rounds(self) -> usize {
        if self.len == SMALL_BYTES { 20 } else { 3 }
    }

    /// Why GPU memory cannot take the path from `sender` to `reader`. Both sides come to the same answer.
    pub(super) fn gpu_obstacle(self, sender: &Profile, reader: &Profile) -> Option<String> {
        match (self.path, sender.gpu.zip(reader.gpu)) {
            (Path::Nixl, _) => {
                let obstacle = sender.gpu_direct_obstacle.as_ref().or(reader.gpu_direct_obstacle.as_ref());
                obstacle.map(|obstacle| format!("no GPUDirect RDMA: {obstacle}"))
            }
            (Path::DeviceSlot | Path::InPlace | Path::Direct, None) => Some("a side has no GPU".into()),
            (Path::DeviceSlot | Path::InPlace | Path::Direct, Some((gpu, _))) => (!reader.readable_gpus.contains(&gpu))
                .then(|| "the reader has no peer access to the sender's GPU, or does not see it".into()),
            _ => None,
        }
    }
}
