//! What the tests of the benchmarks share.

use std::process::{Command, Output};
use std::sync::Mutex;

use serde_json::Value;

use crate::running::spinlane;

pub fn has_cores(count: usize) -> bool {
    std::thread::available_parallelism().unwrap().get() >= count
}

/// A benchmark that measures as briefly as it can.
pub fn bench(arguments: &[&str]) -> Command {
    let mut command = spinlane(&["bench"]);
    command.args(arguments).args(["--seconds", "0.001"]);
    command
}

/// The output and the remarks of a benchmark that succeeds. One runs at a time, since each pins itself to the same cores.
/// It has no deadline, since on a loaded machine each message waits for a time slice. Its own waits all end.
pub fn run(command: &mut Command) -> (String, String) {
    static CORES: Mutex<()> = Mutex::new(());
    let _turn = CORES.lock();
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [out, err] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(status.success(), "{err}");
    (out, err)
}

/// The same with the output as rows.
pub fn rows(command: &mut Command) -> (Vec<Value>, String) {
    let (out, err) = run(command.arg("--json"));
    (out.lines().map(|line| serde_json::from_str(line).unwrap()).collect(), err)
}

/// One field of a case's rows.
pub fn column(rows: &[Value], case: &str, name: &str) -> Vec<Value> {
    rows.iter().filter(|row| row["case"] == case).map(|row| row[name].clone()).collect()
}
