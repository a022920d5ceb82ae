//! The machine's RDMA addresses, as sysfs lists them, and the choice of one.

use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::error::{Error, ErrorKind, Result};

/// An entry in the GID table of an RDMA device's port.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RdmaGid {
    /// Such as `mlx5_0`.
    pub device: String,
    /// The device's port, from 1.
    pub port: u8,
    /// Its place in the port's table.
    pub index: u8,
    /// The address that it holds. An IPv4-mapped GID is shown as IPv4.
    pub address: IpAddr,
    /// Whether it is of type RoCE v2, the only one that ofl uses.
    pub is_roce_v2: bool,
    /// The port's link layer, as sysfs names it: `Ethernet`, `InfiniBand` or `Unknown`.
    link_type: String,
}

/// Lists the GIDs of every RDMA device, in order. It needs neither libibverbs nor the feature `rdma`.
pub fn rdma_gids() -> Vec<RdmaGid> {
    list_gids().unwrap_or_default()
}

/// It fails only for want of descriptors or memory, which must not pass for a machine without a device.
pub(super) fn list_gids() -> io::Result<Vec<RdmaGid>> {
    list_gids_under(Path::new("/sys/class/infiniband"))
}

fn list_gids_under(root: &Path) -> io::Result<Vec<RdmaGid>> {
    let mut gids = Vec::new();
    for (device, folder) in entries::<String>(root)? {
        for (port, folder) in entries(&folder.join("ports"))? {
            let link_type = read(&folder.join("link_layer"))?;
            for (index, file) in entries::<u8>(&folder.join("gids"))? {
                // An unused entry is zero, or has only the link-local prefix.
                let address = read(&file)?.parse::<Ipv6Addr>().ok().filter(|gid| gid.to_bits() as u64 != 0);
                let Some(address) = address.map(|address| address.to_canonical()) else { continue };
                let is_roce_v2 = read(&folder.join(format!("gid_attrs/types/{index}")))? == "RoCE v2";
                gids.push(RdmaGid {
                    device: device.clone(),
                    port,
                    index,
                    address,
                    is_roce_v2,
                    link_type: link_type.clone(),
                });
            }
        }
    }
    Ok(gids)
}

/// Much of sysfs is missing or unreadable on a healthy machine, so only a shortage is an error.
fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(cause) if matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)) => Err(cause),
        result => Ok(result.ok()),
    }
}

fn read(file: &Path) -> io::Result<String> {
    Ok(unless_absent(fs::read_to_string(file))?.unwrap_or_default().trim().into())
}

/// The entries of a folder whose names parse, in their order.
fn entries<Name: std::str::FromStr + Ord>(folder: &Path) -> io::Result<Vec<(Name, PathBuf)>> {
    let named = |entry: fs::DirEntry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path()));
    let mut entries: Vec<_> =
        unless_absent(fs::read_dir(folder))?.into_iter().flatten().flatten().filter_map(named).collect();
    entries.sort();
    Ok(entries)
}

/// A URL's options for RDMA. The local address decides the GID, and the first three must agree with it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct RdmaOptions {
    pub(crate) device: Option<String>,
    pub(crate) port: Option<u8>,
    pub(crate) index: Option<u8>,
    /// The IP header's DSCP and ECN bits, by which switches put packets into a lossless queue.
    pub(crate) traffic_class: u8,
    /// The Ethernet priority, where the link has a VLAN.
    pub(crate) service_level: u8,
}

impl RdmaOptions {
    #[cfg_attr(not(any(test, feature = "rdma")), expect(dead_code, reason = "no device is opened"))]
    pub(super) fn choose<'a>(&self, gids: &'a [RdmaGid], local: IpAddr) -> Result<&'a RdmaGid> {
        let unavailable = |text: String| Error::new(ErrorKind::Unavailable, text);
        if gids.is_empty() {
            return Err(unavailable("this machine has no RDMA device; see `spinlane doctor`, or use o1tcp://".into()));
        }
        let mut holders = gids.iter().filter(|gid| gid.is_roce_v2 && gid.address == local).peekable();
        let Some(&first) = holders.peek() else { return Err(unavailable(explain_no_holder(gids, local))) };
        let agrees = |gid: &&RdmaGid| {
            self.device.as_ref().is_none_or(|device| *device == gid.device)
                && self.port.is_none_or(|port| port == gid.port)
                && self.index.is_none_or(|index| index == gid.index)
        };
        holders.find(agrees).ok_or_else(|| {
            let RdmaGid { device, port, index, .. } = first;
            Error::invalid(format!(
                "{local} is GID {index} of {device} port {port}, which the given device, port or index contradicts"
            ))
        })
    }
}

