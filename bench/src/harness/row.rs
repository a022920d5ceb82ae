//! One result, and its line of JSON.

use serde_json::Value;

use super::Timing;

/// Ends the case of a row that went through the C API.
pub(super) const C_SUFFIX: &str = "-c";

/// One result. In JSON it has `case`, `bytes`, `p50_ns`, `p99_ns` and `samples`, and what is added.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[must_use]
pub struct Row {
    pub(super) case: String,
    pub(super) bytes: usize,
    pub(super) timing: Timing,
    pub(super) floor: Option<Timing>,
    pub(super) peers: Vec<(String, Timing)>,
    pub(super) extras: Vec<(String, Value)>,
    json_extras: Vec<(String, Value)>,
}

impl Row {
    /// spinlane's time in `case` for `bytes`.
    pub fn new(case: impl Into<String>, bytes: usize, timing: Timing) -> Self {
        let (peers, extras, json_extras) = Default::default();
        Self { case: case.into(), bytes, timing, floor: None, peers, extras, json_extras }
    }

    /// Names it as the same case through the C API.
    pub fn through_c(self) -> Self {
        Self { case: self.case + C_SUFFIX, ..self }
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

    /// Adds any other field. A number's name ends with its unit, and a fraction without one is a ratio.
    pub fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.extras.push((name.into(), rounded(value.into())));
        self
    }

    /// Adds a field that programs may rely on, and that tells people nothing new.
    pub fn with_in_json(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.json_extras.push((name.into(), rounded(value.into())));
        self
    }

    /// Written by hand to keep the fields in order.
    pub(super) fn json(&self) -> String {
        let percentiles = |prefix: &str, timing: Timing| {
            [("p50_ns", timing.p50_ns), ("p99_ns", timing.p99_ns)]
                .map(|(name, ns)| (format!("{prefix}{name}"), Value::from(ns.round() as u64)))
        };
        let mut fields = vec![("case".into(), self.case.as_str().into()), ("bytes".into(), self.bytes.into())];
        fields.extend(percentiles("", self.timing));
        fields.extend(self.floor.into_iter().flat_map(|floor| percentiles("floor_", floor)));
        fields.extend(self.peers.iter().flat_map(|(name, timing)| percentiles(&format!("{name}_"), *timing)));
        fields.push(("samples".into(), self.timing.samples.into()));
        fields.extend(self.extras.iter().chain(&self.json_extras).cloned());
        let fields: Vec<_> = fields.into_iter().map(|(name, value)| format!("{}:{value}", Value::from(name))).collect();
        format!("{{{}}}", fields.join(","))
    }
}

fn rounded(value: Value) -> Value {
    value.as_f64().filter(|_| value.is_f64()).map_or(value, |number| ((number * 1e3).round() / 1e3).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_json_has_every_field() {
        let timing = |p50_ns| Timing { p50_ns, p99_ns: 2.0 * p50_ns, samples: 9 };
        let row = Row::new("copy", 4096, timing(1500.0)).floor(timing(1000.0)).beside("peer", timing(3000.0));
        let row = row.with("share_percent", 1.0 / 3.0).with_in_json("speedup", 2.0).through_c();
        let expected = serde_json::json!({
            "case": "copy-c", "bytes": 4096, "p50_ns": 1500, "p99_ns": 3000, "floor_p50_ns": 1000, "floor_p99_ns": 2000,
            "peer_p50_ns": 3000, "peer_p99_ns": 6000, "samples": 9, "share_percent": 0.333, "speedup": 2.0,
        });
        assert_eq!(serde_json::from_str::<Value>(&row.json()).unwrap(), expected);
    }
}
