//! What a scenario found: figures, checks and a verdict, for a terminal and for files.

use std::fs;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Context;
use eyrie_terminal::{printable, printable_json, table};
use serde::Serialize;
use serde_json::{Value, json};

use super::chart::LineChart;
use super::figure::figure;
use super::options::BenchOptions;

#[derive(Default)]
pub(super) struct BenchReport {
    scenario: &'static str,
    pub(super) figures: Value,
    checks: Vec<BenchCheck>,
    /// Each with the stem of its file's name.
    pub(super) charts: Vec<(&'static str, LineChart)>,
    pub(super) headings: &'static [&'static str],
    pub(super) rows: Vec<Vec<String>>,
    pub(super) notes: Vec<String>,
    /// What is not real, if that is not the usual pool.
    pub(super) simulated: Option<Value>,
}

#[derive(Serialize)]
struct BenchCheck {
    /// An `answer` is right or wrong on any machine; a `target` depends on speed or size.
    kind: &'static str,
    what: String,
    found: String,
    passed: bool,
}

impl BenchReport {
    pub(super) fn new(scenario: &'static str) -> Self {
        Self { scenario, ..Self::default() }
    }

    /// Records a check of correctness, which passes unless there is a `fault`.
    pub(super) fn answer(&mut self, what: impl Into<String>, fault: Option<String>) {
        let what = what.into();
        let passed = fault.is_none();
        self.checks.push(BenchCheck { kind: "answer", what, found: fault.unwrap_or("yes".into()), passed });
    }

    /// Records a check that a figure is at most `most`.
    pub(super) fn target(&mut self, what: &str, found: Option<f64>, most: f64, unit: &str) {
        let passed = found.is_some_and(|found| found <= most);
        self.judge(format!("{what}: at most {} {unit}", figure(Some(most))), found, unit, passed);
    }

    pub(super) fn target_at_least(&mut self, what: &str, found: f64, least: f64, unit: &str) {
        self.judge(format!("{what}: at least {} {unit}", figure(Some(least))), Some(found), unit, found >= least);
    }

    fn judge(&mut self, what: String, found: Option<f64>, unit: &str, passed: bool) {
        self.checks.push(BenchCheck { kind: "target", what, found: format!("{} {unit}", figure(found)), passed });
    }

    /// Writes the JSON and the charts, prints the report, and gives the command's exit status.
    pub(super) fn publish(self, options: &BenchOptions) -> anyhow::Result<ExitCode> {
        let passed = self.checks.iter().all(|check| check.passed);
        let whole = json!({
            "scenario": self.scenario,
            "passed": passed,
            "checks": self.checks,
            "figures": self.figures,
            "notes": self.notes,
            "simulated": self.simulated.clone().unwrap_or_else(|| json!({
                "glideins": "tasks of `eyrie bench` on the server's machine, with real sockets and sessions",
                "ads": if options.ads.is_some() { "grown from a dump of a real pool" } else { "generated" },
                "schedds": "they negotiate, and claim nothing",
                "network": "loopback; any round trip is a pause in the swarm, with no loss or slow start",
            })),
            "method": options.method,
            "seed": options.seed,
            "eyrie": { "version": env!("CARGO_PKG_VERSION"), "debug_build": cfg!(debug_assertions) },
            "machine": machine(),
            "time": jiff::Timestamp::now().strftime("%FT%TZ").to_string(),
        });
        let whole = printable_json(&format!("{whole:#}\n"));
        let charts = self.charts.iter().map(|(name, chart)| (format!("{name}.svg"), chart.to_string()));
        for (name, text) in charts.chain([(format!("{}.json", self.scenario), whole.clone())]) {
            let path = options.out.join(name);
            fs::write(&path, text).with_context(|| format!("cannot write {}; give another --out", path.display()))?;
        }
        let printed = if options.json { io::stdout().write_all(whole.as_bytes()) } else { self.print(passed, options) };
        // A reader that has gone must not turn a failure into a success.
        if !passed {
            return Ok(ExitCode::FAILURE);
        }
        printed?;
        Ok(ExitCode::SUCCESS)
    }

    fn print(&self, passed: bool, options: &BenchOptions) -> io::Result<()> {
        let out = &mut io::stdout().lock();
        if !self.rows.is_empty() {
            table(out, self.headings, self.rows.iter().cloned())?;
            writeln!(out)?;
        }
        let verdict = |passed| if passed { "pass" } else { "FAIL" };
        let rows =
            self.checks.iter().map(|check| vec![verdict(check.passed).into(), check.what.clone(), check.found.clone()]);
        table(out, &["Result", "Check", "Found"], rows)?;
        writeln!(out)?;
        for note in &self.notes {
            writeln!(out, "{}", printable(note))?;
        }
        if cfg!(debug_assertions) {
            writeln!(out, "This is a debug build, which is many times slower; build with --release to measure.")?;
        }
        writeln!(out, "{}: {}. The results are in {}", self.scenario, verdict(passed), options.out.display())
    }
}

fn machine() -> Value {
    let field = |file, name| {
        let text = fs::read_to_string(file).ok()?;
        Some(text.lines().find(|line| line.starts_with(name))?.split_once(':')?.1.trim().to_owned())
    };
    json!({
        "cores": std::thread::available_parallelism().ok(),
        "processor": field("/proc/cpuinfo", "model name"),
        "memory": field("/proc/meminfo", "MemTotal"),
    })
}
