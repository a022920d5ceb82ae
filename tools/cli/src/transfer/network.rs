//! The options of a transfer over NIXL.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use spinlane::{EndpointConfig, NixlConfig};

use crate::commands::parse_seconds;

/// There is no option for the token itself, since any user can read a command line.
pub const TOKEN_VARIABLE: &str = "SPINLANE_TOKEN";

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Over nixl:// and auto://")]
pub struct Network {
    /// A file with a secret that both sides must know [default: the variable SPINLANE_TOKEN, or none]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// How long the peer may be silent before it counts as gone [default: 5]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, allow_hyphen_values = true)]
    pub peer_timeout: Option<Duration>,
    /// The NIXL backend [default: UCX]
    #[arg(long, value_name = "NAME")]
    pub backend: Option<String>,
    /// A parameter of the backend, such as UCX_NET_DEVICES=eth0; it may be repeated
    #[arg(long = "parameter", value_name = "NAME=VALUE", value_parser = parse_parameter)]
    parameters: Vec<(String, String)>,
}

/// Whether `address` is on a network. The engine judges the rest of it.
pub fn is_network(address: &str) -> bool {
    let scheme = address.trim().split_once("://").unwrap_or_default().0;
    ["nixl", "auto"].iter().any(|known| scheme.eq_ignore_ascii_case(known))
}

impl Network {
    /// Gives an endpoint what it needs to listen at `address`, or to connect there.
    pub fn configure(&self, config: EndpointConfig, address: &str) -> Result<EndpointConfig> {
        if !is_network(address) {
            ensure!(
                *self == Self::default(),
                "--token-file, --peer-timeout, --backend and --parameter need an address that starts with nixl:// or auto://"
            );
            return Ok(config);
        }
        Ok(config.nixl(self.nixl()?))
    }

    pub fn nixl(&self) -> Result<NixlConfig> {
        let mut nixl = self.token_file.iter().try_fold(NixlConfig::new(), NixlConfig::token_file)?;
        nixl = self.backend.iter().fold(nixl, NixlConfig::backend);
        nixl = self.peer_timeout.into_iter().fold(nixl, NixlConfig::peer_timeout);
        Ok(self.parameters.iter().fold(nixl, |nixl, (name, value)| nixl.parameter(name, value)))
    }

    pub fn has_token(&self) -> bool {
        self.token_file.is_some() || std::env::var_os(TOKEN_VARIABLE).is_some()
    }

    /// Whether a parameter or the environment sets this variable of UCX's.
    pub fn sets(&self, variable: &str) -> bool {
        std::env::var_os(variable).is_some()
            || self.parameters.iter().any(|(name, _)| name.eq_ignore_ascii_case(variable))
    }
}

fn parse_parameter(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE, such as UCX_NET_DEVICES=eth0")?;
    Ok((name.trim().into(), value.trim().into()))
}
