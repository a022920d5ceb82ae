//! Daemons' states in Prometheus's text format.

use super::status::{NamespaceStatus, Status, TierStatus};
use crate::metrics::{Text, label_value};

/// Name, type, help and value.
type Family<T> = (&'static str, &'static str, &'static str, fn(&T) -> u64);

const OF_DAEMONS: &[Family<Status>] = &[("cache_clients", "gauge", "Connected clients.", |daemon| daemon.clients)];

const OF_TIERS: &[Family<TierStatus>] = &[
    ("cache_capacity_bytes", "gauge", "The most that the tier may take.", |tier| tier.capacity_bytes),
    ("cache_used_bytes", "gauge", "What its entries take.", |tier| tier.used_bytes),
    ("cache_pending_bytes", "gauge", "What is neither an entry nor free.", |tier| tier.pending_bytes),
    ("cache_entries", "gauge", "Its entries.", |tier| tier.entries),
    ("cache_hits_total", "counter", "Keys that loads found in it.", |tier| tier.hits),
    ("cache_misses_total", "counter", "Keys that loads asked it for in vain.", |tier| tier.misses),
    ("cache_stores_total", "counter", "Entries that it took in.", |tier| tier.stores),
    ("cache_evictions_total", "counter", "Entries that it gave up for lack of room.", |tier| tier.evictions),
    ("cache_errors_total", "counter", "Refusals in memory, and failed reads and writes on disk.", |tier| tier.errors),
];

const OF_NAMESPACES: &[Family<NamespaceStatus>] = &[
    ("cache_lookup_hits_total", "counter", "Keys that look-ups found.", |namespace| namespace.hits),
    ("cache_lookup_misses_total", "counter", "The other keys of look-ups.", |namespace| namespace.misses),
    ("cache_namespace_memory_bytes", "gauge", "What its entries take in memory.", |namespace| namespace.memory_bytes),
    ("cache_namespace_disk_bytes", "gauge", "What its entries take on disk.", |namespace| namespace.disk_bytes),
];

/// Writes daemons' states in Prometheus's text format. It may follow the text of [`crate::metrics::prometheus`].
pub fn prometheus(daemons: &[Status]) -> String {
    let labels_of = |daemon: &Status| {
        format!("pid=\"{}\",socket=\"{}\"", daemon.pid, label_value(&daemon.socket.to_string_lossy()))
    };
    let daemons = Vec::from_iter(daemons.iter().map(|daemon| (labels_of(daemon), daemon)));
    let (mut tiers, mut namespaces) = (Vec::new(), Vec::new());
    for (labels, daemon) in &daemons {
        tiers.extend(daemon.tiers().map(|(name, tier)| (format!("{labels},tier=\"{name}\""), tier)));
        for namespace in &daemon.namespaces {
            // Names that differ only in control characters must stay two series.
            let name = label_value(&namespace.name.escape_debug().to_string());
            namespaces.push((format!("{labels},namespace=\"{name}\""), namespace));
        }
    }
    let mut text = Text::default();
    write_families(&mut text, OF_DAEMONS, &daemons);
    write_families(&mut text, OF_TIERS, &tiers);
    write_families(&mut text, OF_NAMESPACES, &namespaces);
    text.lines
}

fn write_families<T>(text: &mut Text, families: &[Family<T>], subjects: &[(String, &T)]) {
    for (name, kind, help, value) in families.iter().filter(|_| !subjects.is_empty()) {
        text.family(name, kind, help);
        for (labels, subject) in subjects {
            text.sample("", labels, value(subject));
        }
    }
}
