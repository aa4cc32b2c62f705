//! What makes the job of a command do what the shell would: its files, its variables and its standard input.
//!
//! The submit language makes an ordinary job of the command, with all of the user's own commands applied. That job is then
//! changed to start through a [script](crate::script), and to be sent the files that its words [name](crate::named_files).

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use eyrie_classad::{Ad, AdBuilder, path_from_text, text_from_os};
use eyrie_job::{Universe, attr};
use eyrie_submit::SubmittedJob;
use eyrie_transfer::command::{self, SCRIPT_PREFIX, STDIN_SUFFIX, WORK_FOLDER};
use tempfile::TempPath;

use crate::environment::CommandEnvironment;
use crate::error::{CommandJobError, StdinError};
use crate::named_files::{self, NamedFileFinder, NamedFiles, fits_a_list, normalized};
use crate::script::{ProgramPlace, StartScript, with_line_breaks, without_line_breaks};
use crate::stdin::InheritedStdin;

const NULL_FILE: &str = "/dev/null";
const SHELLS: [&str; 5] = ["sh", "bash", "dash", "zsh", "ksh"];
/// A user who sets one of these has chosen HTCondor's rules for outputs.
const OWN_OUTPUT_RULES: [&str; 6] = [
    attr::TRANSFER_OUTPUT,
    attr::TRANSFER_OUTPUT_REMAPS,
    attr::OUTPUT_DESTINATION,
    attr::OUTPUT_DIRECTORY,
    attr::REMOTE_IWD,
    attr::SUCCESS_CHECKPOINT_EXIT_CODE,
];

/// How a command's jobs are made.
pub struct CommandJobOptions<'a> {
    /// The values of `--env`: `NAME` or `NAME=VALUE`.
    pub variables: &'a [OsString],
    /// Whether the shell's other variables are sent too, as `SUBMIT_ALLOW_GETENV` decides.
    pub allows_getenv: bool,
    /// A dry run writes nothing and reads no input.
    pub is_dry_run: bool,
    /// It is called before a standard input that may never end is read to its end, so that the user can be told.
    pub before_consuming_stdin: fn(),
}

/// Adapts the jobs of one command. Dropping it removes the files that it wrote, unless they are kept.
pub struct CommandJobs {
    /// Whether the user wrote the program's path, rather than a name to be found in `PATH`.
    has_path: bool,
    environment: CommandEnvironment,
    is_dry_run: bool,
    before_consuming_stdin: fn(),
    finder: NamedFileFinder,
    first: Option<FirstJob>,
    warnings: BTreeSet<String>,
    lacks_input: bool,
    names_home: bool,
    /// The script, and the copy of the standard input. They are removed unless they are kept.
    files: Vec<TempPath>,
}

struct FirstJob {
    /// Its ad as the submit language made it.
    plain: Ad,
    /// The cluster's ad as it is submitted.
    cluster: Ad,
    script: PathBuf,
    stdin: Option<PathBuf>,
}

/// The command's program.
struct CommandProgram {
    path: PathBuf,
    places: Vec<ProgramPlace>,
    is_sent: bool,
}

impl CommandJobs {
    /// `program` is the first word of the command.
    pub fn new(program: &str, options: CommandJobOptions) -> Result<Self, CommandJobError> {
        let CommandJobOptions { variables, allows_getenv, is_dry_run, before_consuming_stdin } = options;
        let environment = CommandEnvironment::choose(std::env::vars_os(), variables, allows_getenv)?;
        let mut warnings = BTreeSet::new();
        if !allows_getenv {
            warnings.insert("SUBMIT_ALLOW_GETENV is false, so the job gets only the variables that --env names".into());
        }
        if !environment.withheld.is_empty() {
            let names = environment.withheld.join(", ");
            warnings.insert(format!(
                "the job does not get variables that look like secrets, unless --env names them: {names}"
            ));
        }
        Ok(Self {
            has_path: program.contains('/'),
            environment,
            is_dry_run,
            before_consuming_stdin,
            finder: NamedFileFinder::new(),
            first: None,
            warnings,
            lacks_input: false,
            names_home: false,
            files: Vec::new(),
        })
    }

