//! The table on the standard output, and the file that has the same with both sides' findings.

use std::fmt::Display;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use spinlane_bench::format_time;

use super::cases::{Case, Form, Group, Halt, Outcome, Transport};
use super::memory::LARGE_BYTES;
use super::profile::Profile;
use crate::terminal::{count, escape, print, rate, size};

/// What the two sides do not share.
#[derive(Clone, Copy, Default)]
struct Sides {
    have_two_gpus: bool,
    have_two_hosts: bool,
}

type Uses = fn(Sides, &Group, Case) -> bool;

/// What the verdict names if none of its cases has run, so that nobody takes a skip for a proof.
const FEATURES: [(&str, Uses); 7] = [
    ("shared memory", |_, group, _| group.transport == Transport::Shm),
    ("GPU memory", |_, group, _| group.on_gpu),
    ("two GPUs", |sides, group, _| group.on_gpu && sides.have_two_gpus),
    ("NIXL", |_, group, _| group.transport == Transport::Nixl),
    ("two hosts", |sides, _, _| sides.have_two_hosts),
    ("GPUDirect RDMA", |_, group, case| group.on_gpu && case.path == spinlane::Path::Nixl),
    ("rpc over RDMA", |_, group, _| group.transport == Transport::Rdma),
];

pub(super) enum Row {
    BothWays { sending: Outcome, receiving: Outcome },
    RoundTrip(Outcome),
}

/// The file is written line by line, and until the verdict it ends by saying where the check was. So it is true
/// however the process ends.
struct ReportFile {
    path: PathBuf,
    file: File,
    /// Of the lines that stay.
    len: u64,
}

