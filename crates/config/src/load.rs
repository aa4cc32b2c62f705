//! The order in which a config is put together. A later step overrides an earlier one.

use std::collections::HashSet;
use std::fmt::Display;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use pcre2::bytes::Regex;

use crate::input::ConfigInputError;
use crate::limits::{MAX_FILES, excerpt};
use crate::load_error::LoadProblem;
use crate::network::{ChosenAddresses, NoAddress, ProtocolSetting};
use crate::reader::{ConfigReader, IfAbsent};
use crate::source::RootConfig;
use crate::syntax::{leading_integer, list_items, strip_prefix_ignore_case};
use crate::table::KnobTable;
use crate::{ConfigSource, FromKnob, KnobOrigin, LoadError, condition, evaluate, templates};

pub(crate) struct LoadedConfig {
    pub(crate) source: ConfigSource,
    pub(crate) table: KnobTable,
    pub(crate) files: Vec<PathBuf>,
    pub(crate) warnings: Vec<String>,
}

pub(crate) fn load(
    source: &ConfigSource,
    subsystem: &str,
    local_name: Option<&str>,
) -> Result<LoadedConfig, LoadError> {
    let mut loader = ConfigLoader(ConfigReader::new(source, KnobTable::new(subsystem, local_name)));
    for (name, value) in &source.platform().system {
        loader.detected(name, value)?;
    }
    loader.detect_role_and_cpus()?;

    loader.read_root()?;
    loader.detect_host_name()?;
    loader.read_local_config()?;
    if matches!(source.root(), RootConfig::Process) {
        loader.read_user_file()?;
        loader.read_environment()?;
    }

    loader.read_persistent_config()?;
    for (name, value) in source.replaced() {
        if let Some(value) = value.as_ref().filter(|_| loader.0.table.origin(name).is_none()) {
            loader.detected(name, value)?;
        }
    }

    // These come last because settings steer them, and so that no setting can replace them.
    for (name, value) in &source.platform().process {
        loader.detected(name, value)?;
    }
    loader.detect_role_and_cpus()?;
    loader.detect_host_name()?;
    loader.detect_addresses()?;
    loader.default_the_domains()?;
    loader.use_automatic_templates()?;

    let ConfigReader { table, files, warnings, .. } = loader.0;
    Ok(LoadedConfig { source: source.clone(), table, files, warnings })
}

struct ConfigLoader<'a>(ConfigReader<'a>);