    /// Gives the job as it is submitted. Call it for each job of the cluster, in order.
    pub fn adapt(&mut self, job: SubmittedJob) -> Result<SubmittedJob, CommandJobError> {
        let plain = job.whole();
        let has_image = [attr::WANT_DOCKER, attr::WANT_CONTAINER].iter().any(|name| plain.boolean(name) == Some(true));
        if has_image || plain.attribute(attr::GRID_RESOURCE).is_some() {
            self.warnings
                .insert("in this universe a command gets no files, variables or input but those that you list".into());
            return Ok(job);
        }
        let folder = path_from_text(&plain.string(attr::IWD).unwrap_or_default());
        let folder = folder.canonicalize().map_err(|cause| CommandJobError::Folder { path: folder.clone(), cause })?;
        let program = self.program(&plain, &folder)?;
        let mut changes = Ad::builder();
        self.name_files(&plain, &folder, &program, &mut changes)?;

        let is_first = self.first.is_none();
        let first = match self.first.take() {
            Some(first) => {
                check_against_first(&plain, &first.plain)?;
                first
            }
            None => self.prepare(&job, &folder, &program)?,
        };
        let first = self.first.insert(first);
        changes
            .set(attr::CMD, &*text_from_os(&first.script))
            .set(attr::TRANSFER_EXECUTABLE, true)
            .set(attr::IWD, &*text_from_os(&folder));
        changes.set(command::PROGRAM, &*text_from_os(&program.path));
        // HTCondor's workers look for an input that has a relative path under its last name.
        let stdin = first.stdin.clone().or(stream(&plain, attr::IN).map(|path| folder.join(path)));
        if let Some(stdin) = stdin.filter(|_| first.stdin.is_some() || plain.boolean(attr::TRANSFER_IN) != Some(false))
        {
            changes.set(attr::IN, &*text_from_os(&stdin)).set(attr::TRANSFER_IN, true).set(attr::STREAM_IN, false);
        }
        let changes = changes.build();
        if is_first {
            first.cluster = job.cluster.edit().merge(&changes).build();
        }
        let mut own = job.own.edit();
        // What the first job changed, this one must undo unless it changes it too.
        let undone =
            [attr::SHOULD_TRANSFER_FILES, attr::REQUIREMENTS].into_iter().filter_map(|name| plain.attribute(name));
        for attribute in undone.filter(|old| changes.get(old.name()).is_none()).chain(changes.iter()) {
            match first.cluster.get(attribute.name()).is_some_and(|shared| shared.text() == attribute.text()) {
                true => own.remove(attribute.name().as_str()),
                false => own.copy(attribute.name().as_str(), attribute),
            };
        }
        Ok(SubmittedJob { cluster: first.cluster.clone(), own: own.build() })
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.warnings.iter().cloned()
    }