/// Only an Ethernet port has RoCE GIDs, so no choice of address helps on any other.
fn explain_no_holder(gids: &[RdmaGid], local: IpAddr) -> String {
    let has_roce_v2 = gids.iter().any(|gid| gid.is_roce_v2);
    let cure = match has_roce_v2 {
        true => "bind to an address of the RDMA link, which `spinlane doctor` lists",
        false => "use o1tcp://, or see `spinlane doctor`",
    };
    match gids.iter().find(|gid| !gid.is_roce_v2 && gid.link_type != "Ethernet") {
        Some(RdmaGid { device, link_type, .. }) => {
            format!(
                "no RoCE v2 GID holds {local}: {device} has the link type {link_type}, and o1rdma needs Ethernet; {cure}"
            )
        }
        None if has_roce_v2 => format!("no RoCE v2 GID holds {local}; {cure}"),
        None => format!("no RoCE v2 GID holds {local}: {} has no GID of that type; {cure}", gids[0].device),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_address_chooses_and_the_rest_must_agree() {
        let local = IpAddr::from([192, 0, 2, 1]);
        let gid = |device: &str, index, address, is_roce_v2| RdmaGid {
            device: device.into(),
            port: 1,
            index,
            address,
            is_roce_v2,
            link_type: "Ethernet".into(),
        };
        let other = IpAddr::from([192, 0, 2, 9]);
        let gids = [gid("a", 3, other, true), gid("b", 2, local, false), gid("b", 3, local, true)];
        let choose = |selection: RdmaOptions, local| selection.choose(&gids, local).map_err(|error| error.kind());
        let any = RdmaOptions::default;
        assert_eq!(choose(any(), local), Ok(&gids[2]));
        assert_eq!(
            choose(RdmaOptions { device: Some("b".into()), port: Some(1), index: Some(3), ..any() }, local),
            Ok(&gids[2])
        );
        for wrong in [
            RdmaOptions { device: Some("a".into()), ..any() },
            RdmaOptions { port: Some(2), ..any() },
            RdmaOptions { index: Some(2), ..any() },
        ] {
            assert_eq!(choose(wrong, local), Err(ErrorKind::InvalidArgument));
        }
        assert_eq!(choose(any(), IpAddr::from([127, 0, 0, 1])), Err(ErrorKind::Unavailable));
    }

    #[test]
    fn a_port_that_cannot_do_roce_is_named_by_its_link_type() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        let refusal_with = |device: &str, link_type, gid, kind| {
            for (file, text) in
                [("link_layer", link_type), ("gids/0", gid), ("gids/1", "fe80::"), ("gid_attrs/types/0", kind)]
            {
                let path = root.join(device).join("ports/1").join(file);
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, format!("{text}\n")).unwrap();
            }
            RdmaOptions::default()
                .choose(&list_gids_under(root).unwrap(), [192, 0, 2, 1].into())
                .unwrap_err()
                .to_string()
        };
        let iwarp = refusal_with("cxgb4_0", "Ethernet", "7:4300:1::1", "IB/RoCE v1");
        let infiniband = refusal_with("mlx5_0", "InfiniBand", "fe80::2:c903:1:1", "IB/RoCE v1");
        let mixed = refusal_with("mlx5_1", "Ethernet", "::ffff:192.0.2.9", "RoCE v2");
        assert!(iwarp.contains("cxgb4_0 has no GID of that type; use o1tcp://"), "{iwarp}");
        assert!(
            infiniband.contains("mlx5_0 has the link type InfiniBand") && !infiniband.contains("bind"),
            "{infiniband}"
        );
        assert!(mixed.contains("InfiniBand") && mixed.contains("bind to an address"), "{mixed}");
    }
}
