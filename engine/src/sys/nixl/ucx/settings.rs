//! The settings that UCX will use for one agent, as far as they come from its parameters or the environment.

use std::collections::BTreeMap;

/// The backend's parameter that holds UCX's own settings, as `NAME=value,NAME=value`.
pub(in crate::sys::nixl) const ENGINE_CONFIG: &str = "engine_config";

pub(in crate::sys::nixl) fn is_ucx(backend: &str) -> bool {
    backend.trim().eq_ignore_ascii_case("UCX")
}

/// By name, without the `UCX_` in front. The default has none, which rules nothing out.
#[derive(Debug, Default)]
pub(in crate::sys::nixl) struct UcxSettings(BTreeMap<String, String>);

impl UcxSettings {
    pub(in crate::sys::nixl) fn new(parameters: &[(String, String)]) -> Self {
        let as_text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        };
        Self::with_environment(parameters, std::env::vars_os().filter_map(as_text))
    }

    /// The environment wins over the parameters, but for `device_list`.
    pub(in crate::sys::nixl) fn with_environment(
        parameters: &[(String, String)],
        environment: impl IntoIterator<Item = (String, String)>,
    ) -> Self {
        let mut settings = BTreeMap::new();
        for (name, value) in parameters.iter().cloned().chain(environment) {
            if name.eq_ignore_ascii_case(ENGINE_CONFIG) {
                let pairs = value.split(',').filter_map(|setting| setting.split_once('='));
                settings.extend(pairs.map(|(name, value)| (name.into(), value.into())));
            } else if let Some(name) = name.strip_prefix("UCX_") {
                settings.insert(name.into(), value);
            }
        }
        if let Some((_, devices)) = parameters.iter().rfind(|(name, _)| name.eq_ignore_ascii_case("device_list")) {
            let first_ports: Vec<_> = devices.split(',').map(|device| format!("{}:1", device.trim())).collect();
            settings.insert("NET_DEVICES".into(), first_ports.join(","));
        }
        Self(settings)
    }

    pub(in crate::sys::nixl) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim())
    }

    pub(in crate::sys::nixl) fn is_off(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| ["n", "no", "off", "0"].iter().any(|off| value.eq_ignore_ascii_case(off)))
    }

    /// Whether a list such as `TLS` admits something. A list that starts with `^` names what it rules out.
    fn admits(&self, list: &str, is_meant: impl Fn(&str) -> bool) -> bool {
        let Some(names) = self.get(list).filter(|names| !names.eq_ignore_ascii_case("all")) else { return true };
        names.trim_start_matches('^').split(',').any(|name| is_meant(name.trim())) != names.starts_with('^')
    }

    /// Whether `TLS` admits the transport that goes by these names.
    pub(in crate::sys::nixl) fn allows_transport(&self, aliases: &[&str]) -> bool {
        self.admits("TLS", |name| aliases.contains(&name.trim_start_matches('\\')))
    }

    /// Whether `NET_DEVICES` admits a port of an RDMA device. A name with a range in it is taken to
    /// mean every device that starts as it does.
    pub(in crate::sys::nixl) fn allows_port(&self, device: &str, port: &str) -> bool {
        self.admits("NET_DEVICES", |name| match name.split_once('[') {
            Some((start, _)) => device.starts_with(start),
            None => name == device || name.split_once(':') == Some((device, port)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(parameters: &[(&str, &str)], environment: &[(&str, &str)]) -> UcxSettings {
        let owned = |pairs: &[(&str, &str)]| pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let (parameters, environment): (Vec<_>, Vec<_>) = (owned(parameters), owned(environment));
        UcxSettings::with_environment(&parameters, environment)
    }

    #[test]
    fn the_environment_wins_over_all_but_the_device_list() {
        let environment = [("UCX_NET_DEVICES", "eth0"), ("TLS", "rc")];
        let given = settings(&[("engine_config", "TLS=tcp,NET_DEVICES=lo"), ("UCX_MODULES", "^efa")], &environment);
        assert_eq!(["TLS", "NET_DEVICES", "MODULES"].map(|name| given.get(name)), ["tcp", "eth0", "^efa"].map(Some));
        assert_eq!(settings(&[("device_list", "a, b")], &environment).get("NET_DEVICES"), Some("a:1,b:1"));
    }

    #[test]
    fn lists_admit_or_rule_out() {
        for (list, admits) in [("all", true), ("rc,tcp", true), ("rc", false), ("^tcp", false), ("^rc,sm", true)] {
            assert_eq!(settings(&[], &[("UCX_TLS", list)]).allows_transport(&["tcp"]), admits, "{list}");
        }
        for (list, admits) in [("mlx5_1:1", true), ("mlx5_1:2", false), ("mlx5_10:1", false), ("^mlx5_[0-3]:1", false)]
        {
            assert_eq!(settings(&[], &[("UCX_NET_DEVICES", list)]).allows_port("mlx5_1", "1"), admits, "{list}");
        }
    }
}
