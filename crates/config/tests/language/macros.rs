use std::collections::BTreeSet;

use crate::{a, assert_mentions, load, load_as};

fn check(knobs: &str, cases: &[(&str, &str)]) {
    for (written, expected) in cases {
        assert_eq!(a(&format!("{knobs}\nA = {written}\n")), *expected, "{written}");
    }
}

#[test]
fn references_and_defaults() {
    check(
        "N = 2\nHOST_2 = two\nEMPTY =",
        &[
            ("$(n)$(NOPE)$(N)", "22"),
            ("$(HOST_$(N))", "two"),
            ("$(EMPTY:d) $(N:d) $(NOPE:$(NADA:deep)) $(NOPE:f(x-1))", "d 2 deep f(x-1)"),
            ("$(MINUTE:5)", "60"),
            ("$(DOLLAR)(N) $$(N) $$([N + $(N)])", "$(N) $$(N) $$([N + 2])"),
            ("$5 ${N} $( N ) $NOSUCH(N) $(NOPE:a=b) $(N", "$5 ${N} $( N ) $NOSUCH(N) $(NOPE:a=b) $(N"),
        ],
    );
}

#[test]
fn only_a_reference_to_the_knob_itself_is_expanded_at_once() {
    assert_eq!(a("B = old\nA = $(B)\nA = $(A) more $(a)\nB = new"), "new more new");
    assert_eq!(a("A = $(A:seed) x"), "seed x");
}

#[test]
fn the_local_name_outranks_the_subsystem() {
    let text = "X = plain\nCOLLECTOR.X = $(X) collector\nsub1.X = $(X) sub1\nA = <$(X)>";
    for (subsystem, local_name, expected) in [
        ("SCHEDD", None, "<plain>"),
        ("COLLECTOR", Some("SUB2"), "<plain collector>"),
        ("COLLECTOR", Some("SUB1"), "<plain collector sub1>"),
    ] {
        assert_eq!(load_as(subsystem, local_name, text).text("A").unwrap(), expected);
    }
}

#[test]
fn number_functions() {
    check(
        "AREA = 3 * 4\nBIG = 5000000000",
        &[
            ("$INT(AREA) $INT(-3.9) $INT(true) $INT(BIG)", "12 -3 1 5000000000"),
            ("$INT(AREA,n=%04d%%) $INT(-1,%x) $INT(BIG,%d)", "n=0012% ffffffff 705032704"),
            ("$REAL(AREA) $REAL(1.0/3) $REAL(1e20)", "12 0.3333333333333333 1E+20"),
            ("$REAL(AREA,%.2f) $REAL(AREA,%g)", "12.00 12.0"),
        ],
    );
}

#[test]
fn text_functions() {
    check(
        "WORD = abcdef\nLIST = red, green, blue\nI = 1 + 1\nLOWER = toLower(\"AB\")",
        &[
            ("$SUBSTR(WORD,I) $SUBSTR(WORD,1,3) $SUBSTR(WORD,-3,-1) [$SUBSTR(WORD,9)]", "cdef bcd de []"),
            ("$CHOICE(I,LIST) $CHOICE(0, a, b)", "blue a"),
            ("$STRING(LOWER,<%s>) $STRING(LIST)", "<ab> red, green, blue"),
            ("$EVAL(LOWER) $EVAL(7 / 2.0) $EVAL(1/0) $EVAL({1, \"a\"})", "ab 3.500000000000000E+00 error { 1,\"a\" }"),
            ("$ENV(PATH) $ENV(PATH:none)", "UNDEFINED none"),
        ],
    );
}

#[test]
fn path_functions() {
    check(
        "P = /data/run.1/out.tar.gz",
        &[
            ("$Fp(P) $Fpb(P) $Fd(P) $Fdd(P)", "/data/run.1/ /data/run.1 run.1/ data/run.1/"),
            ("$Fn(P) $Fx(P) $Fxb(P) $Fdnx(P)", "out.tar .gz gz run.1/out.tar.gz"),
            ("$Fqn(P) $Fqan(P) $Fw(a/b) $Fn(.rc)", "\"out.tar\" 'out.tar' a\\b .rc"),
            ("$DIRNAME(P) $BASENAME(P) $BASENAME(P,.TAR.gz)", "/data/run.1/ out.tar.gz out"),
        ],
    );
}

#[test]
fn random_functions_are_drawn_afresh_from_all_their_values() {
    fastrand::seed(1);
    let config = load("LIST = x y\nA = $RANDOM_CHOICE(LIST)$RANDOM_INTEGER(1, 6, 4)");
    let seen: BTreeSet<_> = (0..100).map(|_| config.text("A").unwrap()).collect();
    assert_eq!(Vec::from_iter(seen), ["x1", "x5", "y1", "y5"]);
}

#[test]
fn a_failed_function_spoils_only_the_knobs_that_use_it() {
    let config = load("A = 1\nB = x$INT(banana)y");
    assert_eq!(config.integer("A").unwrap(), 1);
    assert_mentions(config.get("B").unwrap_err(), "(<Text>, line 2): $INT() needs a number");
    assert_eq!(config.lenient("B").unwrap().value.unwrap(), "xy");
}
