//! Whether NIXL will have a NIC reach GPU memory by itself. Where it will not, it still moves that
//! memory, but many times slower than staging does.

use std::fs;
use std::path::{Path, PathBuf};

use super::ucx::{UcxSettings, is_ucx};
use crate::sys::cuda::Abilities;

/// UCX's transports that have one-sided reads, each by all its names.
const RDMA_TRANSPORTS: [&[&str]; 4] = [
    &["rc_verbs", "rc_v", "rc", "ib"],
    &["rc_mlx5", "rc_x", "rc", "ib"],
    &["dc_mlx5", "dc_x", "dc", "ib"],
    &["srd", "ib"],
];

/// What rules GPUDirect RDMA out for an agent with this GPU, backend and parameters, if anything does.
pub(crate) fn gpu_direct_obstacle(
    gpu: Abilities,
    backend: &str,
    parameters: &[(String, String)],
) -> Option<&'static str> {
    let settings = if is_ucx(backend) { UcxSettings::new(parameters) } else { UcxSettings::default() };
    obstacle_under(Path::new("/"), gpu, &settings)
}

/// Whether nothing does. Without a GPU, that is whether the agent reads a peer's GPU memory by RDMA.
pub(crate) fn has_gpu_direct(gpu: Option<Abilities>, backend: &str, parameters: &[(String, String)]) -> bool {
    let able = Abilities { gpu_direct: true, gpu_direct_with_vmm: true, dma_buf: true, ..Abilities::default() };
    gpu_direct_obstacle(gpu.unwrap_or(able), backend, parameters).is_none()
}

fn obstacle_under(root: &Path, gpu: Abilities, settings: &UcxSettings) -> Option<&'static str> {
    let has_node = entries(root.join("dev/infiniband")).any(|(name, _)| name.starts_with("uverbs"));
    // Soft-RoCE and Soft-iWARP have no bus device behind them, and copy with the CPU.
    let nics: Vec<_> =
        entries(root.join("sys/class/infiniband")).filter(|(_, nic)| nic.join("device").exists()).collect();
    let mut active_ports = Vec::new();
    for (device, nic) in &nics {
        let is_active =
            |port: &Path| fs::read_to_string(port.join("state")).is_ok_and(|state| state.contains("ACTIVE"));
        active_ports
            .extend(entries(nic.join("ports")).filter(|(_, path)| is_active(path)).map(|(port, _)| (device, port)));
    }
    let has_peer_memory = ["nvidia_peermem", "nv_peer_mem", "efa_nv_peermem"]
        .iter()
        .any(|name| root.join("sys/module").join(name).exists());
    let needs = [
        (!nics.is_empty() && has_node, "there is no RDMA adapter"),
        (!active_ports.is_empty(), "no RDMA port is active"),
        (gpu.gpu_direct && gpu.gpu_direct_with_vmm, "the GPU does not support it"),
        (has_peer_memory || gpu.dma_buf, "the NVIDIA driver has neither nvidia_peermem nor dma-buf"),
        (
            active_ports.iter().any(|(device, port)| settings.allows_port(device, port)),
            "UCX_NET_DEVICES names no active RDMA port",
        ),
        (RDMA_TRANSPORTS.iter().any(|names| settings.allows_transport(names)), "UCX_TLS allows no RDMA transport"),
        (settings.allows_transport(&["cuda_copy", "cuda"]), "UCX_TLS does not allow cuda_copy"),
        (!settings.is_off("IB_GPU_DIRECT_RDMA"), "UCX_IB_GPU_DIRECT_RDMA is off"),
    ];
    needs.into_iter().find(|(is_met, _)| !is_met).map(|(_, obstacle)| obstacle)
}

/// The names and paths in a folder, and none if it cannot be read.
fn entries(folder: PathBuf) -> impl Iterator<Item = (String, PathBuf)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpu_direct_needs_an_active_port_that_ucx_may_use_and_a_driver_that_shares_memory() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        let able = Abilities { gpu_direct: true, gpu_direct_with_vmm: true, dma_buf: true, ..Abilities::default() };
        let obstacle = |gpu, name: &str, value: &str| {
            obstacle_under(root, gpu, &UcxSettings::with_environment(&[(name.into(), value.into())], []))
                .unwrap_or("none")
        };
        let after = |path: &str, text: &str| {
            fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            fs::write(root.join(path), text).unwrap();
            obstacle(able, "", "")
        };
        assert!(after("dev/infiniband/uverbs0", "").contains("no RDMA adapter"));
        assert!(after("sys/class/infiniband/rxe0/ports/1/state", "4: ACTIVE").contains("no RDMA adapter"));
        assert!(after("sys/class/infiniband/mlx5_0/device/vendor", "").contains("is active"));
        assert!(after("sys/class/infiniband/mlx5_0/ports/1/state", "1: DOWN").contains("is active"));
        assert_eq!(after("sys/class/infiniband/mlx5_0/ports/2/state", "4: ACTIVE"), "none");

        for (name, ruling_out, allowing) in [
            ("UCX_NET_DEVICES", "eth0", "eth0,mlx5_0:2"),
            ("UCX_NET_DEVICES", "mlx5_0:1", "^mlx5_0:1"),
            ("UCX_TLS", "tcp,cuda_copy", "rc,cuda"),
            ("UCX_TLS", "^ib", "^dc"),
            ("UCX_TLS", "rc", "all"),
            ("UCX_IB_GPU_DIRECT_RDMA", "no", "try"),
        ] {
            assert!(obstacle(able, name, ruling_out).contains(name), "{name}={ruling_out}");
            assert_eq!(obstacle(able, name, allowing), "none", "{name}={allowing}");
        }

        assert!(obstacle(Abilities { gpu_direct_with_vmm: false, ..able }, "", "").contains("the GPU"));
        let closed_driver = Abilities { dma_buf: false, ..able };
        assert!(obstacle(closed_driver, "", "").contains("nvidia_peermem"));
        after("sys/module/nvidia_peermem/version", "");
        assert_eq!(obstacle(closed_driver, "", ""), "none");
    }
}
