//! The negotiators' reports about a job and about idle cores, for a terminal.

use std::collections::BTreeMap;
use std::io::{self, Write};

use eyrie_client::why::NegotiatorReports;
use eyrie_terminal::{printable, table};
use eyrie_why::{ClauseCount, IdleReport, JobReport, RequestMultiplier, SlotCounts, WaitReason};

use crate::output::rounded;

pub(super) fn job(out: &mut dyn Write, reports: &NegotiatorReports<JobReport>) -> io::Result<()> {
    let report = &reports.first;
    let part = |lead, name: &Option<String>| name.as_ref().map_or(String::new(), |name| format!(" {lead} {name}"));
    let whose = part("of", &report.submitter);
    let home = part("at", &report.schedd);
    write_line(out, &format!("Job {}{whose}{home}: {}", report.job, report.reason))?;
    write_line(out, &report.explanation)?;
    if !report.suggestions.is_empty() {
        writeln!(out, "\nThe smallest changes:")?;
        for suggestion in &report.suggestions {
            write_line(out, &format!("  {}", suggestion.text))?;
        }
    }
    if let Some(slots) = report.slots.as_ref().filter(|slots| slots.examined > 0) {
        writeln!(out, "\n{}", slot_summary(slots))?;
        write_clauses(out, "The job's clause", &report.job_clauses)?;
        write_clauses(out, "The slots' clause", &report.slot_clauses)?;
    }
    let name = |report: &JobReport| report.negotiator.clone().unwrap_or_default();
    let mut notes = report.notes.clone();
    if !reports.others.is_empty() {
        notes.push(format!("This is the answer of the negotiator {}.", name(report)));
    }
    notes.extend(
        reports.others.iter().map(|other| format!("{} says {}: {}", name(other), other.reason, other.explanation)),
    );
    write_notes(out, &notes)
}

fn slot_summary(slots: &SlotCounts) -> String {
    let states = [
        (slots.free, "free"),
        (slots.busy, "busy"),
        (slots.offline, "offline"),
        (slots.other_ip_version, "of another IP version"),
        (slots.excluded, "outside the slot constraint"),
    ];
    let states: Vec<_> =
        states.iter().filter(|(count, _)| *count > 0).map(|(count, state)| format!("{count} {state}")).collect();
    let states = if states.is_empty() { String::new() } else { format!(" ({})", states.join(", ")) };
    format!(
        "Slots: {}; accepted by the job: {}; accepting it too: {}{states}",
        slots.examined, slots.accepted_by_job, slots.matching
    )
}

fn write_clauses(mut out: &mut dyn Write, heading: &str, counts: &[ClauseCount]) -> io::Result<()> {
    if counts.is_empty() {
        return Ok(());
    }
    let row = |count: &ClauseCount| {
        let values: Vec<_> = count.job_values.iter().map(|(name, value)| format!("{name} = {value}")).collect();
        let values = if values.is_empty() { String::new() } else { format!("  [{}]", values.join(", ")) };
        vec![
            count.removes.to_string(),
            count.alone.to_string(),
            count.within.clone(),
            format!("{}{values}", count.clause),
        ]
    };
    writeln!(out)?;
    table(&mut out, &["Removes", "Alone", "In", heading], counts.iter().map(row))
}

pub(super) fn idle(mut out: &mut dyn Write, reports: &NegotiatorReports<IdleReport>) -> io::Result<()> {
    for (index, report) in [&reports.first].into_iter().chain(&reports.others).enumerate() {
        if !reports.others.is_empty() {
            write!(out, "{}", if index == 0 { "" } else { "\n" })?;
            write_line(out, &format!("Negotiator {}", report.negotiator.as_deref().unwrap_or_default()))?;
        }
        let IdleReport { idle_cores, total_cores, idle_jobs, offered_jobs, requests, .. } = report;
        writeln!(
            out,
            "Idle cores: {} of {}. Idle jobs: {idle_jobs}; offered by their schedds: {offered_jobs}; requests: {requests}.",
            rounded(*idle_cores),
            rounded(*total_cores)
        )?;
        if !report.sites.is_empty() {
            let mut causes: Vec<_> = report.causes.iter().collect();
            causes.sort_by(|a, b| b.1.total_cmp(a.1));
            let row = |site: &str, idle: f64, own: &BTreeMap<WaitReason, f64>| {
                let cells = causes.iter().map(|(cause, _)| own.get(cause).map_or("-".into(), |&idle| rounded(idle)));
                [site.into(), rounded(idle)].into_iter().chain(cells).collect()
            };
            let names: Vec<_> = causes.iter().map(|(cause, _)| cause.to_string()).collect();
            let headings: Vec<_> = ["Site", "Idle"].into_iter().chain(names.iter().map(String::as_str)).collect();
            let total = (report.sites.len() > 1).then(|| row("Total", *idle_cores, &report.causes));
            writeln!(out)?;
            table(
                &mut out,
                &headings,
                report.sites.iter().map(|site| row(&site.site, site.idle_cores, &site.causes)).chain(total),
            )?;
        }
        for found in &report.multipliers {
            write_multiplier(out, found)?;
        }
        write_notes(out, &report.notes)?;
    }
    Ok(())
}

