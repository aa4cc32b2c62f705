//! Tests that the parser and the printer agree, and that syntax errors say what is wrong.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use crate::eval::tests::NOW;
use crate::{EvalContext, Expr, Value};

pub(crate) fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn words(text: &'static str) -> impl Strategy<Value = &'static str> {
    select(text.split(' ').collect::<Vec<_>>())
}

/// Source text that parses.
pub(crate) fn source() -> impl Strategy<Value = String> {
    let leaves = r#"0 1 -7 2.5 -1e300 true undefined error "" "A" "x\"y" "a\b" a b MY.a target.b .a 'is' 'a-b' MY"#;
    words(leaves).prop_map(str::to_owned).prop_recursive(4, 32, 3, |inner| {
        let operator = words("+ - * / % < <= > >= == != =?= isnt && && || & | ^ << >> >>>");
        let template = words("(@) -@ !@ ~@ @?@:@ (@)?:(@) (@)[@] (@).a {} {@,@} [] [a=@;B=@] size(@) strcat(@,@)");
        prop_oneof![
            (inner.clone(), operator, inner.clone()).prop_map(|(a, operator, b)| format!("{a} {operator} {b}")),
            (template, [inner.clone(), inner.clone(), inner]).prop_map(|(template, parts)| parts
                .iter()
                .fold(template.to_owned(), |text, part| text.replacen('@', part, 1))),
        ]
    })
}

fn random_text(pieces: &'static str, most: usize) -> impl Strategy<Value = String> {
    prop::collection::vec(words(pieces), 0..most).prop_map(|pieces| pieces.concat().replace('_', " "))
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn what_is_printed_parses_back(source in source()) {
        let expr = Expr::parse(&source).unwrap();
        prop_assert_eq!(Expr::parse(&expr.to_string()), Ok(expr));
    }

    #[test]
    fn any_text_parses_or_is_pointed_at(text in random_text("( ) [ ] { } , ; . ? : = ! - \" ' \\ / * a e 0 1 é \0 \n _ is", 12)) {
        for parsed in [Expr::parse(&text), Expr::parse_new(&text)] {
            match parsed {
                Ok(expr) => prop_assert!(!expr.eval(&EvalContext::new(NOW)).to_string().is_empty()),
                Err(error) => {
                    prop_assert!(text.is_char_boundary(error.offset()));
                    prop_assert_eq!(error.pointer(&text).lines().count(), 2);
                }
            }
        }
    }

    #[test]
    fn the_scalar_path_agrees_with_the_parser(text in random_text("- . 0 1 8 9223372036854775808 e + \" \" \\ \0 \n TRUE error is _", 5)) {
        if let Some(value) = Value::literal(&text) {
            let expr = Expr::parse(&text).unwrap();
            prop_assert_eq!(expr.as_literal(), Some(value));
        }
    }

    #[test]
    fn any_string_survives_printing(text in random_text("\" \\ \n a _", 8), real in any::<f64>()) {
        let list: Value<'_> = [text.as_str().into(), real.into()].into_iter().collect();
        let cases = [
            (Value::from(text.as_str()).to_string(), Value::from(text.as_str())),
            (format!("{list}[0]"), text.as_str().into()),
            (format!("{list}[1]"), real.into()),
        ];
        for (printed, value) in cases {
            let expr = Expr::parse(&printed).unwrap();
            prop_assert_eq!(expr.eval(&EvalContext::new(NOW)), value);
        }
    }
}

#[test]
fn the_scalar_path_takes_the_common_forms() {
    let cases =
        [("-12", (-12).into()), ("1.5E+03", 1500.0.into()), ("False", false.into()), (r#""C:\""#, "C:\\".into())];
    for (text, value) in cases {
        assert_eq!(Value::literal(text), Some(value));
    }
    assert_eq!(Value::literal(r#""a" == "b""#), None);
}

#[test]
fn the_dialects_differ_in_their_strings() {
    let context = EvalContext::new(NOW);
    assert_eq!(Expr::parse(r#""a\n\"b\""#).unwrap().eval(&context), r#"a\n"b\"#.into());
    assert_eq!(Expr::parse_new(r#""a\n\"\101" "b\\""#).unwrap().eval(&context), "a\n\"Ab\\".into());
}

#[test]
fn errors_say_what_was_expected_and_where() {
    let cases = [
        ("1 +", "expected a value at column 4, where the text ends"),
        ("f(1 2)", "expected `,` or `)` at column 5: `2)`"),
        ("a = \x1b[0m", "expected an operator or the end of the expression at column 3: `= \\u{1b}[0m`"),
        ("007", "expected an integer with no leading zero at column 1: `007`"),
        ("[a = 1;\n é = 2]", "expected an attribute name at line 2, column 2: `é = 2]`"),
    ];
    for (source, message) in cases {
        assert_eq!(Expr::parse(source).unwrap_err().to_string(), message);
    }
    let source = "Id == \"secret";
    let error = Expr::parse(source).unwrap_err();
    assert_eq!(error.without_text(), "expected an end to the string that starts at column 7");
    assert_eq!(error.pointer(source), "Id == \"secret\n      ^");
}
