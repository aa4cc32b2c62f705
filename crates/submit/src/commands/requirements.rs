//! `Requirements` and `Rank`: what the user wrote, and the clauses that follow from the rest of the job.

use std::collections::{BTreeSet, HashSet};

use eyrie_classad::{Ad, Expr, ReferenceScope, Value};
use eyrie_job::attr;

use super::container::ContainerNeeds;
use super::files::scheme;
use super::program::SubmitUniverse;
use super::resources::is_resource;
use crate::SubmitError;
use crate::draft::JobDraft;
use crate::line::{list, strip_prefix_any_case};

const SYSTEM_NAMES: [&str; 6] = ["opsys", "opsysandver", "opsyslongname", "opsysshortname", "opsysname", "opsyslegacy"];
const SAME_DOMAIN: &str = "(TARGET.FileSystemDomain == MY.FileSystemDomain)";
/// From that release on, a worker finds the disk for a job by itself.
const ENOUGH_DISK: &str = r#"(versionGE(split(TARGET.CondorVersion)[1], "25.12.0") || (TARGET.Disk >= RequestDisk))"#;

struct RequirementClauses<'a> {
    job: &'a Ad,
    all: Vec<String>,
    /// The slot's attributes that the user tests, in lower case. Most of them then get no clause.
    tested: HashSet<String>,
}

/// Adds `Rank` and `Requirements`, which depend on all the rest, and gives the finished ad.
pub(super) fn add(
    draft: &mut JobDraft,
    universe: SubmitUniverse,
    container: Option<&ContainerNeeds>,
) -> Result<Ad, SubmitError> {
    let settings = draft.settings;
    let additions = if matches!(universe, SubmitUniverse::Scheduler | SubmitUniverse::Grid) {
        &settings.other
    } else {
        &settings.vanilla
    };
    let job = draft.ad.build();
    let mut finished = job.edit();

    let rank = draft.find(&["rank", "preferences"])?.map(|line| line.expr()).transpose()?;
    if job.attribute(attr::RANK).is_none() || rank.is_some() && draft.macros.origin("MY.Rank").is_none() {
        let text = match (rank.as_ref().or(additions.default_rank.as_ref()), &additions.rank) {
            (Some(rank), Some(added)) => format!("({rank}) + ({added})"),
            (Some(rank), None) | (None, Some(rank)) => rank.to_string(),
            (None, None) => "0.0".into(),
        };
        finished.set_expr(attr::RANK, &Expr::parse(&text).map_err(|why| draft.error(format_args!("rank: {why}")))?);
    }

    let own = draft.find(&["requirements"])?;
    if draft.macros.origin("MY.Requirements").is_some() {
        if let Some(line) = &own {
            draft.notes.warn(&line.origin, "+Requirements replaces this line; keep one of them");
        }
        return Ok(finished.build());
    }
    if universe == SubmitUniverse::Grid {
        if let Some(line) = &own {
            draft.notes.warn(&line.origin, "an EC2 job is not matched, so this has no effect");
        }
        return Ok(finished.set(attr::REQUIREMENTS, true).build());
    }
    let mut clauses = RequirementClauses { job: &job, all: Vec::new(), tested: HashSet::new() };
    if let Some(line) = own {
        clauses.add_written(&line.expr()?);
        if clauses.tests("requirements") {
            return Err(line.error("this refers to itself; to extend an earlier line, write $(requirements)"));
        }
    }
    if let Some(added) = &additions.requirements {
        clauses.add_written(added);
    }
    if !clauses.tests("arch") {
        clauses.add(format!("(TARGET.Arch == {})", Value::from(&*settings.arch)));
    }
    match container {
        Some(container) => {
            for &need in &container.needs {
                clauses.add(need);
            }
        }
        None if SYSTEM_NAMES.iter().any(|name| clauses.tests(name)) => {}
        None => clauses.add(format!("(TARGET.OpSys == {})", Value::from(&*settings.opsys))),
    }
    clauses.standard_resources(universe);
    clauses.custom_resources(settings.requires_custom_resources);
    if universe != SubmitUniverse::Scheduler {
        let methods = url_methods(&job);
        if let Some(signed) = methods.iter().find(|method| ["s3", "gs"].contains(&method.as_str())) {
            return Err(draft.error(format_args!("Eyrie cannot sign {signed}:// URLs; use a presigned https:// URL")));
        }
        if clauses.transfer(&methods) && !methods.is_empty() {
            finished.set(attr::WANT_TRANSFER_PLUGIN_METHODS, Vec::from_iter(methods).join(","));
        }
    }
    if job.boolean(attr::WANT_FT_ON_CHECKPOINT) == Some(true) && !clauses.tests("hasselfcheckpointtransfers") {
        clauses.add("TARGET.HasSelfCheckpointTransfers");
    }
    let all = Expr::parse(&clauses.all.join(" && ")).map_err(|why| draft.error(format_args!("requirements: {why}")))?;
    Ok(finished.set_expr(attr::REQUIREMENTS, &all).build())
}

