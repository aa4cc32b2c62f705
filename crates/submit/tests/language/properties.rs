//! What holds for any description, on generated ones.

use std::collections::BTreeMap;

use eyrie_classad::{Ad, EvalContext, Expr};
use eyrie_submit::{SubmitDescription, quote_words};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::{SETTINGS, jobs, read, strings};

/// None of them starts a command or reads standard input.
const PIECES: &[&str] = &[
    "\n",
    "\n",
    "\nqueue ",
    "\narguments = ",
    "\nenvironment = ",
    "\nrequest_memory = ",
    "\n+A = ",
    "\nrequirements = ",
    "\nx = ",
    "\nif ",
    "\nendif",
    "\ntransfer_input_files = ",
    "\nretry_until = ",
    "\ngetenv = ",
    "\nrequest_gpus = ",
    "\ncontainer_image = ",
    " in ",
    " from ",
    " matching ",
    "(",
    ")",
    "[",
    "]",
    ":",
    ",",
    " ",
    "\"",
    "'",
    "\\",
    "2",
    "x",
    "$(x)",
    "$(Item)",
    "$Ff(",
    "$$(",
    "true",
    "é",
    "G",
    "=",
    "://",
    "#",
    "\x1f",
];

const COMMANDS: &[&str] = &[
    "arguments = $(Item) b",
    "arguments = \"$(Step) 'c d'\"",
    "arguments =",
    "hold = $(Step)",
    "+A = $(Row)",
    "+A =",
    "request_cpus = 1 + $(Step)",
    "max_retries = 2",
    "max_retries =",
    "should_transfer_files = YES",
    "batch_name = $(Item)",
];

fn any_text() -> impl Strategy<Value = String> {
    vec(select(PIECES), 0..14).prop_map(|pieces| pieces.concat())
}

/// Without what tells the time, the place in the cluster, or nothing.
fn meaning(job: &Ad) -> BTreeMap<String, String> {
    let is_kept = |(name, text): &(String, String)| {
        !["QDate", "EnteredCurrentStatus", "ProcId"].contains(&&**name) && text != "undefined"
    };
    job.iter().map(|attribute| (attribute.name().to_string(), attribute.text().to_owned())).filter(is_kept).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_text_gives_sound_jobs_or_is_blamed_on_a_line(text in any_text()) {
        match jobs(&text) {
            Ok(jobs) => prop_assert!(jobs.iter().zip(0..).all(|(job, n)| job.int("ProcId") == Some(n) && job.string("Cmd").is_some())),
            Err(error) => prop_assert!(error.starts_with("x.sub, line "), "{}", error),
        }
    }

    #[test]
    fn windows_line_ends_and_a_byte_order_mark_change_nothing(text in any_text()) {
        let outcome = |text: &str| {
            let read = read(&SubmitDescription::new("x.sub", text, "/nonexistent"), &SETTINGS);
            read.map(|(jobs, warnings)| (jobs.iter().map(meaning).collect::<Vec<_>>(), warnings))
        };
        let text = format!("executable = /bin/sh\n{text}\n");
        prop_assert_eq!(outcome(&format!("\u{feff}{}", text.replace('\n', "\r\n"))), outcome(&text));
    }

    #[test]
    fn a_job_is_the_same_after_other_jobs_as_alone(before in vec(select(COMMANDS), 0..5), after in vec(select(COMMANDS), 0..5)) {
        let before = before.join("\n");
        let after = after.join("\n");
        let second = jobs(&format!("{before}\nqueue in (first)\n{after}\nqueue 2 in (p, q)")).unwrap();
        let alone = jobs(&format!("{before}\n{after}\nqueue 2 in (p, q)")).unwrap();
        prop_assert_eq!(Vec::from_iter(second[1..].iter().map(meaning)), Vec::from_iter(alone.iter().map(meaning)));
    }

    #[test]
    fn quoted_words_reach_the_ad_unchanged(words in vec(vec(select(&["a", " ", "'", "\"", "\\", "é", "\t"][..]), 0..4), 1..4)) {
        let words: Vec<_> = words.iter().map(|letters| letters.concat()).collect();
        let jobs = jobs(&format!("arguments = {}", quote_words(&words))).unwrap();
        let split = Expr::parse("argsToList(Arguments)").unwrap();
        prop_assert_eq!(split.eval(&EvalContext::new(0).my(&jobs[0])).strings(), Some(words), "{:?}", strings(&jobs, "Arguments"));
    }
}
