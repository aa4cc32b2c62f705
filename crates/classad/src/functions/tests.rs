//! Every expected value here is HTCondor 25.14's, unless it depends on the clock.

use proptest::prelude::*;
use proptest::sample::select;

use super::FUNCTIONS;
use crate::eval::tests::{NOW, TestAd, check, check_in};
use crate::syntax::tests::seeded;
use crate::{EvalContext, Expr, Value};

#[test]
fn conversions_and_numbers() {
    check(
        r#"
        int(" 12.9abc") => 12
        int("abc") => error
        int(1e300) => -9223372036854775808
        real("0x1.8p1") => 3.0
        real("-inf") => real("-INF")
        bool("maybe") => undefined
        string(1.5) => "1.500000000000000E+00"
        string({-a, b =?= 1}) => "{  -a,b is 1 }"
        round(2.5) => 2
        floor(undefined) => error
        pow(2, 62) => 4611686018427387904
        pow(2, -1) => 0.5
        quantize(1025, 1024) => 2048
        quantize(3, {2, 4, 8}) => 4
        quantize(17, {2, 4, 8}) => 24
        random(1) => 0
        isError(random(0)) => error
        "#,
    );
}

#[test]
fn strings() {
    check(
        r#"
        strcat("a", 1, true) => "a1true"
        strcat("a", undefined, error) => undefined
        join("-", {"a", undefined, 2}) => "a-2"
        join("-", undefined) => undefined
        substr("abcdef", -4, -1) => "cde"
        substr("abc", 5) => ""
        toUpper("aé") => "Aé"
        stricmp("a", "B") => -1
        versioncmp("1.10", "1.9") => 1
        versioncmp("9.0", "9.0.0") => -46
        versionLT("1.007", "1.07") => true
        version_in_range("9.1", "9.0", "10") => true
        "#,
    );
}

#[test]
fn regular_expressions() {
    check(
        r#"
        regexp("^A.c", "abc", "i") => true
        regexp("[", "a") => error
        regexpMember("^b", {"a", undefined}) => undefined
        stringList_regexpMember("^b", "a, bc") => true
        regexps("(a)(b)", "xaby", "\2\1") => "ba"
        replace("a", "banana", "[\0]") => "b[a]nana"
        replaceAll("a", "banana", "") => "bnn"
        replaceAll("^", "ab", "-") => "-ab"
        replaceAll("x*", "ab", "-") => error
        replace("(a)(b)?", "a", "\2") => error
        "#,
    );
}

#[test]
fn lists() {
    check(
        r#"
        member("a", {1, "A"}) => true
        identicalMember("a", {"A"}) => false
        anyCompare("<", {3, 1}, 2) => true
        allCompare("<", {1, undefined}, 2) => false
        sum({1, undefined, 2.5}) => 3.5
        avg({}) => 0
        max({1, 2.0, 3}) => 3.0
        min({"a"}) => error
        split("a,,b  c") => { "a","","b","c" }
        splitSlotName("host") => { "","host" }
        stringListSize(" a ,, b c ", ",") => 2
        stringListMember("b", "ab, b") => true
        stringListMember("a", "ab, b") => false
        stringListIMember("A", undefined) => false
        stringListSubsetMatch("a,b,c,d,e,f", "f,e,d,c,b,a") => true
        stringListISubsetMatch("A,B,C,D,E,F", "e,d,c,b,a") => false
        stringListsIntersect("a b", "c,b") => true
        stringListAvg("1,2") => 1
        stringListMin("3,1.5") => 1.5
        "#,
    );
}

#[test]
fn arguments_environments_and_users() {
    check(
        r#"
        argsToList("a 'b c' 'd''e' ''") => { "a","b c","d'e","" }
        argsToList("'a") => error
        listToArgs({"a b", "c'd", ""}) => "a' 'b c''''d ''"
        listToArgs({"a b"}, 1) => error
        envV1ToV2("|B=x;y|A=1") => "A=1 B=x;y"
        mergeEnvironment("A=1 B=2", undefined, "A='x y'") => "A=x' 'y B=2"
        userMap("groups", "ana", "x", "none") => "none"
        userHome("ana") => undefined
        "#,
    );
}

