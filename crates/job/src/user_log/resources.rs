//! What the user log says of a slot's resources.

use std::fmt::{self, Write};

use eyrie_classad::{Ad, Value};

use crate::attr;
use crate::values::{is_identifier, one_line};

const MAX_RESOURCES: usize = 32;
const HEADINGS: [&str; 3] = ["Usage", "Request", "Allocated"];

struct ResourceRow {
    label: String,
    /// One for each of [`HEADINGS`].
    figures: [String; 3],
    assigned: String,
}

/// The lines of an execute event: what the slot has of each resource.
pub(super) fn write_provisioned(job: &Ad, out: &mut String) -> fmt::Result {
    for name in resources(job) {
        if let Some(assigned) = assigned(job, name) {
            writeln!(out, "\tAssigned{name} = {assigned}")?;
        }
        writeln!(out, "\t{name} = {}", job.int(&format!("{name}Provisioned")).unwrap_or(0))?;
    }
    Ok(())
}

/// The table at the end of a run. Readers find its columns by where the headings end.
pub(super) fn write_usage(job: &Ad, out: &mut String) -> fmt::Result {
    let mut rows = rows(job);
    if rows.is_empty() {
        return Ok(());
    }
    let mut widths = [8, 8, 9];
    for (column, width) in widths.iter_mut().enumerate() {
        let has_fractions = rows.iter().any(|row| row.figures[column].contains('.'));
        for figure in rows.iter_mut().map(|row| &mut row.figures[column]) {
            if has_fractions && !figure.is_empty() && !figure.contains('.') {
                figure.push_str("   ");
            }
            *width = figure.len().max(*width);
        }
    }
    let last_heading = if rows.iter().all(|row| row.assigned.is_empty()) { "" } else { "Assigned" };
    let mut write_line = |start: fmt::Arguments, figures: [&str; 3], last: &str| {
        write!(out, "\t{start} :")?;
        for (figure, width) in figures.into_iter().zip(widths) {
            write!(out, " {figure:>width$}")?;
        }
        writeln!(out, " {last}")
    };
    write_line(format_args!("Partitionable Resources"), HEADINGS, last_heading)?;
    for ResourceRow { label, figures, assigned } in &rows {
        write_line(format_args!("   {label:<20}"), figures.each_ref().map(String::as_str), assigned)?;
    }
    Ok(())
}

fn rows(job: &Ad) -> Vec<ResourceRow> {
    let figure = |name: &str| match job.real(name).filter(|figure| figure.abs() < 1e15) {
        Some(figure) if figure.fract() != 0.0 => Some(format!("{figure:.2}")),
        figure => figure.map(|figure| format!("{figure:.0}")),
    };
    let usage_only = |label: String, name: &str| {
        Some(ResourceRow { label, figures: [figure(name)?, String::new(), String::new()], assigned: String::new() })
    };
    let mut rows = Vec::new();
    for name in resources(job) {
        let used = figure(&format!("{name}AverageUsage")).or_else(|| figure(&format!("{name}Usage")));
        let figures = [used, figure(&format!("Request{name}")), figure(&format!("{name}Provisioned"))];
        let label = match name {
            "Disk" => "Disk (KB)",
            "Memory" => "Memory (MB)",
            other => other,
        };
        let assigned = assigned(job, name).unwrap_or_default();
        rows.push(ResourceRow { label: label.into(), figures: figures.map(Option::unwrap_or_default), assigned });
        rows.extend(usage_only(format!("{name}Memory (MB)"), &format!("{name}MemoryUsage")));
    }
    if !rows.is_empty() {
        rows.extend(usage_only("TimeExecute (s)".into(), attr::ACTIVATION_EXECUTION_DURATION));
        rows.extend(usage_only("TimeSlotBusy (s)".into(), attr::ACTIVATION_DURATION));
    }
    rows
}

fn resources(job: &Ad) -> Vec<&str> {
    let names = job.iter().filter_map(|attribute| attribute.name().as_str().strip_suffix("Provisioned"));
    let mut names = Vec::from_iter(names.filter(|name| is_identifier(name)).take(MAX_RESOURCES));
    names.sort_unstable();
    names
}

/// The devices that the job was given of this resource, as a quoted string.
fn assigned(job: &Ad, resource: &str) -> Option<String> {
    let devices = job.string(&format!("Assigned{resource}")).filter(|devices| !devices.is_empty())?;
    Some(Value::from(one_line(&devices)).to_string())
}
