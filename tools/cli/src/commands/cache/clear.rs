//! `spinlane cache clear`.

use anyhow::{Context, Result};
use spinlane::cache;

use super::Target;
use crate::terminal::{escape, print};

/// Remove a namespace's entries, or all entries, from memory and disk
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true))]
pub struct Clear {
    #[command(flatten)]
    target: Target,
    /// The namespace, as `cache ls` shows it
    #[arg(group = "what")]
    namespace: Option<String>,
    /// Clear every namespace
    #[arg(long, group = "what")]
    all: bool,
}

impl Clear {
    pub fn run(mut self) -> Result<()> {
        if let Some(name) = &self.namespace {
            let status = self.target.status()?;
            let names = || status.namespaces.iter().map(|namespace| &namespace.name);
            let listed = names().find(|listed| *listed == name).or_else(|| names().find(|it| escape(it) == *name));
            let unknown = || format!("the cache has no namespace {name:?}; `spinlane cache ls` lists them");
            self.namespace = Some(listed.with_context(unknown)?.clone());
        }
        cache::clear(&self.target.socket, self.namespace.as_deref(), self.target.timeout)
            .context("the clear is not confirmed, and may have taken effect in part; run it again")?;
        print(format_args!("cleared {}", self.namespace.as_deref().unwrap_or("every namespace")))
    }
}
