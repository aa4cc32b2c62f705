//! The script that starts a command. It is the job's executable, so it works on any worker, and only its owner can read it.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use eyrie_transfer::command::WORK_FOLDER;

/// In the job's arguments, it stands before each absolute path of which a worker may have only a copy.
pub(crate) const ROOT_MARK: &str = "%EYRIE_ROOT%";
/// These stand for the line breaks that an ad cannot hold.
pub(crate) const LINE_MARKS: [(&str, &str); 2] = [("\n", "%EYRIE_NEWLINE%"), ("\r", "%EYRIE_RETURN%")];

/// Enters the copy of `$eyrie_folder`. Only Eyrie's schedd sends that. With any other, the inputs are at the top.
const ENTER_COPY: &str = r#"if ! [ . -ef "$eyrie_folder" ]; then
    if [ -d "$eyrie_work" ]; then
        eyrie_root=$PWD/$eyrie_work
        cd "$eyrie_root$eyrie_folder" || exit 126
    else
        mkdir "$eyrie_work" || exit 126
        sed -n 's/^TransferInput = "\(.*\)"$/\1/p' "$_CONDOR_JOB_AD" | tr , '\n' | while read -r name; do
            case $name in /* | *://*) name=${name##*/}; name=${name%%\?*} ;; *) name=${name%%/*} ;; esac
            if [ -e "./$name" ]; then mv "./$name" "$eyrie_work/"; fi
        done
        cd "./$eyrie_work" || exit 126
    fi
fi
"#;

/// What a command writes in a `HOME` that is the scratch folder would be lost, so `HOME` becomes the copy of the user's.
const MOVE_HOME: &str = r#"if ! [ . -ef "$eyrie_folder" ] && { $eyrie_names_home || ! [ -d "$HOME" ] || [ "$HOME" -ef "$eyrie_top" ]; }; then
    if [ -n "$eyrie_root" ]; then HOME=$eyrie_root$eyrie_home; else HOME=$PWD; fi
    [ -d "$HOME" ] || mkdir -p "$HOME"
    export HOME XDG_CACHE_HOME="$eyrie_top/.cache"
fi
"#;

/// A shell function that replaces each `$1` in `$eyrie_word` with `$2`.
const REPLACE: &str = r#"eyrie_replace() {
    eyrie_rest=$eyrie_word eyrie_word=
    while :; do
        case $eyrie_rest in *"$1"*) ;; *) break ;; esac
        eyrie_word=$eyrie_word${eyrie_rest%%"$1"*}$2 eyrie_rest=${eyrie_rest#*"$1"}
    done
    eyrie_word=$eyrie_word$eyrie_rest
}
"#;

/// One of the places where the command's program may be.
pub(crate) enum ProgramPlace {
    /// An absolute path on the worker, or a relative one in the command's folder.
    At(PathBuf),
    /// The copy that was sent of the program at this absolute path.
    CopyOf(PathBuf),
    /// Wherever the worker has a program of this name in `PATH`.
    InPath(OsString),
}

/// What the script is made from.
pub(crate) struct StartScript<'a> {
    /// The job's `Iwd`.
    pub(crate) folder: &'a Path,
    /// Whether a worker that cannot see that folder runs the command in a copy, rather than in its scratch folder.
    pub(crate) has_work_folder: bool,
    pub(crate) home: Option<&'a Path>,
    /// Whether the command is sent files that it reaches through `HOME`.
    pub(crate) names_home: bool,
    pub(crate) program: &'a Path,
    /// The first of these that has the program is used.
    pub(crate) places: &'a [ProgramPlace],
    pub(crate) variables: &'a BTreeMap<String, OsString>,
    /// A command that reads its standard input must then fail, rather than take it for empty.
    pub(crate) lacks_input: bool,
}

impl StartScript<'_> {
    pub(crate) fn text(&self) -> Vec<u8> {
        let mut text = ShellText::default();
        text.put("#!/bin/sh\n# `eyrie submit` wrote this to start a job. It can be removed once the job has left the queue.\n");
        text.put("eyrie_root= eyrie_work=").quoted(WORK_FOLDER).put(" eyrie_folder=").quoted(self.folder).put("\n");
        if self.has_work_folder {
            text.put("eyrie_top=$PWD\n").put(ENTER_COPY);
            text.put("eyrie_home=").quoted(self.home.unwrap_or(self.folder));
            text.put(&format!(" eyrie_names_home={}\n", self.names_home)).put(MOVE_HOME);
        }
        text.put(REPLACE).put("case $* in *%EYRIE_*)\n    for eyrie_word do\n");
        text.put("        eyrie_replace ").put(ROOT_MARK).put(" \"$eyrie_root\"\n");
        for (line_break, mark) in LINE_MARKS {
            text.put("        eyrie_replace ").put(mark).put(" ").quoted(line_break).put("\n");
        }
        text.put("        shift; set -- \"$@\" \"$eyrie_word\"\n    done\nesac\n");
        for (name, value) in self.variables {
            text.put("export ").put(name).put("=").quoted(value).put("\n");
        }
        if self.lacks_input {
            text.put("exec 0>/dev/null\n");
        }
        for place in self.places {
            match place {
                ProgramPlace::At(path) => text.put("eyrie_program=").quoted(Path::new(".").join(path)),
                ProgramPlace::InPath(name) => text.put("eyrie_program=").quoted(name),
                ProgramPlace::CopyOf(path) => {
                    text.put("eyrie_program=$eyrie_root").quoted(path).put("\n");
                    text.put("[ -n \"$eyrie_root\" ] || [ . -ef \"$eyrie_folder\" ] || eyrie_program=./");
                    text.quoted(path.file_name().unwrap_or_default())
                }
            };
            text.put(match place {
                ProgramPlace::InPath(_) => "\nif command -v \"$eyrie_program\" >/dev/null",
                _ => "\nif [ -e \"$eyrie_program\" ]",
            });
            text.put("; then exec \"$eyrie_program\" \"$@\"; fi\n");
        }
        text.put("printf 'eyrie: %s is not on the worker %s; install it there, or name a copy by its path\\n' ");
        text.quoted(self.program).put(" \"$(uname -n)\" >&2\nexit 127\n");
        text.0
    }
}

/// Puts the [`LINE_MARKS`] in place of line breaks.
pub(crate) fn without_line_breaks(word: &str) -> String {
    LINE_MARKS.iter().fold(word.into(), |word, (line_break, mark)| word.replace(line_break, mark))
}

pub(crate) fn with_line_breaks(word: &str) -> String {
    LINE_MARKS.iter().fold(word.into(), |word, (line_break, mark)| word.replace(mark, line_break))
}

#[derive(Default)]
struct ShellText(Vec<u8>);

impl ShellText {
    fn put(&mut self, code: &str) -> &mut Self {
        self.0.extend(code.bytes());
        self
    }

    /// Appends one word of the shell, whatever bytes it has.
    fn quoted(&mut self, word: impl AsRef<OsStr>) -> &mut Self {
        let pieces = Vec::from_iter(word.as_ref().as_bytes().split(|byte| *byte == b'\''));
        self.put("'").0.extend(pieces.join(&b"'\\''"[..]));
        self.put("'")
    }
}
