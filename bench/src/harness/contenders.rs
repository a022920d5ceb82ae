//! Contenders by name. Several that have one name are settings of it, of which the quickest counts.

use anyhow::Result;

use super::Timing;

/// Those that are to take turns.
pub(crate) struct Contenders<T> {
    names: Vec<&'static str>,
    entries: Vec<T>,
}

impl<T> Contenders<T> {
    pub(crate) fn new() -> Self {
        Self { names: Vec::new(), entries: Vec::new() }
    }

    pub(crate) fn add(&mut self, name: &'static str, entry: T) {
        self.names.push(name);
        self.entries.push(entry);
    }

    /// `measure` gives a timing for each entry, in order.
    pub(crate) fn race(mut self, measure: impl FnOnce(&mut [T]) -> Result<Vec<Timing>>) -> Result<Results> {
        Ok(Results(self.names.into_iter().zip(measure(&mut self.entries)?).collect()))
    }
}

/// Their timings.
pub(crate) struct Results(Vec<(&'static str, Timing)>);

impl Results {
    /// The quickest setting of `name`, with its place among them, unless that did not run.
    pub(crate) fn best_setting(&self, name: &str) -> Option<(usize, Timing)> {
        let timings = self.0.iter().filter(|(entry, _)| *entry == name).map(|&(_, timing)| timing);
        timings.enumerate().min_by(|(_, a), (_, b)| a.p50_ns.total_cmp(&b.p50_ns))
    }

    pub(crate) fn best(&self, name: &str) -> Option<Timing> {
        self.best_setting(name).map(|(_, timing)| timing)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quickest_setting_of_each_name_counts() {
        let timing = |p50_ns| Timing { p50_ns, p99_ns: 9.0, samples: 1 };
        let mut contenders = Contenders::new();
        for (name, ns) in [("ours", 1.0), ("floor", 5.0), ("floor", 3.0), ("floor", 4.0)] {
            contenders.add(name, timing(ns));
        }
        let results = contenders.race(|entries| Ok(entries.to_vec())).unwrap();
        assert_eq!(results.best_setting("floor"), Some((1, timing(3.0))));
        assert_eq!((results.best("ours"), results.best("rival")), (Some(timing(1.0)), None));
    }
}
