//! Writing for people: lines that survive a closed pipe and hostile text, units, and progress.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
pub use spinlane::bindings::printable as escape;

/// Prints one line of a result. A reader that has gone, such as `head`, is no error.
pub fn print(line: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{}", escape(line)) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to the standard output"),
    }
}

/// Prints one line of JSON. It uses JSON's own escapes, so that no name can steer a terminal and the line still parses.
pub fn print_json(value: &serde_json::Value) -> Result<()> {
    let mut line = Vec::new();
    for unit in value.to_string().encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => line.push(byte),
            _ => write!(line, "\\u{unit:04x}")?,
        }
    }
    print(String::from_utf8(line)?)
}

/// Prints one line on the standard error, in place of any progress bar.
pub fn warn(line: impl Display) {
    let clear_line = if has_screen() { "\r\x1b[K" } else { "" };
    // There is nowhere left to report a failure.
    let _ = io::stderr().write_all(format!("{clear_line}spinlane: {}\n", escape(line)).as_bytes());
}

/// Says what a silent wait is for, if someone is watching.
pub fn hint(line: impl Display) {
    if io::stderr().is_terminal() {
        warn(line);
    }
}

fn has_screen() -> bool {
    is_screen(io::stderr())
}

/// Whether it takes the sequences that move a cursor.
pub fn is_screen(stream: impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("TERM").is_some_and(|name| name != "dumb")
}

/// A bar that shows only on a terminal, and goes when it is dropped.
pub fn progress_bar(total_bytes: u64) -> ProgressBar {
    const TEMPLATE: &str = "[{bar:20}] {bytes}/{total_bytes} {bytes_per_sec} {eta} {wide_msg}";
    let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid").progress_chars("=> ");
    ProgressBar::new(total_bytes).with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Shows beside the bar what is being worked on.
pub fn name_work(progress: &ProgressBar, name: &str) {
    if !progress.is_hidden() {
        progress.set_message(escape(name));
    }
}

/// Such as `64 B`, `8 KiB` or `336.5 MiB`.
pub fn size(bytes: u64) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let power = bytes.max(1).ilog2() / 10;
    let number = format!("{:.1}", bytes as f64 / (1u64 << (10 * power)) as f64);
    format!("{} {}", number.trim_end_matches(".0"), UNITS[power as usize])
}

/// In GB/s, or MB/s when it is slow.
pub fn rate(bytes: u64, elapsed: Duration) -> String {
    match bytes as f64 / elapsed.as_nanos().max(1) as f64 {
        gigabytes if gigabytes >= 1.0 => format!("{gigabytes:.2} GB/s"),
        gigabytes => format!("{:.1} MB/s", gigabytes * 1e3),
    }
}

/// Such as `1 tensor` or `82 tensors`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
