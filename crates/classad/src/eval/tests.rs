//! Tests of operators and of name lookup, and the helpers with which other tests evaluate expressions.

use crate::{Binding, EvalContext, EvalScope, Expr, Name};

pub(crate) const NOW: i64 = 1_750_000_000;

/// An ad in its plainest form: lines of `name = expression`.
pub(crate) struct TestAd(Vec<(Name, Expr)>);

impl TestAd {
    pub(crate) fn new(text: &str) -> Self {
        let fields = text.lines().filter_map(|line| line.split_once('='));
        Self(fields.map(|(name, source)| (Name::new(name.trim()), Expr::parse(source).unwrap())).collect())
    }
}

impl EvalScope for TestAd {
    fn lookup(&self, name: &Name) -> Option<Binding<'_>> {
        self.0.iter().find(|field| field.0 == *name).map(|field| Binding::Expr(&field.1))
    }

    fn names(&self) -> Vec<Name> {
        self.0.iter().map(|field| field.0.clone()).collect()
    }
}

/// Each line of `cases` is `expression => value`.
#[track_caller]
pub(crate) fn check_in(context: &EvalContext<'_>, cases: &str) {
    for case in cases.trim().lines() {
        let (source, expected) = case.trim().rsplit_once(" => ").unwrap();
        assert_eq!(Expr::parse(source).unwrap().eval(context).to_string(), expected, "{source}");
    }
}

#[track_caller]
pub(crate) fn check(cases: &str) {
    check_in(&EvalContext::new(NOW), cases);
}

#[test]
fn logic_has_three_values_and_stops_at_the_first_error() {
    check(
        r#"
        undefined && false => false
        undefined && true => undefined
        undefined || 2 => true
        error || true => error
        true || error => true
        "a" && false => error
        false && true || true && 0.5 => true
        undefined ? 1 : 2 => undefined
        undefined ?: undefined ?: 3 => 3
        "#,
    );
}

#[test]
fn operators_follow_c_and_never_trap() {
    check(
        r#"
        1 + 2 * 3 - 4 / 2 << 1 => 10
        2 -1 => 1
        true + 1.5 => 2.5
        1 / 0 => error
        1.0 / 0 => error
        -9223372036854775808 / -1 => 9223372036854775807
        9223372036854775807 + 1 => -9223372036854775808
        -1 >>> 60 => 15
        "a" == "A" => true
        "a" =?= "A" => false
        1 =?= 1.0 => false
        "1" < 2 => error
        absTime("2030-01-02T00:00:00Z") - absTime("2030-01-01T01:00:00+01:00") => relTime("1+00:00:00")
        "#,
    );
}

#[test]
fn names_are_found_as_the_daemons_find_them() {
    let slot = TestAd::new("Both = 7 \n Cpus = 8 \n Ping = TARGET.Pong \n Nest = [Both = 77; Up = Cpus; Far = Owner]");
    let job = TestAd::new("Both = 19 \n Owner = \"ana\" \n Sees = Both * 100 + TARGET.Both \n Pong = Ping ?: 5");
    let context = EvalContext::new(NOW).my(&slot).target(&job);
    check_in(
        &context,
        r#"
        Both => 7
        owner => "ana"
        MY.Owner => undefined
        Sees => 1907
        TARGET.TARGET.Cpus => 8
        TARGET["Both"] => 19
        Ping => 5
        Nest.Up + Nest.Both + Nest.Cpus => 93
        Nest.Far => undefined
        {Nest, MY, 1}.Both => { 77,7,error }
        TARGET.CurrentTime => 1750000000
        [a = b; b = a].a => undefined
        "#,
    );
    assert_eq!(context.attribute(&"cpus".into()), 8.into());
    assert_eq!(context.attribute(&"Owner".into()), crate::Value::Undefined);
}
