//! What to tell peers when a listener is bound to every address.
//!
//! The host's name will not do: a container's resolves nowhere else. The answer comes from the kernel's
//! tables of interfaces and routes, so finding it sends no packet and waits for nothing.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::error::{Error, Result};
use crate::sys::tcp::TcpListener;

/// An address of an interface that is up.
struct InterfaceAddress {
    ip: IpAddr,
    has_default_route: bool,
}

/// The address that `listener` is bound to or, for `0.0.0.0` and `[::]`, the likeliest one of this host.
pub(crate) fn reachable_ip(listener: &TcpListener) -> Result<IpAddr> {
    let bound = listener.address().ip();
    if !bound.is_unspecified() {
        return Ok(bound);
    }
    let table = |name| std::fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap_or_default();
    let (ipv4_routes, ipv6_routes) = (table("route"), table("ipv6_route"));
    let (ipv4_device, ipv6_device) = (default_ipv4_device(&ipv4_routes), default_ipv6_device(&ipv6_routes));
    let interfaces = if_addrs::get_if_addrs().map_err(|cause| Error::system("list this host's addresses", cause))?;
    let candidates = interfaces.iter().filter(|interface| interface.is_oper_up()).map(|interface| {
        let default_device = if interface.ip().is_ipv4() { ipv4_device } else { ipv6_device };
        InterfaceAddress { ip: interface.ip(), has_default_route: default_device == Some(&interface.name) }
    });
    Ok(choose(candidates, bound.is_ipv6(), listener.accepts_ipv4()))
}

/// Whether a connection to `ip` would stay on this host.
pub(crate) fn is_this_host(ip: IpAddr) -> bool {
    let ip = ip.to_canonical();
    ip.is_loopback()
        || ip.is_unspecified()
        || if_addrs::get_if_addrs().is_ok_and(|all| all.iter().any(|own| own.ip() == ip))
}

/// Prefers the interface of the default route, which passes over container bridges, and then the
/// listener's own family. A host with no network has only its loopback address to give.
fn choose(candidates: impl Iterator<Item = InterfaceAddress>, is_ipv6: bool, accepts_ipv4: bool) -> IpAddr {
    let is_usable = |candidate: &InterfaceAddress| match candidate.ip {
        IpAddr::V4(ip) => accepts_ipv4 && !ip.is_loopback() && !ip.is_link_local(),
        IpAddr::V6(ip) => is_ipv6 && !ip.is_loopback() && !ip.is_unicast_link_local(),
    };
    let rank = |candidate: &InterfaceAddress| (!candidate.has_default_route, candidate.ip.is_ipv6() != is_ipv6);
    let loopback = if accepts_ipv4 { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
    candidates.filter(is_usable).min_by_key(rank).map_or(loopback, |best| best.ip)
}

/// The columns are the device, destination, gateway, flags, two counts, metric and mask.
fn default_ipv4_device(routes: &str) -> Option<&str> {
    cheapest_device(routes, |columns| match *columns {
        [device, "00000000", _, _, _, _, metric, "00000000", ..] => Some((metric.parse().ok()?, device)),
        _ => None,
    })
}

/// The columns are the destination and its prefix length, the source and its own, the gateway, metric,
/// two counts, flags and device.
fn default_ipv6_device(routes: &str) -> Option<&str> {
    cheapest_device(routes, |columns| match *columns {
        [_, "00", _, _, _, metric, _, _, _, device] => Some((u32::from_str_radix(metric, 16).ok()?, device)),
        _ => None,
    })
}

/// `default_route` gives the metric and the device of a line that is a default route. Routes that only
/// refuse packets have the device `lo` or `*`.
fn cheapest_device<'a>(routes: &'a str, default_route: fn(&[&'a str]) -> Option<(u32, &'a str)>) -> Option<&'a str> {
    let defaults = routes.lines().filter_map(|line| default_route(&line.split_whitespace().collect::<Vec<_>>()));
    defaults.filter(|(_, device)| !matches!(*device, "lo" | "*")).min().map(|(_, device)| device)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_cheapest_default_route() {
        let ipv4 = "Iface Destination Gateway Flags RefCnt Use Metric Mask MTU Window IRTT\n\
                    docker0 000011AC 00000000 0001 0 0 0 0000FFFF 0 0 0\n\
                    tun0 00000000 01000A0A 0003 0 0 0 00000080 0 0 0\n\
                    eth0 00000000 010200C0 0003 0 0 600 00000000 0 0 0\n\
                    eth1 00000000 016433C6 0003 0 0 90 00000000 0 0 0\n";
        assert_eq!((default_ipv4_device(ipv4), default_ipv4_device("")), (Some("eth1"), None));
        let route =
            |prefix, metric, device| format!("{0:032} {prefix} {0:032} 00 {0:032} {metric} 1 0 3 {device}\n", 0);
        let refusal = route("00", "ffffffff", "lo");
        let ipv6 = route("40", "00000100", "eth0") + &route("00", "00000400", "eth1") + &refusal;
        assert_eq!((default_ipv6_device(&ipv6), default_ipv6_device(&refusal)), (Some("eth1"), None));
    }

    #[test]
    fn chooses_an_address_that_the_listener_accepts_at() {
        let chosen = |addresses: &[(&str, bool)], is_ipv6, accepts_ipv4| {
            let candidate =
                |&(ip, has_default_route): &(&str, _)| InterfaceAddress { ip: ip.parse().unwrap(), has_default_route };
            choose(addresses.iter().map(candidate), is_ipv6, accepts_ipv4).to_string()
        };
        let host = [
            ("127.0.0.1", false),
            ("169.254.0.1", true),
            ("fe80::1", true),
            ("172.17.0.1", false),
            ("2001:db8::1", false),
            ("192.0.2.1", true),
        ];
        assert_eq!(chosen(&host, false, true), "192.0.2.1");
        assert_eq!(chosen(&host, true, true), "192.0.2.1");
        assert_eq!(chosen(&host, true, false), "2001:db8::1");
        assert_eq!(chosen(&host[..5], false, true), "172.17.0.1");
        assert_eq!(chosen(&host[..5], true, true), "2001:db8::1");
        assert_eq!(chosen(&host[..3], false, true), "127.0.0.1");
        assert_eq!(chosen(&host[..3], true, false), "::1");
    }
}