impl RequirementClauses<'_> {
    fn add(&mut self, clause: impl Into<String>) {
        self.all.push(clause.into());
    }

    fn add_written(&mut self, expr: &Expr) {
        expr.references(&mut |side, name| {
            if side != ReferenceScope::My || name.is(attr::REQUIREMENTS) {
                self.tested.insert(name.as_str().to_ascii_lowercase());
            }
        });
        self.add(format!("({expr})"));
    }

    fn tests(&self, name: &str) -> bool {
        self.tested.contains(name)
    }

    /// Whether the job has this request, and it is not a plain number that every slot satisfies.
    fn asks_over(&self, request: &str, least: f64) -> bool {
        self.job
            .attribute(request)
            .is_some_and(|amount| !amount.text().parse().is_ok_and(|amount: f64| amount <= least))
    }

    fn standard_resources(&mut self, universe: SubmitUniverse) {
        match (self.job.attribute(attr::REQUEST_DISK).is_some(), self.tests("disk")) {
            (false, true) => {}
            (false, false) => self.add("(TARGET.Disk >= DiskUsage)"),
            (true, false) if !self.asks_over(attr::REQUEST_DISK, 0.0) => {}
            (true, false) if universe != SubmitUniverse::Scheduler => self.add(ENOUGH_DISK),
            (true, _) => self.add("(TARGET.Disk >= RequestDisk)"),
        }
        if self.asks_over(attr::REQUEST_MEMORY, 1.0) {
            self.add("(TARGET.Memory >= RequestMemory)");
        }
        if self.asks_over(attr::REQUEST_CPUS, 1.0) && !self.tests("cpus") {
            self.add("(TARGET.Cpus >= RequestCpus)");
        }
    }

    /// GPUs get their clause even if the others do not.
    fn custom_resources(&mut self, wants_all: bool) {
        let job = self.job;
        let requests = job.iter().map(|attribute| attribute.name().as_str());
        let mut requests: Vec<_> =
            requests.filter_map(|name| Some((name, strip_prefix_any_case(name, "Request")?))).collect();
        requests.sort_by_key(|(name, _)| name.to_ascii_lowercase());
        for (request, resource) in requests {
            let lower = resource.to_ascii_lowercase();
            let is_custom = is_resource(resource) && !["cpus", "disk", "memory"].contains(&&*lower);
            if !is_custom || self.tests(&lower) || !(wants_all || lower == "gpus") {
                continue;
            }
            let value = job.value(request);
            if value.as_str().is_some_and(|pattern| !pattern.is_empty()) {
                self.add(format!("regexp({request}, TARGET.{resource})"));
            } else if matches!(value, Value::Undefined)
                || value.as_real().is_some_and(|amount| amount > 0.0) && !matches!(value, Value::Bool(_))
            {
                self.add(match job.attribute(&format!("Require{resource}")) {
                    Some(_) => format!("(countMatches(MY.Require{resource}, TARGET.Available{resource}) >= {request})"),
                    None => format!("(TARGET.{resource} >= {request})"),
                });
            }
        }
    }

    /// Adds the clause about file transfer. Says whether it asks for a worker that transfers files.
    fn transfer(&mut self, methods: &BTreeSet<String>) -> bool {
        let job = self.job;
        let should = job.string(attr::SHOULD_TRANSFER_FILES).unwrap_or_default().to_ascii_uppercase();
        let may_share = should != "YES" && !self.tests("filesystemdomain");
        if should == "NO" || self.tests("hasfiletransfer") || self.tests("hasjobtransferplugins") {
            if should == "NO" && may_share {
                self.add(SAME_DOMAIN);
            }
            return false;
        }
        let has_plugins = job.string(attr::TRANSFER_PLUGINS).is_some();
        let mut needs =
            vec![String::from(if has_plugins { "TARGET.HasJobTransferPlugins" } else { "TARGET.HasFileTransfer" })];
        if job.attribute(attr::TRANSFER_CHECKPOINT).is_some()
            || job.boolean(attr::PRESERVE_RELATIVE_PATHS) == Some(true)
            || job.string(attr::WHEN_TO_TRANSFER_OUTPUT).is_some_and(|when| when == "ON_SUCCESS")
        {
            needs.push(r#"versioncmp(split(TARGET.CondorVersion)[1], "8.9.7") >= 0"#.into());
        }
        if !self.tests("hasfiletransferpluginmethods") {
            needs.extend(
                methods
                    .iter()
                    .map(|method| format!("stringListIMember(\"{method}\", TARGET.HasFileTransferPluginMethods)")),
            );
        }
        let needs = format!("({})", needs.join(" && "));
        self.add(if may_share { format!("({SAME_DOMAIN} || {needs})") } else { needs });
        true
    }
}

/// The transfer methods that the job's URLs need and its own plugins do not offer, in lower case.
fn url_methods(job: &Ad) -> BTreeSet<String> {
    let text = |name| job.string(name).unwrap_or_default();
    let inputs = text(attr::TRANSFER_INPUT);
    let destination = text(attr::OUTPUT_DESTINATION);
    let remaps = text(attr::TRANSFER_OUTPUT_REMAPS);
    let remapped = remaps.split(';').filter_map(|remap| Some(remap.split_once('=')?.1));
    let urls = inputs.split(',').chain([&*destination]).chain(remapped);
    let mut methods: BTreeSet<_> =
        urls.filter_map(|url| scheme(url.trim_ascii())).map(str::to_ascii_lowercase).collect();
    for (offered, _) in
        text(attr::TRANSFER_PLUGINS).to_ascii_lowercase().split(';').filter_map(|plugin| plugin.split_once('='))
    {
        for method in list(offered) {
            methods.remove(method);
        }
    }
    methods
}
