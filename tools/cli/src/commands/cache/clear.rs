//! `spinlane cache clear`.

use anyhow::{Context, Result};
use spinlane::cache;

use super::Target;
use crate::terminal::print;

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
    pub fn run(self) -> Result<()> {
        if let Some(name) = &self.namespace {
            let mut namespaces = self.target.status()?.namespaces.into_iter();
            namespaces
                .find(|namespace| namespace.name == *name)
                .with_context(|| format!("the cache has no namespace {name:?}; `spinlane cache ls` lists them"))?;
        }
        cache::clear(&self.target.socket, self.namespace.as_deref(), self.target.timeout)?;
        print(format_args!("cleared {}", self.namespace.as_deref().unwrap_or("every namespace")))
    }
}
