//! Where results go. A line of JSON is printed, and a chart drawn, as soon as its row is known. A table waits for its
//! last row, which comes before the next remark or the end of the report.

use std::fmt::Display;
use std::io::{Write, stderr, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::chart::Chart;
use super::row::C_SUFFIX;
use super::{Row, table};

/// Where rows and remarks go.
#[derive(Debug)]
pub struct Report {
    json: bool,
    unprinted: Vec<Row>,
    machine: String,
    drawing: Option<(PathBuf, Chart)>,
}

impl Report {
    pub(super) fn start(json: bool, svg: Option<PathBuf>, machine: String) -> Result<Self> {
        let drawing = svg.map(|path| (path, Chart::default()));
        let mut report = Self { json, unprinted: Vec::new(), machine: machine.clone(), drawing };
        report.note(machine)?;
        Ok(report)
    }

    /// Adds a result.
    pub fn row(&mut self, row: &Row) -> Result<()> {
        if self.json {
            print(stdout(), format_args!("{}\n", row.json()))?;
        } else {
            self.unprinted.push(row.clone());
        }
        self.draw(row)
    }

    /// Prints the rows so far, so that a long run shows its progress.
    pub fn end_tables(&mut self) -> Result<()> {
        print(stdout(), table::tables(&std::mem::take(&mut self.unprinted)))
    }

    /// Says what the next tables show.
    pub fn title(&mut self, text: impl Display) -> Result<()> {
        self.end_tables()?;
        if self.json { Ok(()) } else { print(stdout(), format_args!("\n{text}\n")) }
    }

    /// Prints a line for people, which stays out of the JSON.
    pub fn note(&mut self, text: impl Display) -> Result<()> {
        self.end_tables()?;
        let line = format_args!("{text}\n");
        if self.json { print(stderr(), line) } else { print(stdout(), line) }
    }

    /// Says that a case does not run, and why.
    pub fn skip(&mut self, case: &str, reason: impl Display) -> Result<()> {
        self.note(format_args!("{case} is skipped: {reason}"))
    }

    /// Whether `case` can run its `needed` spinning threads. If not, it says that it is skipped.
    pub fn has_cores(&mut self, case: &str, needed: usize, cores: &[usize]) -> Result<bool> {
        if cores.len() < needed {
            self.skip(case, format_args!("it needs {needed} cores, and has {}", cores.len()))?;
        }
        Ok(cores.len() >= needed)
    }

    fn draw(&mut self, row: &Row) -> Result<()> {
        let Some((path, chart)) = &mut self.drawing else { return Ok(()) };
        if let Some(case) = row.case.strip_suffix(C_SUFFIX) {
            chart.add(case, "spinlane from C", row.bytes, row.timing.p50_ns);
        } else {
            chart.add(&row.case, "spinlane", row.bytes, row.timing.p50_ns);
            for (contender, timing) in row.floor.map(|floor| ("floor".into(), floor)).iter().chain(&row.peers) {
                chart.add(&row.case, contender, row.bytes, timing.p50_ns);
            }
        }
        std::fs::write(&path, chart.svg(&self.machine)?).with_context(|| format!("cannot write {path:?}"))
    }
}

impl Drop for Report {
    /// The rows before a failure are printed too.
    fn drop(&mut self) {
        // An output that takes nothing has already failed the first remark.
        let _ = self.end_tables();
    }
}

fn print(mut out: impl Write, text: impl Display) -> Result<()> {
    write!(out, "{text}").context("cannot print the results")
}
