//! Results, as a table or as lines of JSON. Each is printed, and drawn, as soon as it is known.

use std::fmt::Display;
use std::io::{Write, stderr, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::Value;

use super::Timing;
use super::chart::Chart;
use crate::size::format_size;

/// One result. In JSON it has `case`, `bytes`, `p50_ns`, `p99_ns` and `samples`, and what is added.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[must_use]
pub struct Row {
    case: String,
    bytes: usize,
    timing: Timing,
    floor: Option<Timing>,
    peers: Vec<(String, Timing)>,
    extras: Vec<(String, Value)>,
}

impl Row {
    /// spinlane's time in `case` for `bytes`.
    pub fn new(case: impl Into<String>, bytes: usize, timing: Timing) -> Self {
        Self { case: case.into(), bytes, timing, floor: None, peers: Vec::new(), extras: Vec::new() }
    }

    /// Adds `floor_p50_ns` and `floor_p99_ns`.
    pub fn floor(self, floor: Timing) -> Self {
        Self { floor: Some(floor), ..self }
    }

    /// Adds `NAME_p50_ns` and `NAME_p99_ns`, of another contender in the same rounds.
    pub fn beside(mut self, name: &str, timing: Timing) -> Self {
        self.peers.push((name.into(), timing));
        self
    }

    /// Adds any other field. A number's name ends with its unit.
    pub fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        let value = value.into();
        let rounded = value.as_f64().filter(|_| value.is_f64()).map(|number| ((number * 1e3).round() / 1e3).into());
        self.extras.push((name.into(), rounded.unwrap_or(value)));
        self
    }

    /// Written by hand to keep the fields in order.
    fn json(&self) -> String {
        let percentiles = |prefix: &str, timing: Timing| {
            [("p50_ns", timing.p50_ns), ("p99_ns", timing.p99_ns)]
                .map(|(name, ns)| (format!("{prefix}{name}"), Value::from(ns.round() as u64)))
        };
        let mut fields = vec![("case".into(), self.case.as_str().into()), ("bytes".into(), self.bytes.into())];
        fields.extend(percentiles("", self.timing));
        fields.extend(self.floor.into_iter().flat_map(|floor| percentiles("floor_", floor)));
        fields.extend(self.peers.iter().flat_map(|(name, timing)| percentiles(&format!("{name}_"), *timing)));
        fields.push(("samples".into(), self.timing.samples.into()));
        fields.extend(self.extras.iter().cloned());
        let fields: Vec<_> = fields.into_iter().map(|(name, value)| format!("{}:{value}", Value::from(name))).collect();
        format!("{{{}}}", fields.join(","))
    }

    fn text(&self) -> String {
        let ratio = |other: &Timing| format!("{:.2}×", self.timing.p50_ns / other.p50_ns);
        let peers = self.peers.iter().map(|(name, peer)| format!("{} {name} ({})", ratio(peer), time(peer.p50_ns)));
        let extras = self.extras.iter().map(|(name, value)| format!("{name}={value}"));
        columns([
            &self.case,
            &format_size(self.bytes),
            &time(self.timing.p50_ns),
            &time(self.timing.p99_ns),
            &self.floor.map_or("-".into(), |floor| time(floor.p50_ns)),
            &self.floor.as_ref().map_or("-".into(), ratio),
            &peers.chain(extras).collect::<Vec<_>>().join(", "),
        ])
    }
}

fn columns([case, size, p50, p99, floor, ratio, rest]: [&str; 7]) -> String {
    format!("{case:<20} {size:>8} {p50:>9} {p99:>9} {floor:>9} {ratio:>7}  {rest}").trim_end().into()
}

/// With three significant digits.
pub fn time(ns: f64) -> String {
    let units = [(1e9, "s"), (1e6, "ms"), (1e3, "µs")];
    let (scale, unit) = units.into_iter().find(|&(scale, _)| ns >= 0.9995 * scale).unwrap_or((1.0, "ns"));
    let value = ns / scale;
    format!("{value:.*} {unit}", usize::from(value < 9.995) + usize::from(value < 99.95))
}

/// Where rows and remarks go.
#[derive(Debug)]
pub struct Report {
    json: bool,
    has_heading: bool,
    machine: String,
    drawing: Option<(PathBuf, Chart)>,
}

impl Report {
    pub(super) fn start(json: bool, svg: Option<PathBuf>, machine: String) -> Result<Self> {
        let drawing = svg.map(|path| (path, Chart::default()));
        let mut report = Self { json, has_heading: false, machine: machine.clone(), drawing };
        report.note(machine)?;
        Ok(report)
    }

    /// Prints a result.
    pub fn row(&mut self, row: &Row) -> Result<()> {
        if !self.json && !std::mem::replace(&mut self.has_heading, true) {
            print(stdout(), format_args!("\n{}", columns(["case", "size", "median", "p99", "floor", "ratio", ""])))?;
        }
        print(stdout(), if self.json { row.json() } else { row.text() })?;
        self.draw(row)
    }

    fn draw(&mut self, row: &Row) -> Result<()> {
        let Some((path, chart)) = &mut self.drawing else { return Ok(()) };
        let others = row.floor.map(|floor| ("floor", floor)).into_iter();
        let others = others.chain(row.peers.iter().map(|(name, timing)| (name.as_str(), *timing)));
        for (contender, timing) in [("spinlane", row.timing)].into_iter().chain(others) {
            chart.add(&row.case, contender, row.bytes, timing.p50_ns);
        }
        std::fs::write(&path, chart.svg(&self.machine)?).with_context(|| format!("cannot write {path:?}"))
    }

    /// Prints a line for people, which stays out of the JSON.
    pub fn note(&mut self, text: impl Display) -> Result<()> {
        if self.json { print(stderr(), text) } else { print(stdout(), text) }
    }

    /// Whether `case` can run its `needed` spinning threads. If not, it says that it is skipped.
    pub fn has_cores(&mut self, case: &str, needed: usize, cores: &[usize]) -> Result<bool> {
        if cores.len() < needed {
            self.note(format_args!("{case:<20} skipped: it needs {needed} cores, and has {}", cores.len()))?;
        }
        Ok(cores.len() >= needed)
    }
}

fn print(mut out: impl Write, line: impl Display) -> Result<()> {
    writeln!(out, "{line}").context("cannot print the results")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_has_the_same_figures_in_both_forms() {
        let timing = |p50_ns| Timing { p50_ns, p99_ns: 2.0 * p50_ns, samples: 9 };
        let row = Row::new("copy", 4096, timing(1500.0)).floor(timing(1000.0)).beside("peer", timing(3000.0));
        let row = row.with("share_percent", 1.0 / 3.0);
        let expected = serde_json::json!({
            "case": "copy", "bytes": 4096, "p50_ns": 1500, "p99_ns": 3000, "floor_p50_ns": 1000, "floor_p99_ns": 2000,
            "peer_p50_ns": 3000, "peer_p99_ns": 6000, "samples": 9, "share_percent": 0.333,
        });
        assert_eq!(serde_json::from_str::<Value>(&row.json()).unwrap(), expected);
        assert_eq!(
            row.text().split_whitespace().collect::<Vec<_>>().join(" "),
            "copy 4 KiB 1.50 µs 3.00 µs 1.00 µs 1.50× 0.50× peer (3.00 µs), share_percent=0.333"
        );
    }

    #[test]
    fn times_keep_three_digits_across_units() {
        for (ns, text) in [(7.123, "7.12 ns"), (999.4, "999 ns"), (999.6, "1.00 µs"), (99_960.0, "100 µs")] {
            assert_eq!(time(ns), text);
        }
    }
}
