//! Rows as tables for people. A field's name in the JSON gives its column's heading and unit.

use serde_json::Value;

use super::Row;

/// Rows that have the same columns share a table, in which each case's rows are together. Every table follows an
/// empty line.
pub(super) fn tables(rows: &[Row]) -> String {
    let mut rows_by_case: Vec<_> = rows.iter().collect();
    rows_by_case.sort_by_cached_key(|row| rows.iter().position(|first| first.case == row.case));
    let mut tables: Vec<Vec<Vec<String>>> = Vec::new();
    for (headings, cells) in rows_by_case.into_iter().map(|row| columns(row).into_iter().unzip()) {
        match tables.iter_mut().find(|lines| lines[0] == headings) {
            Some(lines) => lines.push(cells),
            None => tables.push(vec![headings, cells]),
        }
    }
    tables.iter().map(|lines| align(lines)).collect()
}

/// The first column is aligned on the left, and the others on the right.
fn align(lines: &[Vec<String>]) -> String {
    let width_of = |column: usize| lines.iter().map(|cells| cells[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..lines[0].len()).map(width_of).collect();
    let mut text = String::from("\n");
    for cells in lines {
        text += &format!("{:<1$}", cells[0], widths[0]);
        text.extend(cells.iter().zip(&widths).skip(1).map(|(cell, width)| format!("  {cell:>width$}")));
        text.push('\n');
    }
    text
}

/// Each column's heading, with the row's cell.
fn columns(row: &Row) -> Vec<(String, String)> {
    let mut columns = vec![
        ("case".into(), row.case.clone()),
        ("size".into(), size(row.bytes as f64)),
        ("median".into(), time(row.timing.p50_ns)),
        ("p99".into(), time(row.timing.p99_ns)),
    ];
    for (name, other) in row.floor.map(|floor| ("floor".into(), floor)).iter().chain(&row.peers) {
        columns.push((heading(name), time(other.p50_ns)));
        columns.push(("ratio".into(), ratio(row.timing.p50_ns / other.p50_ns)));
    }
    columns.extend(row.extras.iter().map(|(name, value)| extra_column(name, value)));
    columns
}

fn extra_column(name: &str, value: &Value) -> (String, String) {
    /// The end of a name, what the heading has in its place, and how a number of that unit is written.
    type Unit = (&'static str, &'static str, fn(f64) -> String);
    const UNITS: [Unit; 8] = [
        ("gb_per_s", "rate", |rate| format!("{} GB/s", three_digits(rate))),
        ("_per_second", "", |rate| format!("{} M/s", three_digits(rate / 1e6))),
        ("_ns", "", time),
        ("_ms", "", |ms| time(ms * 1e6)),
        ("_s", "", |seconds| time(seconds * 1e9)),
        ("_bytes", "", size),
        ("_mib", "", |mib| size(mib * f64::from(1 << 20))),
        ("_percent", "", |percent| format!("{}%", three_digits(percent))),
    ];
    let unit = UNITS.iter().find_map(|&(end, word, write)| Some((name.strip_suffix(end)?.to_owned() + word, write)));
    let cell = match (value, value.as_f64(), &unit) {
        (_, Some(number), Some((_, write))) => write(number),
        (_, Some(number), None) if value.is_f64() => ratio(number),
        (Value::String(text), ..) => text.clone(),
        (Value::Bool(is_so), ..) => if *is_so { "yes" } else { "no" }.into(),
        (Value::Null, ..) => "-".into(),
        _ => value.to_string(),
    };
    (heading(unit.as_ref().map_or(name, |(stem, _)| stem)), cell)
}

fn heading(name: &str) -> String {
    name.replace('_', " ").replace("p999", "p99.9").replace("cpu", "CPU").replace("gib", "GiB")
}

fn three_digits(number: f64) -> String {
    format!("{number:.*}", usize::from(number.abs() < 9.995) + usize::from(number.abs() < 99.95))
}

fn ratio(ratio: f64) -> String {
    format!("{}×", three_digits(ratio))
}

/// With three significant digits.
pub fn time(ns: f64) -> String {
    let units = [(1e9, "s"), (1e6, "ms"), (1e3, "µs")];
    let (scale, unit) = units.into_iter().find(|&(scale, _)| ns >= 0.9995 * scale).unwrap_or((1.0, "ns"));
    format!("{} {unit}", three_digits(ns / scale))
}

/// With three significant digits, unless it is a whole number of its unit.
fn size(bytes: f64) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")].map(|(power, unit)| (2f64.powi(power), unit));
    let (scale, unit) = units.into_iter().find(|&(scale, _)| bytes >= 0.9995 * scale).unwrap_or((1.0, "B"));
    let number = bytes / scale;
    format!("{} {unit}", if number.fract() == 0.0 { number.to_string() } else { three_digits(number) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::harness::Timing;

    fn timing(p50_ns: f64) -> Timing {
        Timing { p50_ns, p99_ns: 2.0 * p50_ns, samples: 9 }
    }

    #[test]
    fn rows_with_the_same_columns_share_a_table() {
        let row = |case, bytes| Row::new(case, bytes, timing(1500.0)).floor(timing(1000.0));
        let ticket = row("ticket", 64).beside("other_way", timing(3000.0)).with("piece_bytes", 4096);
        let rows = [row("copy", 64), ticket.with_in_json("speedup", 2.0), row("copy-c", 64), row("copy", 16 << 30)];
        let expected = "
case      size   median      p99    floor  ratio
copy      64 B  1.50 µs  3.00 µs  1.00 µs  1.50×
copy    16 GiB  1.50 µs  3.00 µs  1.00 µs  1.50×
copy-c    64 B  1.50 µs  3.00 µs  1.00 µs  1.50×

case    size   median      p99    floor  ratio  other way  ratio  piece
ticket  64 B  1.50 µs  3.00 µs  1.00 µs  1.50×    3.00 µs  0.50×  4 KiB
";
        assert_eq!(tables(&rows), expected);
    }

    #[test]
    fn a_name_gives_the_heading_and_the_unit() {
        for (name, value, heading, cell) in [
            ("bulk_gb_per_s", Value::from(5.125), "bulk rate", "5.12 GB/s"),
            ("messages_per_second", 4_100_000.into(), "messages", "4.10 M/s"),
            ("unloaded_p999_ns", 16_600.into(), "unloaded p99.9", "16.6 µs"),
            ("cpu_ms", 0.96.into(), "CPU", "960 µs"),
            ("per_gib_s", 0.05.into(), "per GiB", "50.0 ms"),
            ("large_bytes", 17_179_868_400u64.into(), "large", "16.0 GiB"),
            ("per_key_bytes", Value::Null, "per key", "-"),
            ("memory_mib", 10.61.into(), "memory", "10.6 MiB"),
            ("slowdown_percent", (-12.34).into(), "slowdown", "-12.3%"),
            ("speedup", 3.7.into(), "speedup", "3.70×"),
            ("threads", 4.into(), "threads", "4"),
            ("huge_pages", true.into(), "huge pages", "yes"),
            ("path", "direct".into(), "path", "direct"),
        ] {
            assert_eq!(extra_column(name, &value), (heading.into(), cell.into()));
        }
    }

    #[test]
    fn times_keep_three_digits_across_units() {
        for (ns, text) in [(7.123, "7.12 ns"), (999.4, "999 ns"), (999.6, "1.00 µs"), (99_960.0, "100 µs")] {
            assert_eq!(time(ns), text);
        }
    }
}
