use nix::sys::stat::Mode;

use crate::files::Tree;
use crate::{a, assert_mentions, load, load_error};

fn doubling(seed: &str) -> String {
    (0..60).map(|n| format!("M{n} = $(M{0})$(M{0})\n", n + 1)).collect::<String>() + "M60 = " + seed
}

#[test]
fn a_macro_loop_is_named() {
    let config = load("A = x $(B)\nB = $(C) y\nC = $(B)\nD = $INT(D)");
    assert_mentions(config.get("A").unwrap_err(), "loop ($(B) -> $(C) -> $(B))");
    assert_mentions(config.get("D").unwrap_err(), "calls are nested more than 64 deep");
}

#[test]
fn doubling_macros_are_stopped_by_size_or_by_work() {
    assert_mentions(load(&doubling(&"x".repeat(10_000))).get("M0").unwrap_err(), "grows beyond 4 MiB");
    assert_mentions(load(&doubling("")).get("M0").unwrap_err(), "too much work");
    assert_mentions(load_error(&format!("A = x\n{}", "A = $(A)$(A)\n".repeat(60))), "line 24: the value grows");
}

#[test]
fn copies_of_a_large_value_are_stopped() {
    let copies: String = (0..100)
        .map(|n| format!("A{n} = {}\n{}", "x".repeat(64), format!("A{n} = $(A{n})$(A{n})\n").repeat(15)))
        .collect();
    assert_mentions(load_error(&copies), "more than 64 MiB in all");
}

#[test]
fn a_large_pool_is_within_the_limits() {
    let appended: String = (0..3_000).map(|n| format!("A = $(A), host{n}.$(DOMAIN)\n")).collect();
    assert_eq!(load(&format!("DOMAIN = example\n{appended}")).list("A").unwrap().len(), 3_000);
    let chain: String = (0..900).map(|n| format!("M{n} = $(M{})\n", n + 1)).collect();
    assert_eq!(a(&format!("{chain}M900 = end\nA = $(M0)")), "end");
}

#[test]
fn include_loops_are_stopped() {
    let error = Tree::new(&[("root", "include : $(CONFIG_ROOT)/root")]).load().unwrap_err();
    assert_mentions(error, "a file that includes itself");
    let endless = "LOCAL_CONFIG_FILE = $(CONFIG_ROOT)/root\nREQUIRE_LOCAL_CONFIG_FILE = false\n";
    assert_eq!(Tree::new(&[("root", endless)]).load().unwrap().files().len(), 2);
    assert_mentions(load_error(&"include : /dev/null\n".repeat(10_001)), "more than 10000 files");
}

#[test]
fn endless_inputs_are_refused() {
    assert_mentions(load_error("include : /dev/zero"), "longer than 16 MiB");
    assert_mentions(load_error("include command : /bin/cat /dev/zero"), "longer than 16 MiB");
    let tree = Tree::new(&[]);
    nix::unistd::mkfifo(&tree.0.path().join("root"), Mode::S_IRWXU).unwrap();
    assert_mentions(tree.load().unwrap_err(), "it is a pipe");
}

#[test]
fn a_format_cannot_ask_for_a_huge_field() {
    assert_mentions(load("A = $INT(1,%2000000000d)").get("A").unwrap_err(), "needs a format");
}