    /// What may explain why a job has failed.
    pub fn hints(&self) -> Vec<&'static str> {
        let shares = |first: &FirstJob| first.cluster.string(attr::SHOULD_TRANSFER_FILES).as_deref() == Some("NO");
        let files =
            "a worker that cannot see this folder has only the files that the command names; --transfer sends more";
        let input = "standard input was a pipe with nothing in it, so the job could not read any input";
        let hints = [(self.first.as_ref().is_some_and(|first| !shares(first)), files), (self.lacks_input, input)];
        hints.into_iter().filter_map(|(applies, hint)| applies.then_some(hint)).collect()
    }

    /// The jobs are, or may be, in the queue. Gives the files that must stay until they have left it.
    pub fn keep_files(&mut self) -> Vec<PathBuf> {
        self.files.drain(..).filter_map(|file| file.keep().ok()).collect()
    }

    fn program(&self, job: &Ad, folder: &Path) -> Result<CommandProgram, CommandJobError> {
        let path = normalized(&folder.join(path_from_text(&job.string(attr::CMD).unwrap_or_default())));
        let found = fs::symlink_metadata(&path).ok();
        let is_wanted = job.boolean(attr::TRANSFER_EXECUTABLE) != Some(false);
        let here = || ProgramPlace::At(path.clone());
        let copy = || ProgramPlace::CopyOf(path.clone());
        let (places, is_sent) = match path.strip_prefix(folder) {
            _ if text_from_os(&path).contains("$$") => {
                return Err(CommandJobError::MatchMacroInProgram);
            }
            _ if self.has_path && !is_wanted => (vec![here()], false),
            Ok(relative) if self.has_path => (vec![ProgramPlace::At(relative.into())], true),
            _ if self.has_path && named_files::is_system(&path) => (vec![here(), copy()], true),
            _ if self.has_path => (vec![copy()], true),
            // Systems differ in where they keep their programs. But another `python` than the user's own is not the same.
            _ if named_files::is_system(&path) => {
                (vec![here(), ProgramPlace::InPath(path.file_name().unwrap_or_default().into())], false)
            }
            _ if found.is_some_and(|found| found.is_file() && named_files::is_own(&found)) => {
                (vec![here(), copy()], true)
            }
            _ => (vec![here()], false),
        };
        let is_executable = path.metadata().is_ok_and(|found| found.permissions().mode() & 0o111 != 0);
        if is_sent && !is_executable {
            return Err(CommandJobError::NotExecutable(path));
        }
        Ok(CommandProgram { path, places, is_sent })
    }

    /// Sets the attributes that say which files go to a worker and come back.
    fn name_files(
        &mut self,
        job: &Ad,
        folder: &Path,
        program: &CommandProgram,
        ad: &mut AdBuilder,
    ) -> Result<(), CommandJobError> {
        let words = job.arguments().map_err(|why| CommandJobError::Arguments(why.to_string()))?;
        let mut named = NamedFiles::default();
        let is_shell = |path: &Path| SHELLS.iter().any(|shell| path.ends_with(shell));
        let has_shell = is_shell(&program.path) || words.iter().any(|word| is_shell(word.as_ref()));
        let mut marked = Vec::new();
        for (at, word) in words.iter().enumerate() {
            let option = at.checked_sub(1).map(|before| &words[before]);
            let is_script = has_shell && option.is_some_and(|option| option.starts_with('-') && option.ends_with('c'));
            let lines = with_line_breaks(word);
            marked.push(without_line_breaks(&self.finder.read_word(&lines, is_script, folder, &mut named)));
        }
        if job.string(attr::SHOULD_TRANSFER_FILES).as_deref() == Some("NO")
            || Universe::of(job) != Some(Universe::Vanilla)
        {
            return Ok(());
        }

        // What `--transfer` names from elsewhere arrives in the command's folder.
        let mut entries = Vec::new();
        let mut asked = BTreeSet::new();
        for entry in job.string(attr::TRANSFER_INPUT).unwrap_or_default().split(',').filter(|entry| !entry.is_empty()) {
            let path = normalized(&folder.join(path_from_text(entry)));
            if entry.contains("://") || entry.starts_with('/') && !path.starts_with(folder) {
                entries.push(entry.to_owned());
            } else {
                asked.insert(path);
            }
        }
        let must_transfer = !entries.is_empty() || nix::unistd::geteuid().is_root();
        named.inputs.extend(program.is_sent.then(|| program.path.clone()));
        let all = BTreeSet::from_iter(named.inputs.iter().chain(&asked).cloned());
        let is_within =
            |path: &Path, paths: &BTreeSet<PathBuf>| path.ancestors().skip(1).any(|above| paths.contains(above));
        let is_asked = |path: &PathBuf| {
            asked.contains(path) || is_within(path, &asked) || entries.contains(&text_from_os(path).into())
        };
        let inputs = Vec::from_iter(all.iter().filter(|path| !is_within(path, &all)));
        let Some(size) = self.finder.size(inputs.iter().copied().filter(|path| !is_asked(path))) else {
            return self.require_shared_files(job, must_transfer && !entries.is_empty(), ad);
        };
        self.names_home |= named.uses_home;
        for path in &named.foreign {
            self.warnings
                .insert(format!("{} is not yours and is not sent, so the worker must have it", path.display()));
        }

        let has_work_folder = has_work_folder(job);
        let mut more = Vec::new();
        for path in inputs {
            match path
                .strip_prefix(folder)
                .ok()
                .map(|name| text_from_os(name).into_owned())
                .filter(|name| fits_a_list(name))
            {
                Some(name) => entries.push(name),
                None if has_work_folder => more.push(path.as_path()),
                None if *path == program.path => {}
                None => {
                    self.warnings.insert(format!("{} cannot be sent to a job that lists its outputs", path.display()));
                }
            }
        }
        if program.is_sent && !program.path.starts_with(folder) && fits_a_list(&text_from_os(&program.path)) {
            // For a schedd that does not know the other list.
            entries.push(text_from_os(&program.path).into());
        }
        ad.set(attr::TRANSFER_INPUT, entries.join(",")).set(attr::PRESERVE_RELATIVE_PATHS, true);
        for (attribute, unit) in [(attr::DISK_USAGE, 1 << 10), (attr::TRANSFER_INPUT_SIZE_MB, 1 << 20)] {
            ad.set(attribute, job.int(attribute).unwrap_or(0).saturating_add(size.bytes.div_ceil(unit) as i64));
        }
        if must_transfer {
            ad.set(attr::SHOULD_TRANSFER_FILES, "YES");
        }
        if has_work_folder {
            let spare =
                command::fallback_folder(job.int(attr::CLUSTER_ID).unwrap_or(0), job.int(attr::PROC_ID).unwrap_or(0));
            ad.set(command::LAYOUT, command::LAYOUT_VERSION).set(attr::ARGUMENTS, join_arguments(&marked));
            ad.set(command::MORE_INPUTS, command::join_paths(more));
            ad.set(command::NAMED_OUTPUTS, command::join_paths(named.outputs.iter().map(PathBuf::as_path)));
            ad.set(attr::TRANSFER_OUTPUT, WORK_FOLDER)
                .set(attr::TRANSFER_OUTPUT_REMAPS, format!("{WORK_FOLDER}={spare}"));
        }
        Ok(())
    }

    /// For a command that names too much to send: the job may run only where its files are.
    fn require_shared_files(
        &mut self,
        job: &Ad,
        must_transfer: bool,
        ad: &mut AdBuilder,
    ) -> Result<(), CommandJobError> {
        let what =
            CommandJobError::TooMuchToSend { max_gib: named_files::MAX_BYTES >> 30, max_files: named_files::MAX_FILES };
        if must_transfer || job.string(attr::SHOULD_TRANSFER_FILES).as_deref() != Some("IF_NEEDED") {
            return Err(what);
        }
        self.warnings.insert(format!("{what}; the job waits for a worker that can see your files"));
        let requirements = job.attribute(attr::REQUIREMENTS).map_or("true", |requirements| requirements.text());
        ad.set_text(attr::REQUIREMENTS, &format!("({requirements}) && TARGET.FileSystemDomain == MY.FileSystemDomain"));
        ad.set(attr::SHOULD_TRANSFER_FILES, "NO").set(attr::ARGUMENTS, job.value(attr::ARGUMENTS));
        Ok(())
    }

    /// Writes the script, and takes the standard input.
    fn prepare(
        &mut self,
        job: &SubmittedJob,
        folder: &Path,
        program: &CommandProgram,
    ) -> Result<FirstJob, CommandJobError> {
        let plain = job.whole();
        let mut first = FirstJob {
            plain: plain.clone(),
            cluster: Ad::default(),
            script: folder.join(format!("{SCRIPT_PREFIX}XXXXXX")),
            stdin: None,
        };
        if self.is_dry_run {
            return Ok(first);
        }
        let beside_output = stream(&plain, attr::OUT).and_then(|output| Some(folder.join(output).parent()?.to_owned()));
        let mut builder = tempfile::Builder::new();
        builder.prefix(SCRIPT_PREFIX).permissions(Permissions::from_mode(0o700));
        let others = || {
            beside_output.into_iter().chain([std::env::temp_dir()]).find_map(|other| builder.tempfile_in(other).ok())
        };
        let script = builder.tempfile_in(folder).or_else(|why| others().ok_or(why));
        let (mut file, path) = script.map_err(CommandJobError::CreateScript)?.into_parts();
        first.script = path.to_path_buf();
        self.files.push(path);

        if stream(&plain, attr::IN).is_none() {
            first.stdin = self.take_stdin(&first.script).map_err(CommandJobError::Stdin)?;
        }
        // The user's own `environment` and `getenv` are in the ad, and come first.
        for (name, _) in plain.environment().unwrap_or_default() {
            self.environment.variables.remove(&name);
        }
        let script = StartScript {
            folder,
            has_work_folder: has_work_folder(&plain),
            home: self.finder.home.as_deref(),
            names_home: self.names_home,
            program: &program.path,
            places: &program.places,
            variables: &self.environment.variables,
            lacks_input: self.lacks_input,
        };
        // An empty script, after a loss of power, would pass for a command that succeeded.
        let written = file.write_all(&script.text()).and_then(|()| file.sync_data());
        written.map_err(|cause| CommandJobError::WriteScript { path: first.script.clone(), cause })?;
        Ok(first)
    }

    /// Gives the file that holds the standard input, if there is any input.
    fn take_stdin(&mut self, script: &Path) -> Result<Option<PathBuf>, StdinError> {
        let stream = match InheritedStdin::examine()? {
            InheritedStdin::Nothing => return Ok(None),
            InheritedStdin::File(path) => return Ok(Some(path)),
            InheritedStdin::Silent { is_pipeline } => {
                self.lacks_input = true;
                let warning =
                    "nothing came on standard input in time, so the job cannot read it; write it to a file first";
                if is_pipeline {
                    self.warnings.insert(warning.into());
                }
                return Ok(None);
            }
            InheritedStdin::Stream(stream) => stream,
        };
        if stream.is_consumed() {
            (self.before_consuming_stdin)();
        }
        let mut path = script.as_os_str().to_owned();
        path.push(STDIN_SUFFIX);
        let mut copy = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        self.files.push(TempPath::try_from_path(&path)?);
        stream.copy_to(&mut copy)?;
        copy.sync_data()?;
        Ok(Some(path.into()))
    }
}

