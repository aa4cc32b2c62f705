use std::fs;

use eyrie_config::{Config, ConfigSource, LoadError};
use tempfile::TempDir;

use crate::{a, assert_mentions, load, load_error};

/// A directory of files, whose root config is `root`.
pub(crate) struct Tree(pub(crate) TempDir);

impl Tree {
    pub(crate) fn new(files: &[(&str, &str)]) -> Self {
        let directory = TempDir::new().unwrap();
        for (name, text) in files {
            let path = directory.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        Self(directory)
    }

    pub(crate) fn load(&self) -> Result<Config, LoadError> {
        Config::load(&ConfigSource::file(self.0.path().join("root")), "TOOL", None)
    }
}

#[test]
fn includes_then_directories_then_local_files() {
    let root = "LOCAL_CONFIG_FILE = $(CONFIG_ROOT)/first, $(CONFIG_ROOT)/dropped\nLOCAL_CONFIG_DIR = $(CONFIG_ROOT)/d\n\
                include : $(CONFIG_ROOT)/included\ninclude ifexist : $(CONFIG_ROOT)/absent\nA += root";
    let config = Tree::new(&[
        ("root", root),
        ("included", "A += included"),
        ("d/2", "A += 2"),
        ("d/10", "A += 10"),
        ("d/10~", "A += backup"),
        ("d/sub/x", "A += nested"),
        ("first", "A += first\nLOCAL_CONFIG_FILE = $(CONFIG_ROOT)/first $(CONFIG_ROOT)/second"),
        ("second", "A += second"),
    ])
    .load()
    .unwrap();
    assert_eq!(config.text("A").unwrap(), "included root 10 2 first second");
    let files: Vec<_> = config.files().iter().map(|file| file.file_name().unwrap()).collect();
    assert_eq!(files, ["root", "included", "10", "2", "first", "second"]);
}

#[test]
fn a_local_file_must_exist_unless_that_is_waived() {
    let text = "LOCAL_CONFIG_FILE = /dev/null/absent";
    assert_mentions(load_error(text), "line 1: cannot read /dev/null/absent");
    assert!(load(&format!("{text}\nREQUIRE_LOCAL_CONFIG_FILE = False")).files().is_empty());
}

#[test]
fn an_error_shows_the_chain_of_includes() {
    let tree = Tree::new(&[("root", "\ninclude : $(CONFIG_ROOT)/inner"), ("inner", "error : broken")]);
    let directory = tree.0.path().display();
    let expected = format!("{directory}/inner, line 1: broken\n  read from {directory}/root, line 2");
    assert_eq!(tree.load().unwrap_err().to_string(), expected);
}

#[test]
fn commands_supply_config() {
    assert_eq!(a("include command : /bin/echo A = 1"), "1");
    assert_eq!(a("include : \"/bin/echo 'A = x  y'\" |"), "x  y");
    assert_eq!(a("LOCAL_CONFIG_FILE = /bin/echo A = 3 |"), "3");
    assert_mentions(load_error("LOCAL_CONFIG_FILE = /bin/false |"), "the command failed (exit status: 1)");
}

#[test]
fn a_cached_command_runs_only_while_its_file_is_missing() {
    let tree = Tree::new(&[("root", "include command into $(CONFIG_ROOT)/cache : /bin/echo A = fresh")]);
    assert_eq!(tree.load().unwrap().text("A").unwrap(), "fresh");
    let cache = tree.0.path().join("cache");
    assert_eq!(fs::read_to_string(&cache).unwrap(), "A = fresh\n");
    fs::write(cache, "A = kept\n").unwrap();
    assert_eq!(tree.load().unwrap().text("A").unwrap(), "kept");
}

#[test]
fn latin_1_in_a_comment_is_harmless_and_other_formats_are_named() {
    let tree = Tree::new(&[]);
    fs::write(tree.0.path().join("root"), b"# Z\xfcrich\nA = 1\n").unwrap();
    assert_eq!(tree.load().unwrap().integer("A").unwrap(), 1);
    fs::write(tree.0.path().join("root"), b"\xff\xfeA\0=\x001\0").unwrap();
    assert_mentions(tree.load().unwrap_err(), "UTF-16");
    assert_mentions(Tree::new(&[("root", "# old Mac\rA = 1\r")]).load().unwrap_err(), "carriage return");
}

#[test]
fn what_condor_config_val_saved_overrides_the_files() {
    let root = "DENY_WRITE = a\nPERSISTENT_CONFIG_DIR = $(CONFIG_ROOT)/saved\ninclude : $(CONFIG_ROOT)/switch";
    let index = ("saved/.config.TOOL", "RUNTIME_CONFIG_ADMIN = deny_write");
    let saved = ("saved/.config.TOOL.deny_write", "DENY_WRITE = $(DENY_WRITE) b");
    let on = ("switch", "ENABLE_PERSISTENT_CONFIG = true");
    let denied = |files: &[_]| Tree::new(files).load().map(|config| config.text("DENY_WRITE").unwrap());
    assert_eq!(denied(&[("root", root), on, index, saved]).unwrap(), "a b");
    assert_eq!(denied(&[("root", root), ("switch", ""), index, saved]).unwrap(), "a");
    assert_eq!(denied(&[("root", root), on]).unwrap(), "a");
    assert!(denied(&[("root", root), on, index]).unwrap_err().to_string().contains(".config.TOOL.deny_write"));
}
