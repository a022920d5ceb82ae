//! Prometheus's text format.

use super::{Histogram, LaneMetrics, PathMetrics};

type Level = fn(&LaneMetrics) -> String;

/// Name, type, help and value.
const LEVELS: &[(&str, &str, &str, Level)] = &[
    ("submitted_total", "counter", "Operations started.", |lane| lane.stats.submitted.to_string()),
    ("parks_total", "counter", "Times that the lane prepared to sleep.", |lane| lane.stats.parks.to_string()),
    ("credit_bytes", "gauge", "Bytes of the pools that are taken.", |lane| lane.credit_bytes.to_string()),
    ("quarantined_bytes", "gauge", "Bytes of failed operations that a reader still has.", |lane| {
        lane.quarantined_bytes.to_string()
    }),
    ("peers", "gauge", "Connected peers.", |lane| lane.peers.to_string()),
    ("longest_poll_seconds", "gauge", "The longest timed pass.", |lane| seconds(lane.longest_poll_ns as f64)),
];

/// Writes readings in Prometheus's text format, version 0.0.4.
pub fn prometheus(lanes: &[LaneMetrics]) -> String {
    let lanes: Vec<_> = lanes.iter().map(|lane| (labels_of(lane), lane)).collect();
    let paths: Vec<(String, &PathMetrics)> = lanes
        .iter()
        .flat_map(|(labels, lane)| lane.paths.iter().map(move |path| (labels, path)))
        .map(|(labels, path)| {
            (format!("{labels},path=\"{}\"", path.path.map_or("none".into(), |path| path.to_string())), path)
        })
        .collect();
    let mut text = Text::default();
    for (name, kind, help, value) in LEVELS {
        text.family(name, kind, help);
        lanes.iter().for_each(|(labels, lane)| text.sample("", labels, value(lane)));
    }
    text.family("operations_total", "counter", "Operations that succeeded.");
    paths.iter().for_each(|(labels, path)| text.sample("", labels, path.operations));
    text.family("bytes_total", "counter", "Bytes that were sent, received or copied.");
    paths.iter().for_each(|(labels, path)| text.sample("", labels, path.bytes));
    text.family("errors_total", "counter", "Operations that failed.");
    for (labels, lane) in &lanes {
        lane.errors.iter().for_each(|(kind, count)| text.sample("", &format!("{labels},kind=\"{kind:?}\""), count));
    }
    text.family("latency_seconds", "histogram", "From submission to success; small operations are sampled.");
    paths.iter().for_each(|(labels, path)| text.histogram(labels, &path.latency));
    text.family("poll_seconds", "histogram", "Timed passes that did some work.");
    lanes.iter().for_each(|(labels, lane)| text.histogram(labels, &lane.polls));
    text.lines
}

fn labels_of(lane: &LaneMetrics) -> String {
    let process = label_value(&lane.process);
    format!("pid=\"{}\",process=\"{process}\",lane=\"{}\",device=\"{}\"", lane.pid, lane.lane, lane.device)
}

pub(crate) fn label_value(text: &str) -> String {
    // The format has no escape for most control characters, and a terminal may show the text.
    text.replace('\\', "\\\\").replace('"', "\\\"").replace(char::is_control, "\u{fffd}")
}

fn seconds(ns: f64) -> String {
    (ns / 1e9).to_string()
}

#[derive(Default)]
pub(crate) struct Text {
    pub(crate) lines: String,
    family: &'static str,
}

impl Text {
    pub(crate) fn family(&mut self, name: &'static str, kind: &str, help: &str) {
        self.family = name;
        self.lines += &format!("# HELP spinlane_{name} {help}\n# TYPE spinlane_{name} {kind}\n");
    }

    pub(crate) fn sample(&mut self, suffix: &str, labels: &str, value: impl std::fmt::Display) {
        self.lines += &format!("spinlane_{}{suffix}{{{labels}}} {value}\n", self.family);
    }

    /// With a bucket for each power of two, from 256 ns to 17 s.
    fn histogram(&mut self, labels: &str, histogram: &Histogram) {
        let is_shown = |end_ns: u64| end_ns.is_power_of_two() && (1 << 8..=1 << 34).contains(&end_ns);
        for (end_ns, count) in histogram.running_counts().filter(|&(end_ns, _)| is_shown(end_ns)) {
            self.sample("_bucket", &format!("{labels},le=\"{}\"", seconds(end_ns as f64)), count);
        }
        self.sample("_bucket", &format!("{labels},le=\"+Inf\""), histogram.count());
        self.sample("_sum", labels, seconds(histogram.estimated_sum_ns()));
        self.sample("_count", labels, histogram.count());
    }
}
