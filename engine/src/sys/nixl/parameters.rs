//! Checking a backend's parameters, since NIXL says nothing of one that it ignores.

use super::ucx::{ENGINE_CONFIG, UcxSettings, is_ucx};
use crate::error::{Error, Result};

/// The UCX backend reads these too, though it does not list them.
const UNLISTED_BY_UCX: [&str; 5] =
    ["device_list", ENGINE_CONFIG, "num_threads", "split_batch_size", "ucx_num_device_channels"];
/// It lists this one, and never reads it.
const IGNORED_BY_UCX: &str = "ucx_devices";
/// The caller's parameters, and the environment, win over these.
const UCX_DEFAULTS: [(&str, &str); 6] = [
    // With segments of 8 KiB, large reads are four times slower.
    ("TCP_TX_SEG_SIZE", "256K"),
    ("TCP_RX_SEG_SIZE", "256K"),
    // Or else loading the metadata of a peer that is cut off blocks for minutes.
    ("TCP_CONN_NB", "y"),
    // A read over a cut link cannot be revoked. It ends when its socket does.
    ("TCP_USER_TIMEOUT", "10s"),
    ("TCP_KEEPIDLE", "2s"),
    ("TCP_KEEPINTVL", "1s"),
];

#[derive(Debug, Default)]
pub(super) struct Parameters {
    /// What the backend is given.
    pub(super) passed: Vec<(String, String)>,
    /// One for each parameter that does nothing, or may not.
    pub(super) warnings: Vec<String>,
}

impl Parameters {
    /// `listed` gives the names that the backend lists. For UCX, a name such as `UCX_NET_DEVICES` does for
    /// one agent what that variable does for the process, and `in_effect` says what UCX will make of them.
    pub(super) fn check(
        backend: &str,
        given: &[(String, String)],
        in_effect: &UcxSettings,
        listed: impl Fn() -> Vec<String>,
    ) -> Result<Self> {
        let (mut checked, is_ucx) = (Self::default(), is_ucx(backend));
        let defaults = UCX_DEFAULTS.iter().filter(|(name, _)| is_ucx && in_effect.get(name).is_none());
        let mut settings: Vec<_> = defaults.map(|(name, value)| format!("{name}={value}")).collect();
        let known = std::cell::LazyCell::new(|| {
            let mut names = listed();
            names.extend(UNLISTED_BY_UCX.iter().filter(|_| is_ucx).map(|&name| name.into()));
            names.sort();
            names
        });
        for (name, value) in given {
            if is_ucx && name.eq_ignore_ascii_case(ENGINE_CONFIG) {
                settings.push(value.clone());
            } else if let Some(setting) = name.strip_prefix("UCX_").filter(|_| is_ucx && !has_own_name(name)) {
                settings.push(checked.ucx_setting(setting, value, in_effect)?);
            } else {
                checked.add(backend, name, value, &known)?;
            }
        }
        if !settings.is_empty() {
            checked.passed.push((ENGINE_CONFIG.into(), settings.join(",")));
        }
        Ok(checked)
    }

    fn ucx_setting(&mut self, name: &str, value: &str, in_effect: &UcxSettings) -> Result<String> {
        if value.contains(',') {
            let text =
                format!("NIXL cannot pass UCX a value with a comma; set \"UCX_{name}\" in the environment instead");
            return Err(Error::invalid(text));
        }
        // The relay sets some of the defaults' names itself, and the environment is meant to win over those.
        let is_default = UCX_DEFAULTS.iter().any(|(default, _)| *default == name);
        if let Some(winner) = in_effect.get(name).filter(|&winner| winner != value.trim() && !is_default) {
            self.warnings
                .push(format!("the NIXL parameter UCX_{name}={value:?} does nothing: it is overridden by {winner:?}"));
        }
        Ok(format!("{name}={value}"))
    }

    /// Backends read more parameters than they list, so only a misspelling of a known one is refused.
    fn add(&mut self, backend: &str, name: &str, value: &str, known: &[String]) -> Result<()> {
        if let Some(name) = known.iter().find(|known| known.eq_ignore_ascii_case(name)) {
            if is_ucx(backend) && name == IGNORED_BY_UCX {
                self.warnings
                    .push(format!("NIXL ignores its parameter {name}, which confines nothing; set UCX_NET_DEVICES"));
            }
            self.passed.push((name.clone(), value.into()));
            return Ok(());
        }
        let others = if is_ucx(backend) { ", and UCX's variables, such as UCX_NET_DEVICES" } else { "" };
        let names = format!("{}{others}", known.join(", "));
        let is_close = |part: &str| strsim::osa_distance(part, &name.to_ascii_lowercase()) <= 1;
        if known.iter().any(|known| is_close(known) || known.split('_').any(is_close)) {
            return Err(Error::invalid(format!("NIXL's {backend} backend has no parameter {name:?}; it has: {names}")));
        }
        self.warnings
            .push(format!("NIXL's {backend} backend may ignore the parameter {name:?}; it is known to read: {names}"));
        self.passed.push((name.into(), value.into()));
        Ok(())
    }
}

/// Whether a name that starts as UCX's variables do is one of the backend's own, in capitals.
fn has_own_name(name: &str) -> bool {
    [IGNORED_BY_UCX, "ucx_error_handling_mode", "ucx_num_device_channels"]
        .iter()
        .any(|own| own.eq_ignore_ascii_case(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(backend: &str, name: &str, value: &str) -> Result<Parameters> {
        let given = [(name.to_owned(), value.to_owned())];
        let in_effect = UcxSettings::with_environment(&given, [("UCX_TLS".into(), "tcp".into())]);
        Parameters::check(backend, &given, &in_effect, || vec!["num_workers".into(), "ucx_devices".into()])
    }

    #[test]
    fn a_parameter_that_does_nothing_gets_a_warning() {
        for (backend, name, cause) in [
            ("UCX", "ucx_devices", "UCX_NET_DEVICES"),
            ("UCX", "UCX_DEVICES", "UCX_NET_DEVICES"),
            ("UCX", "UCX_TLS", "overridden by \"tcp\""),
            ("UCX", "device_proxy", "may ignore"),
            ("LIBFABRIC", "UCX_TLS", "may ignore"),
        ] {
            let warnings = check(backend, name, "rc").unwrap().warnings;
            assert!(warnings.len() == 1 && warnings[0].contains(cause), "{name}: {warnings:?}");
        }
    }

    #[test]
    fn a_real_parameter_passes_whether_or_not_it_is_listed() {
        for name in ["num_workers", "NUM_THREADS", "split_batch_size"] {
            let Parameters { passed, warnings } = check("UCX", name, "2").unwrap();
            assert_eq!((&passed[0], warnings.len()), (&(name.to_lowercase(), "2".into()), 0));
        }
        assert_eq!(
            check("LIBFABRIC", "striping_threshold", "9").unwrap().passed,
            [("striping_threshold".into(), "9".into())]
        );
        assert!(check("UCX", "UCX_TLS", "tcp").unwrap().warnings.is_empty());
        assert!(check("UCX", "num_worker", "2").unwrap_err().to_string().contains("num_workers"));
    }
}