fn write_multiplier(out: &mut dyn Write, found: &RequestMultiplier) -> io::Result<()> {
    let RequestMultiplier { requests, without, idle_jobs, .. } = found;
    let attributes = found.attributes.join(" with ");
    let users = found.submitters.join(", ");
    let effect = format!("{requests} requests could be {without} ({idle_jobs} idle jobs of {users})");
    writeln!(out)?;
    write_line(out, &format!("{attributes} multiplies the autoclusters: {effect}."))?;
    write_line(out, &found.advice)
}

fn write_notes(out: &mut dyn Write, notes: &[String]) -> io::Result<()> {
    if !notes.is_empty() {
        writeln!(out)?;
    }
    for note in notes {
        write_line(out, &format!("Note: {note}"))?;
    }
    Ok(())
}

fn write_line(out: &mut dyn Write, text: &str) -> io::Result<()> {
    writeln!(out, "{}", printable(text))
}

#[cfg(test)]
mod tests {
    use eyrie_why::{JobOrCluster, SiteIdleReport, Suggestion};

    use super::*;

    fn printed<Report>(
        print: fn(&mut dyn Write, &NegotiatorReports<Report>) -> io::Result<()>,
        first: Report,
    ) -> String {
        let mut out = Vec::new();
        print(&mut out, &NegotiatorReports { first, others: Vec::new() }).unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn a_job_report_leads_with_the_reason_and_spells_out_control_characters() {
        let mut report = JobReport::new(
            JobOrCluster { cluster: 12, process: Some(0) },
            WaitReason::JobRequirements,
            "None\x1b[2J.".into(),
        );
        report.submitter = Some("ann@x".into());
        report.slots = Some(SlotCounts { total: 5, examined: 5, ..SlotCounts::default() });
        report.suggestions.push(Suggestion { text: "less would match".into(), changes: Vec::new(), slots: 1 });
        let job_values = [("Least".into(), "\"a\nb\"".into())].into();
        let clause = "Memory > Least".into();
        let within = "Requirements".into();
        report.job_clauses.push(ClauseCount { clause, within, removes: 5, alone: 4, job_values });
        let expected = r#"Job 12.0 of ann@x: job_requirements
None\u{1b}[2J.

The smallest changes:
  less would match

Slots: 5; accepted by the job: 0; accepting it too: 0

Removes  Alone  In            The job's clause
5        4      Requirements  Memory > Least  [Least = "a\nb"]
"#;
        assert_eq!(printed(job, report), expected);
    }

    #[test]
    fn idle_cores_have_a_row_for_each_site_and_a_column_for_each_cause() {
        let site = |site: &str, cause, idle_cores| SiteIdleReport {
            site: site.into(),
            idle_cores,
            causes: [(cause, idle_cores)].into(),
        };
        let report = IdleReport {
            total_cores: 20.0,
            idle_cores: 8.5,
            causes: [(WaitReason::Retiring, 0.5), (WaitReason::ShortOfMemory, 8.0)].into(),
            sites: vec![site("north", WaitReason::ShortOfMemory, 8.0), site("south\r", WaitReason::Retiring, 0.5)],
            ..IdleReport::default()
        };
        let expected = r"Idle cores: 8.5 of 20. Idle jobs: 0; offered by their schedds: 0; requests: 0.

Site     Idle  short_of_memory  retiring
north    8     8                -
south\r  0.5   -                0.5
Total    8.5   8                0.5
";
        assert_eq!(printed(idle, report), expected);
    }
}