impl ReportFile {
    fn write(&mut self, lines: &str, ending: &str) -> Result<()> {
        let written = self.file.write_all_at([lines, ending].concat().as_bytes(), self.len);
        written.with_context(|| format!("cannot write the report {}", self.path.display()))?;
        self.len += lines.len() as u64;
        // A device such as /dev/null has no length.
        let _ = self.file.set_len(self.len + ending.len() as u64);
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Report {
    file: Option<ReportFile>,
    uses_stdout: bool,
    sides: Sides,
    /// The case that has begun and has no row yet.
    current_case: Option<String>,
    passed: usize,
    /// Those that have passed in one direction, and were skipped in the other.
    half_passed: usize,
    /// Those of [`FEATURES`] of which some case has run.
    checked: Vec<&'static str>,
    skipped: usize,
    failed: usize,
}

impl Report {
    pub(super) fn new(path: Option<&Path>) -> Result<Self> {
        let create = |path: &Path| {
            let file = File::create(path);
            let file = file.with_context(|| format!("cannot write the report {}; see --out", path.display()))?;
            anyhow::Ok(ReportFile { path: path.into(), file, len: 0 })
        };
        Ok(Self { file: path.map(create).transpose()?, ..Self::default() })
    }

    pub(super) fn also_on_stdout(self) -> Self {
        Self { uses_stdout: true, ..self }
    }

    /// They go only to the file.
    pub(super) fn findings(&mut self, side: &str, findings: &[String]) -> Result<()> {
        let lines: String = findings.iter().map(|line| format!("  {}\n", escape(line))).collect();
        if lines.is_empty() { Ok(()) } else { self.write(&format!("{side}:\n{lines}\n")) }
    }

    pub(super) fn heading(&mut self, ours: &Profile, theirs: &Profile) -> Result<()> {
        let is_shared = ours.gpu.is_some() && ours.gpu == theirs.gpu;
        let have_two_gpus = ours.gpu.is_some() && theirs.gpu.is_some() && !is_shared;
        self.sides = Sides { have_two_gpus, have_two_hosts: ours.boot_id != theirs.boot_id };
        self.print(format_args!("This side has {}.", ours.device))?;
        self.print(format_args!("The other side has {}.", if is_shared { "the same GPU" } else { &theirs.device }))?;
        self.print("A speed runs from the reader's request until it has the bytes, in the quickest of a few rounds.")?;
        self.print("")?;
        let name = columns("over", "memory", "form", "size");
        self.print(format_args!("{:<8} {name} {:<15} {:>11} {:>11}", "", "path", "sending", "receiving"))
    }

    pub(super) fn group_halted(&mut self, group: &Group, halt: &Halt) -> Result<()> {
        let (state, reason) = (self.tally(&[Some(halt)], group.cases.len()), reason_of(halt));
        self.print(format_args!("{state:<8} {} {reason}", name_of(group, None)))
    }

    pub(super) fn begin(&mut self, group: &Group, case: Case) -> Result<()> {
        let name = format!("{} {}", name_of(group, Some(case)), case.path);
        self.current_case = Some(name.split_whitespace().collect::<Vec<_>>().join(" "));
        self.write("")
    }

    pub(super) fn row(&mut self, group: &Group, case: Case, row: &Row) -> Result<()> {
        let outcomes = match row {
            Row::BothWays { sending, receiving } if sending.is_ok() || sending != receiving => {
                vec![("sending: ", sending), ("receiving: ", receiving)]
            }
            Row::BothWays { sending: outcome, .. } | Row::RoundTrip(outcome) => vec![("", outcome)],
        };
        let state = self.tally(&outcomes.iter().map(|(_, outcome)| outcome.as_ref().err()).collect::<Vec<_>>(), 1);
        let taken = outcomes.iter().find_map(|(_, outcome)| outcome.as_ref().ok());
        let used = FEATURES.iter().filter(|(_, uses)| taken.is_some() && uses(self.sides, group, case));
        self.checked.extend(used.map(|(name, _)| name));
        let path = taken.map_or(case.path.to_string(), |timing| timing.path.clone());
        let mut line = format!("{state:<8} {} {path:<15}", name_of(group, Some(case)));
        for (_, outcome) in outcomes.iter().filter(|_| taken.is_some()) {
            let speed = outcome.as_ref().map_or("-".into(), |timing| match case.len {
                LARGE_BYTES => rate(case.len as u64, timing.time),
                _ => format_time(timing.time.as_nanos() as f64),
            });
            line += &format!(" {speed:>11}");
        }
        if matches!(row, Row::RoundTrip(Ok(_))) {
            line += " there and back";
        }
        let reasons = outcomes.iter().filter_map(|(direction, outcome)| {
            outcome.as_ref().err().map(|halt| format!(" {direction}{}", reason_of(halt)))
        });
        self.current_case = None;
        self.print(line + &reasons.collect::<Vec<_>>().join(";"))
    }

    /// Ends with the verdict, which is an error unless the check has run to its end and nothing has failed.
    pub(super) fn finish(mut self, result: Result<()>) -> Result<()> {
        let one_way = if self.half_passed > 0 { format!(", {} one way only", self.half_passed) } else { String::new() };
        let tally =
            format!("{} passed{one_way}, {} failed, {} skipped", count(self.passed, "case"), self.failed, self.skipped);
        let unchecked =
            Vec::from_iter(FEATURES.iter().map(|(name, _)| *name).filter(|name| !self.checked.contains(name)));
        let result = match (result, &self.current_case) {
            (Err(error), Some(case)) => Err(error.context(format!("the check ended at {case}"))),
            (Ok(()), _) if self.failed > 0 => Err(anyhow!("{tally}")),
            (result, _) => result,
        };
        let verdict = match &result {
            Ok(()) if unchecked.is_empty() => format!("Every byte was right: {tally}."),
            Ok(()) => format!("Every byte was right: {tally}. NOT checked: {}.", unchecked.join(", ")),
            Err(error) => format!("FAILED: {error:#}"),
        };
        self.show("")?;
        if result.is_ok() {
            self.show(&verdict)?;
        }
        let Some(mut file) = self.file.take() else { return result };
        let written = file.write(&format!("\n{}\n", escape(verdict)), "");
        result.and(written.and_then(|()| {
            self.show(format_args!(
                "The report is in {}. It has addresses and paths, but no token.",
                file.path.display()
            ))
        }))
    }

    /// Counts `cases` that have ended so in each direction, and returns their state.
    fn tally(&mut self, halts: &[Option<&Halt>], cases: usize) -> &'static str {
        let (counter, state) = match halts {
            _ if halts.iter().any(|halt| matches!(halt, Some(Halt::Failed(_)))) => (&mut self.failed, "FAILED"),
            _ if halts.iter().all(Option::is_none) => (&mut self.passed, "ok"),
            _ if halts.contains(&None) => (&mut self.half_passed, "one way"),
            _ => (&mut self.skipped, "skipped"),
        };
        *counter += cases;
        state
    }

    fn print(&mut self, line: impl Display) -> Result<()> {
        self.write(&format!("{}\n", escape(&line)))?;
        self.show(line)
    }

    fn show(&self, line: impl Display) -> Result<()> {
        if self.uses_stdout { print(line) } else { Ok(()) }
    }

    fn write(&mut self, lines: &str) -> Result<()> {
        let place = self.current_case.as_ref().map(|case| format!(" at {case}")).unwrap_or_default();
        let ending = format!("\nUNFINISHED: the check was interrupted, or crashed{place}.\n");
        self.file.as_mut().map_or(Ok(()), |file| file.write(lines, &ending))
    }
}

fn reason_of(halt: &Halt) -> &str {
    let (Halt::Skipped(reason) | Halt::Failed(reason)) = halt;
    reason
}

fn columns(transport: &str, memory: &str, form: &str, size: &str) -> String {
    format!("{transport:<5} {memory:<8} {form:<7} {size:>6} ")
}

/// Without a case, it stands for all of the group's.
fn name_of(group: &Group, case: Option<Case>) -> String {
    let transport = match group.transport {
        Transport::Shm => "shm",
        Transport::Nixl => "NIXL",
        Transport::Tcp => "TCP",
        Transport::Rdma => "RDMA",
    };
    let memory = match (group.on_gpu, case.is_some_and(|case| case.is_shareable)) {
        (false, _) => "host",
        (true, false) => "GPU",
        (true, true) => "GPU VMM",
    };
    let form = case.map_or("all", |case| match case.form {
        Form::Channel => "channel",
        Form::Ticket => "ticket",
        Form::Lease => "lease",
        Form::Rpc => "rpc",
    });
    columns(transport, memory, form, &case.map(|case| size(case.len as u64)).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::super::cases::{GROUPS, Timing};
    use super::*;

    /// What counts as checked after one case of GPU memory over NIXL.
    fn checked_with(gpu: u8, boot_id: &str) -> Vec<&'static str> {
        let profile = |gpu, boot_id: &str| Profile {
            gpu: Some([gpu; 16]),
            boot_id: boot_id.into(),
            ..Profile::new(spinlane::Device::Cpu, Ok(false), Vec::new()).unwrap()
        };
        let group = GROUPS.iter().find(|group| group.on_gpu && group.transport == Transport::Nixl).unwrap();
        let (mut report, timing) = (Report::default(), Timing { path: String::new(), time: Default::default() });
        report.heading(&profile(0, "ours"), &profile(gpu, boot_id)).unwrap();
        report.row(group, group.cases[0], &Row::RoundTrip(Ok(timing))).unwrap();
        report.checked.into_iter().filter(|name| name.starts_with("two")).collect()
    }

    #[test]
    fn two_gpus_and_two_hosts_count_only_if_they_differ() {
        assert!(checked_with(0, "ours").is_empty());
        assert_eq!(checked_with(1, "ours"), ["two GPUs"]);
        assert_eq!(checked_with(1, "theirs"), ["two GPUs", "two hosts"]);
    }
}