impl ConfigLoader<'_> {
    fn read_root(&mut self) -> Result<(), LoadError> {
        let source = self.0.source;
        match (source.root(), source.variable("CONDOR_CONFIG")) {
            (RootConfig::Text(text), _) => self.0.read_text("<Text>", text),
            (RootConfig::File(path), _) => self.read_root_file(path, ""),
            (RootConfig::Process, Some(name)) if name.eq_ignore_ascii_case("ONLY_ENV") || name == "/dev/null" => Ok(()),
            (RootConfig::Process, Some(command)) if command.ends_with('|') => self.0.read(command, IfAbsent::Fail("")),
            (RootConfig::Process, Some(name)) => {
                self.read_root_file(name.as_ref(), "; set CONDOR_CONFIG to a config file")
            }
            (RootConfig::Process, None) => {
                let usual = ["/etc/condor", "/usr/local/etc"].into_iter().map(Path::new);
                let directories = usual.chain(source.platform().condor_home.as_deref());
                let mut files = directories.map(|directory| directory.join("condor_config"));
                self.read_root_file(&files.find(|file| file.is_file()).ok_or(LoadProblem::NoRootFile)?, "")
            }
        }
    }

    fn read_root_file(&mut self, path: &Path, advice: &'static str) -> Result<(), LoadError> {
        if path.is_dir() {
            let error = ConfigInputError::Io(ErrorKind::IsADirectory.into());
            return Err(LoadProblem::Input { name: path.display().to_string(), error, advice }.into());
        }
        let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        self.detected("CONFIG_ROOT", directory.display())?;
        self.0.read_file(path, IfAbsent::Fail(advice))
    }

    fn read_local_config(&mut self) -> Result<(), LoadError> {
        let first = self.text("LOCAL_CONFIG_DIR")?;
        self.read_directories(&first)?;
        self.read_local_files()?;
        let second = self.text("LOCAL_CONFIG_DIR")?;
        if second == first { Ok(()) } else { self.read_directories(&second) }
    }

    fn read_directories(&mut self, list: &str) -> Result<(), LoadError> {
        const EXCLUDE: &str = "LOCAL_CONFIG_DIR_EXCLUDE_REGEXP";
        let need = self.need_for_local_files()?;
        let named_at = self.origin("LOCAL_CONFIG_DIR");
        for directory in list_items(list) {
            self.0.count_input()?;
            let pattern = self.text(EXCLUDE)?;
            let exclude = Regex::new(&pattern).map_err(|error| self.bad(EXCLUDE, &pattern, error))?;
            // As in stock, a directory that cannot be listed is passed over.
            let entries = fs::read_dir(directory).into_iter().flatten().flatten();
            let mut files = Vec::new();
            for entry in entries {
                let excluded = exclude.is_match(entry.file_name().as_bytes());
                let excluded = !pattern.is_empty() && excluded.map_err(|error| self.bad(EXCLUDE, &pattern, error))?;
                if !excluded && !entry.path().is_dir() && files.len() <= MAX_FILES {
                    files.push(entry.path());
                }
            }
            files.sort();
            for file in files {
                self.0.read_file(&file, need).map_err(|error| error.included_from(&named_at))?;
            }
        }
        Ok(())
    }

    /// A local file may change the list. The rest of the old list is then dropped, and no file is read twice.
    fn read_local_files(&mut self) -> Result<(), LoadError> {
        const FILES: &str = "LOCAL_CONFIG_FILE";
        let need = self.need_for_local_files()?;
        let mut done = HashSet::new();
        let mut list = self.text(FILES)?;
        'list: loop {
            let named_at = self.origin(FILES);
            let mut names: Vec<_> = if list.contains('|') { vec![&*list] } else { list_items(&list).collect() };
            names.retain(|name| !done.contains(*name));
            for name in names {
                self.0.read(name, need).map_err(|error| error.included_from(&named_at))?;
                done.insert(name.to_owned());
                let latest = self.text(FILES)?;
                if !latest.is_empty() && latest != list {
                    list = latest;
                    continue 'list;
                }
            }
            return Ok(());
        }
    }

    fn need_for_local_files(&mut self) -> Result<IfAbsent, LoadError> {
        const REQUIRE: &str = "REQUIRE_LOCAL_CONFIG_FILE";
        // For this knob stock looks only at the first letter.
        let required = match self.text(REQUIRE)?.bytes().next() {
            Some(b't' | b'T') => true,
            Some(b'f' | b'F') => false,
            _ => self.boolean(REQUIRE)?.unwrap_or(true),
        };
        let advice = "; create it, or set REQUIRE_LOCAL_CONFIG_FILE = false";
        Ok(if required { IfAbsent::Fail(advice) } else { IfAbsent::Skip })
    }

    fn read_user_file(&mut self) -> Result<(), LoadError> {
        let source = self.0.source;
        let name = self.text("USER_CONFIG_FILE")?;
        let home = source.platform().user_home.as_deref().or(source.variable("HOME").map(Path::new));
        match home {
            Some(home) if !name.is_empty() && !source.platform().is_root => {
                self.0.read_file(&home.join(".condor").join(name), IfAbsent::Skip)
            }
            _ => Ok(()),
        }
    }

    fn read_environment(&mut self) -> Result<(), LoadError> {
        for (variable, value) in self.0.source.environment() {
            let name = strip_prefix_ignore_case(variable, "_CONDOR_").unwrap_or_default().trim_ascii_end();
            if !name.is_empty() {
                let assigned = self.0.assign(name, value.trim_ascii_start(), &KnobOrigin::Environment);
                assigned.map_err(|limit| knob_error(variable, value, limit).at(&KnobOrigin::Environment))?;
            }
        }
        Ok(())
    }

    /// What `condor_config_val -set` has saved under HTCondor. It may deny someone access, so it is never passed over.
    fn read_persistent_config(&mut self) -> Result<(), LoadError> {
        if self.boolean("ENABLE_PERSISTENT_CONFIG")? != Some(true) {
            return Ok(());
        }
        let subsystem = self.0.table.subsystem().to_owned();
        let index = match (self.text(&format!("{subsystem}_CONFIG"))?, self.text("PERSISTENT_CONFIG_DIR")?) {
            (file, _) if !file.is_empty() => file,
            (_, folder) if !folder.is_empty() => format!("{folder}/.config.{subsystem}"),
            _ => return Ok(()),
        };
        if fs::metadata(&index).is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            return Ok(());
        }
        self.read_saved_settings(&index)?;
        let names = self.text("RUNTIME_CONFIG_ADMIN")?;
        list_items(&names).try_for_each(|name| self.read_saved_settings(&format!("{index}.{name}")))
    }

    fn read_saved_settings(&mut self, file: &str) -> Result<(), LoadError> {
        const KNOB: &str = "ENABLE_PERSISTENT_CONFIG";
        // Whoever could plant such a file could run programs as the daemons' user, which is often root.
        let trusted = [0, nix::unistd::getuid().as_raw()];
        if let Some(owner) = fs::metadata(file).map(|found| found.uid()).ok().filter(|owner| !trusted.contains(owner)) {
            let problem =
                format!("{file} belongs to user {owner}; it must be root's, or that of the user who starts Eyrie");
            return Err(self.bad(KNOB, "true", problem));
        }
        let named_at = self.origin(KNOB);
        self.0.read_file(file.as_ref(), IfAbsent::Fail("")).map_err(|error| error.included_from(&named_at))
    }

    fn detect_role_and_cpus(&mut self) -> Result<(), LoadError> {
        let source = self.0.source;
        let subsystem = self.0.table.subsystem().to_owned();
        self.detected("SUBSYSTEM", &subsystem)?;
        self.detected("LOCALNAME", self.0.table.local_name().map_or(subsystem, str::to_owned))?;

        let platform = source.platform();
        let count_threads = self.boolean("COUNT_HYPERTHREAD_CPUS")?.unwrap_or(true);
        let cpus = if count_threads { platform.threads } else { platform.cores };
        self.detected("DETECTED_CPUS", cpus)?;
        // A glidein gets only the part of a machine that its batch system grants.
        let granted = ["OMP_THREAD_LIMIT", "SLURM_CPUS_ON_NODE"].into_iter().filter_map(|name| source.variable(name));
        let granted = granted.filter_map(|limit| usize::try_from(leading_integer(limit)?).ok());
        match granted.filter(|limit| (1..cpus).contains(limit)).min() {
            Some(limit) => self.detected("DETECTED_CPUS_LIMIT", limit),
            None => Ok(()),
        }
    }

    fn detect_host_name(&mut self) -> Result<(), LoadError> {
        let given = self.text("NETWORK_HOSTNAME")?;
        let domain = self.text("DEFAULT_DOMAIN_NAME")?;
        let no_dns = self.boolean("NO_DNS")?.unwrap_or(false);
        let name = if !given.is_empty() {
            given
        } else if no_dns {
            self.addresses()?.ok().and_then(|addresses| addresses.as_host_name(&domain)).unwrap_or_default()
        } else {
            self.0.source.network().canonical_name().to_owned()
        };
        self.detected("HOSTNAME", name.split('.').next().unwrap_or_default())?;
        if name.contains('.') || name.is_empty() || domain.is_empty() {
            self.detected("FULL_HOSTNAME", name)
        } else {
            self.detected("FULL_HOSTNAME", format_args!("{name}.{}", domain.strip_prefix('.').unwrap_or(&domain)))
        }
    }

    /// Without an address a config is still of use to tools, so that is only a warning here.
    fn detect_addresses(&mut self) -> Result<(), LoadError> {
        if self.0.table.read("FULL_HOSTNAME") == Some("") {
            let advice = "this host has no name; with NO_DNS, set DEFAULT_DOMAIN_NAME or NETWORK_HOSTNAME";
            self.0.warn(self.origin("NO_DNS"), advice);
        }
        let addresses = match self.addresses()? {
            Ok(addresses) => addresses,
            Err(problem) => {
                self.0.warn(self.origin("NETWORK_INTERFACE"), problem);
                return Ok(());
            }
        };
        let main = addresses.v4.unwrap_or(addresses.best);
        self.detected("IP_ADDRESS", main)?;
        self.detected("IP_ADDRESS_IS_IPV6", main.is_ipv6())?;
        for (name, knob, address) in
            [("IPV4_ADDRESS", "ENABLE_IPV4", addresses.v4), ("IPV6_ADDRESS", "ENABLE_IPV6", addresses.v6)]
        {
            let problem = match (self.protocol(knob)?, address) {
                (None, _) => Some("must be true, false or auto"),
                (Some(ProtocolSetting::On), None) => Some("is true, but NETWORK_INTERFACE selects no such address"),
                (Some(ProtocolSetting::Off), Some(_)) => Some("is false, but NETWORK_INTERFACE is such an address"),
                _ => None,
            };
            if let Some(problem) = problem {
                self.0.warn(self.origin(knob), format_args!("{knob} {problem}"));
            }
            if let Some(address) = address {
                self.detected(name, address)?;
            }
        }
        Ok(())
    }

    fn addresses(&mut self) -> Result<Result<ChosenAddresses, NoAddress>, LoadError> {
        let patterns = self.text("NETWORK_INTERFACE")?;
        let v4 = self.protocol("ENABLE_IPV4")?.unwrap_or(ProtocolSetting::Auto);
        let v6 = self.protocol("ENABLE_IPV6")?.unwrap_or(ProtocolSetting::Auto);
        Ok(self.0.source.network().choose(&patterns, v4, v6))
    }

    fn protocol(&mut self, knob: &str) -> Result<Option<ProtocolSetting>, LoadError> {
        let text = self.text(knob)?;
        if text.eq_ignore_ascii_case("auto") {
            return Ok(Some(ProtocolSetting::Auto));
        }
        Ok(evaluate::boolean(&text).map(|on| if on { ProtocolSetting::On } else { ProtocolSetting::Off }))
    }

    fn default_the_domains(&mut self) -> Result<(), LoadError> {
        for name in ["UID_DOMAIN", "FILESYSTEM_DOMAIN"] {
            if self.text(name)?.is_empty() {
                let host = self.text("FULL_HOSTNAME")?;
                self.detected(name, host)?;
            }
        }
        Ok(())
    }

    /// `AUTO_USE_CATEGORY_Name = condition` uses a template once everything else is known.
    fn use_automatic_templates(&mut self) -> Result<(), LoadError> {
        const PREFIX: &str = "AUTO_USE_";
        for knob in self.0.table.names_starting_with(PREFIX) {
            let Some((category, name)) = knob[PREFIX.len()..].split_once('_') else { continue };
            let at = self.origin(&knob);
            let wanted = condition::test_condition(&self.text(&knob)?, &self.0.table);
            match wanted.and_then(|wanted| wanted.then(|| templates::find(category, name)).transpose()) {
                Ok(Some(template)) => self.0.use_template(template, "", &at)?,
                Ok(None) => {}
                Err(cause) => self.0.warn(&at, cause),
            }
        }
        Ok(())
    }

    fn detected(&mut self, name: &str, value: impl Display) -> Result<(), LoadError> {
        Ok(self.0.table.set(name, value.to_string(), KnobOrigin::Detected)?)
    }

    /// The expanded value as it stands; empty when undefined.
    fn text(&mut self, name: &str) -> Result<String, LoadError> {
        self.0.source.note_asked(name);
        let raw = self.0.table.read(name).unwrap_or_default().to_owned();
        let at = self.origin(name);
        self.0.expand(&raw, &at).map_err(|limit| self.bad(name, &raw, limit))
    }

    fn boolean(&mut self, name: &str) -> Result<Option<bool>, LoadError> {
        let text = self.text(name)?;
        (!text.is_empty()).then(|| bool::from_knob(&text).map_err(|problem| self.bad(name, &text, problem))).transpose()
    }

    fn origin(&self, name: &str) -> KnobOrigin {
        self.0.table.explain(name).map_or(KnobOrigin::Default, |setting| setting.origin)
    }

    fn bad(&self, name: &str, value: &str, problem: impl Display) -> LoadError {
        knob_error(name, value, problem).at(&self.origin(name))
    }
}

fn knob_error(name: &str, value: &str, problem: impl Display) -> LoadProblem {
    LoadProblem::Knob { name: excerpt(name), value: excerpt(value), problem: problem.to_string() }
}
