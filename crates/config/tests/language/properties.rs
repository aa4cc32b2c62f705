use eyrie_config::{Config, ConfigSource};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::load;

fn seeded() -> ProptestConfig {
    ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(9618), failure_persistence: None, ..Default::default() }
}

fn soup(pieces: &'static str) -> impl Strategy<Value = String> {
    vec(select(pieces.split('~').collect::<Vec<_>>()), 0..12).prop_map(|pieces| pieces.concat())
}

const VALUE_PIECES: &str = "$(~$(~)~)~)~(~:~,~$~$$~A~B~DOLLAR~é~/~.~\"~-1~9223372036854775807~%d~%.9s~%~ ~\\~$INT(~$REAL(~\
    $EVAL(~$STRING(~$SUBSTR(~$CHOICE(~$ENV(~$Fdqb(~$Fxb(~$Fpn(~$BASENAME(~$RANDOM_CHOICE(~$RANDOM_INTEGER(";
const LINE_PIECES: &str = "\n~\n~A~ ~=~:~+~@~@=~\\\n~#~[~é~if ~elif ~else~endif~!~defined ~version ~>=~8.1~true~use ~\
    ROLE:~FEATURE:~Submit~StaticSlots~(~)~,~$(A)~error~warning";

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_value_expands_or_is_blamed_on_its_line(a in soup(VALUE_PIECES), b in soup(VALUE_PIECES)) {
        let loaded = Config::load(&ConfigSource::text(&format!("B = {b};\nA = {a};\n")), "TOOL", None);
        match loaded.map(|config| config.get("A")) {
            Ok(Ok(value)) => prop_assert!(value.is_some_and(|value| value.ends_with(';'))),
            Ok(Err(bad)) => prop_assert!(bad.to_string().contains("<Text>, line 2")),
            Err(error) => prop_assert!(error.to_string().starts_with("<Text>, line ")),
        }
    }

    #[test]
    fn windows_line_ends_and_a_byte_order_mark_change_nothing(lines in soup(LINE_PIECES)) {
        let outcome = |text: &str| {
            let loaded = Config::load(&ConfigSource::text(text), "TOOL", None);
            loaded.map(|config| config.settings()).map_err(|error| error.to_string())
        };
        let text = format!("A = 1\n{lines}\n");
        prop_assert_eq!(outcome(&format!("\u{feff}{}", text.replace('\n', "\r\n"))), outcome(&text));
    }

    /// Each knob holds words and references to the knobs before it.
    #[test]
    fn rewriting_equals_plain_recursion(knobs in vec(vec((any::<bool>(), 0..8_usize), 0..4), 1..8)) {
        let mut text = String::new();
        let mut expected = Vec::<String>::new();
        for (n, parts) in knobs.iter().enumerate() {
            let mut written = String::new();
            let mut value = String::new();
            for &(is_reference, other) in parts {
                if is_reference && other < n {
                    written += &format!("$(k$(NOPE:{other}))");
                    value += &expected[other];
                } else {
                    written += &format!("w{other}");
                    value += &format!("w{other}");
                }
            }
            text = format!("K{n} = {written}\n{text}");
            expected.push(value);
        }
        let config = load(&text);
        for (n, value) in expected.iter().enumerate() {
            prop_assert_eq!(&config.get(&format!("K{n}")).unwrap().unwrap_or_default(), value);
        }
    }
}
