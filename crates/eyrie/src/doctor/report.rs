//! The doctor's findings, for a terminal or as JSON.

use std::io::{self, BufWriter, Write};

use eyrie_config::{ConfigFinding, KnobOrigin, Severity};
use eyrie_doctor::JoinStepResult;
use eyrie_terminal::{Colour, paint, printable, printable_json, table};
use serde_json::json;

pub(super) fn print(findings: &[ConfigFinding], steps: &[JoinStepResult], as_json: bool) -> io::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    if as_json {
        let report = json!({"findings": Vec::from_iter(findings.iter().map(to_json)), "steps": steps});
        writeln!(out, "{}", printable_json(&format!("{report:#}")))?;
        return out.flush();
    }
    if !steps.is_empty() {
        let row = |tried: &JoinStepResult| {
            [tried.knob, &tried.server, tried.step, tried.status.word(), &tried.detail].map(String::from).into()
        };
        table(&mut out, &["For", "Server", "Step", "Status", "Detail"], steps.iter().map(row))?;
        writeln!(out)?;
    }
    // A tree of forty sub-collectors has the same finding forty times.
    for alike in findings.chunk_by(|a, b| (a.severity, &a.message) == (b.severity, &b.message)) {
        let (word, colour) = style(alike[0].severity);
        for ConfigFinding { knob, origin, .. } in alike {
            let place = origin.as_ref().map_or(String::new(), |origin| format!(" ({origin})"));
            writeln!(
                out,
                "{}: {}",
                paint(word, colour),
                printable(&format!("{}{place}", knob.as_deref().unwrap_or("config")))
            )?;
        }
        for line in alike[0].message.lines() {
            writeln!(out, "  {}", printable(line))?;
        }
        for same in alike.chunk_by(|a, b| a.fix == b.fix) {
            writeln!(out, "  Fix: {}", printable(&same[0].fix))?;
        }
        writeln!(out)?;
    }
    let count = |severity| findings.iter().filter(|finding| finding.severity == severity).count();
    writeln!(out, "Errors: {}. Warnings: {}.", count(Severity::Error), count(Severity::Warning))?;
    out.flush()
}

fn to_json(ConfigFinding { severity, check, knob, origin, message, fix }: &ConfigFinding) -> serde_json::Value {
    let (file, line) = origin.as_ref().and_then(KnobOrigin::place).unzip();
    json!({"severity": style(*severity).0, "check": check, "knob": knob, "file": file, "line": line, "message": message, "fix": fix})
}

fn style(severity: Severity) -> (&'static str, Colour) {
    match severity {
        Severity::Error => ("error", Colour::Red),
        Severity::Warning => ("warning", Colour::Yellow),
        Severity::Info => ("info", Colour::Blue),
    }
}
