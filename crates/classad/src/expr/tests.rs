//! Tests of what can be learned from an expression without evaluating it.

use proptest::prelude::*;

use crate::eval::tests::{NOW, TestAd};
use crate::syntax::tests::{seeded, source};
use crate::{EvalContext, Expr};

fn parse(source: &str) -> Expr {
    Expr::parse(source).unwrap()
}

fn conjuncts(source: &str) -> Vec<String> {
    parse(source).conjuncts().iter().map(ToString::to_string).collect()
}

#[test]
fn a_node_is_three_words() {
    assert!(size_of::<Expr>() <= 24);
}

#[test]
fn conjuncts_go_through_parentheses_but_not_through_or() {
    assert_eq!(conjuncts("(a && (b || c && d)) && !e"), ["a", "b || c && d", "!e"]);
    assert_eq!(conjuncts("a && countMatches(TARGET.b, c) > 0").len(), 2);
    assert_eq!(conjuncts("countMatches(TARGET.b, c) > 0 && a").len(), 1);
}

#[test]
fn references_carry_their_side() {
    let mut found = Vec::new();
    parse("my.a + f(TARGET.b, {c}) ?: d.e").references(&mut |side, name| found.push(format!("{side:?} {name}")));
    assert_eq!(found, ["My a", "Target b", "Unscoped c", "Unscoped d"]);
}

#[test]
fn an_expression_is_dynamic_when_its_references_do_not_tell_all() {
    for source in ["eval(a)", "random()", "TARGET[a]", "size(MY)", "a.b", "{a}", "countMatches(a, b)", "unparse(a)"] {
        assert!(parse(source).is_dynamic(), "{source}");
    }
    for source in ["time() - CurrentTime", "MY.a[b]", "max({a, TARGET.b})", "{1, 2}", "regexp(a, b)"] {
        assert!(!parse(source).is_dynamic(), "{source}");
    }
}

#[test]
fn only_strings_that_must_match_are_demanded() {
    let demanded = |source| format!("{:?}", parse(source).required_strings());
    assert_eq!(
        demanded(r#"a > 1 && ("x" =?= MY.b) && (c == "y" || d == "z" && e)"#),
        r#"[[(b, "x")], [(c, "y"), (d, "z")]]"#
    );
    for source in [r#"a != "x""#, "a == b", "a == 1", r#"a == "x" == false"#, r#"TARGET.a == "x""#, r#"a == "x" || b"#]
    {
        assert_eq!(demanded(source), "[]", "{source}");
    }
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn an_expression_holds_when_all_of_its_conjuncts_do(source in source()) {
        let my = TestAd::new("a = 1");
        let target = TestAd::new("a = 0 \n b = 2");
        let expr = parse(&source);
        let context = EvalContext::new(NOW).my(&my).target(&target);
        let all = expr.conjuncts().iter().all(|conjunct| conjunct.eval(&context).is_true());
        prop_assert_eq!(all, expr.eval(&context).is_true());
    }
}