fn has_work_folder(job: &Ad) -> bool {
    job.string(attr::WHEN_TO_TRANSFER_OUTPUT).as_deref() == Some("ON_EXIT")
        && OWN_OUTPUT_RULES.iter().all(|attribute| job.attribute(attribute).is_none())
}

fn stream(job: &Ad, attribute: &str) -> Option<PathBuf> {
    job.string(attribute).filter(|path| !path.is_empty() && path != NULL_FILE).map(|path| path_from_text(&path))
}

/// The jobs of a cluster share one script, and must not share their streams.
fn check_against_first(job: &Ad, first: &Ad) -> Result<(), CommandJobError> {
    let is_same = |attribute| job.string(attribute) == first.string(attribute);
    if !is_same(attr::CMD) || !is_same(attr::IWD) {
        return Err(CommandJobError::JobsDiffer);
    }
    for (attribute, flag) in [(attr::OUT, "--output"), (attr::ERR, "--error")] {
        if let Some(path) =
            stream(job, attribute).filter(|path| is_same(attribute) && !text_from_os(path).contains("$$("))
        {
            return Err(CommandJobError::SharedStream { path, flag });
        }
    }
    Ok(())
}

/// Joins the words as the attribute `Arguments` holds them.
fn join_arguments(words: &[String]) -> String {
    let quoted = eyrie_submit::quote_words(words);
    quoted[1..quoted.len() - 1].replace("\"\"", "\"")
}
