//! Hostile expressions stay within the limits on stack, time and memory.

use super::*;
use crate::eval::tests::{NOW, TestAd, check};
use crate::{Ad, EvalContext, Expr, Name, Value};

/// Three quarters of the 2 MiB that is promised, for a caller has frames of its own.
fn on_a_small_stack(test: impl FnOnce() + Send + 'static) {
    std::thread::Builder::new().stack_size(1536 << 10).spawn(test).unwrap().join().unwrap();
}

fn eval_in(ad: &TestAd, source: &str) -> String {
    Expr::parse(source).unwrap().eval(&EvalContext::new(NOW).my(ad)).to_string()
}

/// `a0 = seed`, and each further attribute is `step` with `@` for the one before.
fn attribute_chain(seed: &str, step: &str, length: usize) -> TestAd {
    TestAd::new(&format!("a0 = {seed}\n{}", chain_lines(step, length).join("\n")))
}

fn chain_lines(step: &str, length: usize) -> Vec<String> {
    (1..=length).map(|index| format!("a{index} = {}", step.replace('@', &format!("a{}", index - 1)))).collect()
}

/// Ways to nest: what goes before the core, and what after.
const NESTS: [(&str, &str); 12] = [
    ("(", ")"),
    ("!", ""),
    ("{", "}"),
    ("[a=", "]"),
    ("[a=", "].a"),
    ("size(", ")"),
    ("x[", "]"),
    ("x?:", ""),
    ("x?1:", ""),
    ("0||1&&1|1^1&1==1<1<<1+1*(", ")"),
    ("(", ").a+1&&1||0?1:0"),
    ("[a=", "].a+1&&1||0?1:0"),
];

fn nested((open, close): (&str, &str), depth: usize) -> String {
    format!("{}1{}", open.repeat(depth), close.repeat(depth))
}

fn deepest(nest: (&str, &str)) -> String {
    let depths: Vec<usize> = (1..=NESTING as usize).collect();
    nested(nest, depths.partition_point(|depth| Expr::parse(&nested(nest, *depth)).is_ok()))
}

#[test]
fn long_flat_chains_work() {
    on_a_small_stack(|| {
        let cases =
            [(" || ", "x == 1", "true"), (" && ", "x", "true"), (" + 2 - ", "x", "5000"), (".", "MY", "[ x = 1 ]")];
        for (operator, term, value) in cases {
            let source = vec![term; 5000].join(operator);
            let expr = Expr::parse(&source).unwrap();
            assert_eq!(expr.clone().to_string(), source);
            assert_eq!(eval_in(&TestAd::new("x = 1"), &source), value);
        }
    });
}

#[test]
fn whatever_parses_can_be_walked_and_what_is_deeper_is_refused() {
    on_a_small_stack(|| {
        for nest in NESTS {
            let expr = Expr::parse(&deepest(nest)).unwrap();
            assert_eq!(Expr::parse(&expr.to_string()).unwrap(), expr.clone());
            assert!(!expr.eval(&EvalContext::new(NOW)).to_json().to_string().is_empty());
            expr.references(&mut |_, name| assert!(name.is("x")));
            assert_eq!(expr.is_dynamic(), nest.1.contains('.'));
            assert!(!expr.conjuncts().is_empty());
            let error = Expr::parse(&nested(nest, 100_000 / nest.0.len())).unwrap_err();
            assert!(error.to_string().starts_with("the expression nests too deeply"), "{error}");
        }
    });
}

#[test]
fn deep_evaluations_end_in_error() {
    let steps = [
        "@",
        "@ + 1",
        "{@}[0]",
        "{[b = @]}.b[0]",
        "eval(\"@\")",
        "string(@)",
        "join({@})",
        "sum({@})",
        "quantize(1, {@})",
        "formatTime([Year = @])",
        "replace(@, \"\", \"\")",
        "regexpMember(\"a\", {@})",
        "mergeEnvironment(@)",
        "listToArgs({@})",
        "stringListSum(@)",
        "evalInEachContext((@), {[]})",
        "countMatches(1, {@})",
        "[b = @.c; c = unresolved(b)].c",
    ];
    on_a_small_stack(move || {
        for step in steps {
            assert_eq!(eval_in(&attribute_chain("1", step, 700), "isError(a700)"), "error", "{step}");
        }
        assert_eq!(eval_in(&attribute_chain("1", "@ + 1", 200), "a200"), "201");
    });
}

/// A stored ad parses on first need, and printing has no limit of its own: both come on top of the evaluation.
#[test]
fn the_deepest_evaluation_can_parse_and_print_the_deepest_expression() {
    on_a_small_stack(|| {
        for (step, levels) in [("@", 1), ("join({@})", 3), ("regexpMember(@, {})", 3), ("countMatches(1, {@})", 6)] {
            let length = (DEPTH as usize - 10) / levels;
            for nest in NESTS {
                let source = deepest(nest);
                let mut lines = vec![format!("b = {source}"), format!("a0 = strcat(unparse(b), eval(\"{source}\"))")];
                lines.extend(chain_lines(step, length));
                let (ad, _) = Ad::from_lines(&lines.iter().map(String::as_str).collect::<Vec<_>>(), &[]).unwrap();
                let value = EvalContext::new(NOW).my(&ad).attribute(&Name::new(&format!("a{length}")));
                // `eval` parses with what depth the evaluation has left, which is too little.
                assert_eq!(value, if step.starts_with("count") { Value::Int(0) } else { Value::Error });
            }
        }
    });
}

#[test]
fn doubling_runs_out_of_budget() {
    for step in ["strcat(@, @)", "replaceAll(\".\", @, \"\\0\\0\")", "join(@, split(@, \"a\"))"] {
        let ad = attribute_chain(&format!("\"{}\"", "ab".repeat(50_000)), step, 60);
        assert_eq!(eval_in(&ad, "a60"), "error", "{step}");
    }
    assert_eq!(eval_in(&attribute_chain("[]", "{@, @}.b", 100), "a100"), "error");
}

#[test]
fn a_list_cannot_repeat_something_large_for_free() {
    let ad = TestAd::new(&format!("big = \"{}\"\nmany = {{{}[]}}", "x".repeat(1 << 20), "[],".repeat(1000)));
    assert_eq!(eval_in(&ad, "evalInEachContext({big}, many)[0]"), "{ big }");
    assert_eq!(eval_in(&ad, "evalInEachContext((parent), many)"), "error");
}

#[test]
fn backtracking_is_cut_off_but_honest_work_is_not() {
    let short = "a".repeat(60);
    let long = "ab ".repeat(5000);
    check(&format!(
        r#"
        regexp("^(a+)+$", "{short}!") => error
        regexp("(*LIMIT_MATCH=4000000000)^(a+)+$", "{short}!") => error
        regexp("^(a+)+$", "aaaaaaaaaaaa!") => false
        regexp("^(a|b| )*end$", "{long}end") => true
        regexp(".*end.*", "{long}end{long}") => true
        size(replaceAll(" +", "{long}", "")) => 10000
        "#
    ));
}

#[test]
fn an_oversized_source_is_refused() {
    let source = format!("\"{}\"", "x".repeat(SOURCE_BYTES));
    assert!(Expr::parse(&source).unwrap_err().to_string().contains("limit of 4 MiB"));
    assert_eq!(Value::literal(&source), None);
    assert!(Expr::parse(&"x".repeat(NAME_BYTES + 1)).unwrap_err().to_string().contains("at most 1000 bytes"));
}