#[test]
fn times() {
    check(
        r#"
        int(currentTime()) == time() => true
        absTime(86400, 3600) => absTime("1970-01-02T01:00:00+01:00")
        int(absTime("2024-02-30T00:00:00Z")) => 1709251200
        relTime(90061.5) => relTime("1+01:01:1.5")
        relTime("1m 30s") => 90.0
        getHours(relTime(-90061)) => -1
        splitTime(relTime(-61)).Minutes => -1
        splitTime(absTime(0, -60)).Year => 1969
        formatTime(absTime(1700000000, 0)) => "Tue Nov 14 22:13:20 2023"
        formatTime([Year = 2021; Month = 1; Day = 3], "%G-%V %j %-d %^a %q") => "2020-53 003 3 SUN %q"
        interval(-3661) => "-1:01:01"
        "#,
    );
}

#[test]
fn expressions_as_data() {
    let slot =
        TestAd::new("Both = 7 \n A = [Mb = 8] \n B = [Mb = 16] \n GPUs = {A, B} \n Start = Owner =?= \"x\" && Gone");
    let job = TestAd::new("Both = 19 \n Floor = 10 \n Want = Mb > Floor");
    check_in(
        &EvalContext::new(NOW).my(&slot).target(&job),
        r#"
        eval("{[a = Both]}")[0].a => 7
        eval("1 +") => error
        unparse(Start) => "Owner is \"x\" && Gone"
        unresolved(Start) => "Gone,Owner"
        unresolved(Start, "^own") => true
        evalInEachContext(Mb + Floor, GPUs) => { 18,26 }
        countMatches(TARGET.Want, GPUs) => 1
        countMatches(TARGET.Want, GPUs) + MY.Both => 20
        countMatches(TARGET.Gone, GPUs) => 0
        "#,
    );
}

#[test]
fn a_value_becomes_json() {
    let expr = Expr::parse(r#"[a = {1, 2.5, undefined}; b = a + 1; c = "x"]"#).unwrap();
    let json = serde_json::json!({"a": [1, 2.5, null], "b": "/Expr(a + 1)/", "c": "x"});
    assert_eq!(expr.eval(&EvalContext::new(NOW)).to_json(), json);
}

const EDGE_CASE_ARGUMENTS: &str = r#"0 -1 2147483648 9223372036854775807 -9223372036854775808 1e308 real("NaN") real("-INF") true
    undefined error "" "é" "é,é" "\1" "%99999999999999999999Y%E" "%s%Z%G%c" "(" "g" {} {-1} {"é",{}} [] MY a
    [Year=-2147483648;Month=2147483647;Day=-2147483648;Hours=2147483647] relTime(1e300) absTime(0,-2147483648)
    absTime(relTime(-1e300))"#;

proptest! {
    #![proptest_config(seeded(20_000))]

    #[test]
    fn any_call_gives_a_value(
        function in select(FUNCTIONS.iter().map(|function| function.name).collect::<Vec<_>>()),
        arguments in prop::collection::vec(select(EDGE_CASE_ARGUMENTS.split_whitespace().collect::<Vec<_>>()), 0..4),
    ) {
        // Only a time literal that cannot be read fails to parse.
        if let Ok(expr) = Expr::parse(&format!("{function}({})", arguments.join(","))) {
            let value = expr.eval(&EvalContext::new(NOW));
            let arity = &super::BuiltinFunction::named(&function.into()).unwrap().arity;
            prop_assert!(arity.contains(&arguments.len()) || value == Value::Error);
            prop_assert!(!value.to_string().is_empty());
        }
    }
}

#[test]
fn part_of_a_character_is_its_bytes() {
    check(
        r#"
        size(substr("é", 1)) => 1
        size(strcat(substr("é", 0, 1), "x")) => 2
        "#,
    );
}

#[test]
fn user_map_and_user_home_look_in_the_daemons_tables() {
    struct TestUserTables;
    impl crate::UserTables for TestUserTables {
        fn map(&self, map: &str, input: &str) -> Option<String> {
            ((map, input) == ("labs", "bea")).then(|| "physics, Chemistry".into())
        }

        fn home(&self, user: &str) -> Option<String> {
            (user == "bea").then(|| "/home/bea".into())
        }
    }
    crate::install_user_tables("TEST", std::sync::Arc::new(TestUserTables));
    check(
        r#"
        userMap("labs", "bea") => "physics, Chemistry"
        userMap("labs", "bea", "chemistry") => "Chemistry"
        userMap("labs", "bea", "art", "none") => "physics"
        userMap("labs", "bea", undefined) => "physics"
        userMap("labs", "ana", "art") => undefined
        userMap("labs", undefined, "art", "none") => "none"
        userMap("labs", error, "art", "none") => error
        userHome("bea", "/") => "/home/bea"
        userHome("ana", "/") => "/"
        "#,
    );
}
