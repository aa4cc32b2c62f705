use std::time::Duration;

use eyrie_classad::Expr;
use eyrie_config::{Config, KnobOrigin, RawKnob};

use crate::{assert_mentions, load, load_as};

#[test]
fn typed_values_may_be_expressions() {
    let config = load("N = 2 * $(MINUTE)\nHALF = 1 / 2.0\nON = $(N) > 100\nLIST = a, b  c,,d\nE = Cpus > $(N)");
    assert_eq!(config.seconds("N").unwrap(), Duration::from_secs(120));
    assert_eq!((config.real("HALF").unwrap(), config.integer("HALF").unwrap()), (0.5, 0));
    assert!(config.boolean("ON").unwrap());
    assert_eq!(config.list("LIST").unwrap(), ["a", "b", "c", "d"]);
    assert_eq!(config.optional::<Expr>("E").unwrap().unwrap().to_string(), "Cpus > 2 * 60");
    assert_eq!(config.bytes("MAX_COLLECTOR_LOG").unwrap(), Some(10 << 20));
}

#[test]
fn an_empty_knob_is_absent_unless_the_caller_insists() {
    let config = load("COLLECTOR_PORT =\nA =");
    assert_eq!(config.optional::<u16>("COLLECTOR_PORT").unwrap(), None);
    assert_eq!(config.integer("COLLECTOR_PORT").unwrap(), 9618);
    assert_mentions(config.text("A").unwrap_err(), "A is empty (<Text>, line 2)");
    assert_mentions(config.text("B").unwrap_err(), "B is not set");
}

#[test]
fn a_bad_knob_shows_its_winning_spelling_value_and_place() {
    let config = load("BIG = 70000\nTool.Port = $(BIG)\nWAIT = -1");
    assert_eq!(
        config.optional::<u16>("PORT").unwrap_err().to_string(),
        "Tool.Port = 70000 (<Text>, line 2): expected a whole number from 0 to 65535"
    );
    assert_eq!(config.bad("PORT", "in use").to_string(), "Tool.Port = 70000 (<Text>, line 2): in use");
    assert_mentions(config.seconds("WAIT").unwrap_err(), "expected a number of seconds");
}

#[test]
fn a_setting_knows_its_default() {
    let config = load("TOOL.QUERY_TIMEOUT = $(HOUR)");
    let RawKnob { name, raw, default, .. } = config.explain("query_timeout").unwrap();
    assert_eq!((&*name, &*raw, default.as_deref()), ("TOOL.QUERY_TIMEOUT", "$(HOUR)", Some("60")));
    assert_eq!(config.explain("HOUR").unwrap().origin, KnobOrigin::Default);
    assert!(config.is_set("QUERY_TIMEOUT") && !config.is_set("HOUR") && !config.is_set("HOSTNAME"));
}

#[test]
fn unread_lists_the_administrators_settings_that_nothing_used() {
    let text = "A = $(B)\nB = 1\nSCHEDD.B = 2\nFLAG = true\nif $(FLAG)\nTYPO = 1\nendif\nuse ROLE : Submit";
    let config = load_as("SCHEDD", None, text);
    let unread = |config: &Config| {
        config
            .settings()
            .into_iter()
            .filter(|setting| setting.origin.is_administrator() && !config.was_read(&setting.name))
            .map(|setting| setting.name)
            .collect::<Vec<_>>()
    };
    assert_eq!(unread(&config), ["A", "B", "DAEMON_LIST", "SCHEDD.B", "TYPO"]);
    config.clone().get("A").unwrap();
    assert_eq!(unread(&config), ["DAEMON_LIST", "TYPO"]);
}

#[test]
fn every_default_expands() {
    let config = load_as("SCHEDD", None, "");
    let names = config.names();
    assert!(names.len() > 900 && names.is_sorted_by_key(|name| name.to_ascii_uppercase()));
    for name in names {
        config.get(&name).unwrap();
    }
}

#[test]
fn settings_steer_the_host_name_and_address() {
    for (text, expected) in [
        ("HOSTNAME = ignored", "localhost localhost 127.0.0.1"),
        ("NETWORK_HOSTNAME = cm.pool.example", "cm cm.pool.example 127.0.0.1"),
        ("DEFAULT_DOMAIN_NAME = pool.example\nNETWORK_INTERFACE = ::1", "localhost localhost.pool.example ::1"),
        ("NO_DNS = true\nDEFAULT_DOMAIN_NAME = pool.example", "127-0-0-1 127-0-0-1.pool.example 127.0.0.1"),
    ] {
        assert_eq!(crate::a(&format!("{text}\nA = $(HOSTNAME) $(FULL_HOSTNAME) $(IP_ADDRESS)")), expected);
    }
}

#[test]
fn no_matching_interface_leaves_the_address_undefined() {
    let config = load("NETWORK_INTERFACE = eth9");
    assert_eq!(config.get("IP_ADDRESS").unwrap(), None);
    assert_mentions(&config.warnings()[0], "line 1: NETWORK_INTERFACE = eth9 matches no address");
}
