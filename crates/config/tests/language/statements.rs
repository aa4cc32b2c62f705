use crate::{a, assert_mentions, load, load_as, load_error};

#[test]
fn lines_are_joined_trimmed_and_appended() {
    for (text, expected) in [
        ("\tA =  x # kept \t\n", "x # kept"),
        ("A = one, \\\n# two, \\\n  three\n", "one, three"),
        ("# comment \\\nA = 1\n", "1"),
        ("#opt:oldcomment\n# comment \\\nA = 1\n", ""),
        ("[section]\nA : 1\n", "1"),
        ("N = A\n$(N) = 1\n", "1"),
        ("A += 1\nA += 2\nA +,= 3\nA +&&= 4\n", "1 2,3 && 4"),
        ("A = old\nA @=end\n $(A)\n # gone\n\n if x\n @other\n@end\n", "old\nif x\n@other"),
    ] {
        assert_eq!(a(text), expected, "{text:?}");
    }
}

#[test]
fn conditions() {
    let holds = |condition| a(&format!("SET = 5\nEMPTY =\nif {condition}\nA = 1\nendif")) == "1";
    for condition in ["yes", "-1", "! $(NOPE)", "defined set", "defined $(SET)", "defined use ROLE:Submit"] {
        assert!(holds(condition), "{condition}");
    }
    for condition in ["F", "0.0", "$(EMPTY)", "defined EMPTY", "defined", "$(IsSchedd)", "defined use ROLE:Nope"] {
        assert!(!holds(condition), "{condition}");
    }
    assert!(holds("version == 25.14") && holds("version > 25.14.0") && holds("version != 9.0"));
    assert!(!holds("version > 25.14") && !holds("version < 8.1.6"));
}

#[test]
fn only_the_first_true_branch_is_read() {
    let text = "if false\n if banana\n not a statement\n else\n A = 0\n endif\n\
                elif true\n A += 1\nelif banana\n A += 2\nelse\n A += 3\nendif";
    assert_eq!(a(text), "1");
}

#[test]
fn templates_take_arguments() {
    let config = load(
        "use role : CentralManager, Submit\nuse FEATURE : ChildCollector(7)\n\
         use FEATURE : PartitionableSlot(2, cpus=4, mem=50%)\nuse POLICY : Limit_Job_Runtimes",
    );
    assert_eq!(config.text("DAEMON_LIST").unwrap(), "MASTER COLLECTOR NEGOTIATOR SCHEDD COLLECTOR7");
    assert_eq!(config.text("SLOT_TYPE_2").unwrap(), "cpus=4, mem=50%");
    assert_eq!(config.integer("MAX_JOB_RUNTIME").unwrap(), 86_400);
    let origin = config.explain("SLOT_TYPE_2").unwrap().origin;
    assert_eq!(origin.to_string(), "<Text>, line 3, use FEATURE:PartitionableSlot");
}

#[test]
fn every_template_can_be_used() {
    let titles = include_str!("../../data/templates.txt").lines().filter_map(|line| line.strip_prefix('['));
    for title in titles.map(|title| title.trim_end_matches(']')) {
        let config = load(&format!("use {title}(a, true, 3, 4, 5)\n"));
        for name in config.names() {
            assert!(config.lenient(&name).is_ok(), "{name} after {title}");
        }
    }
}

#[test]
fn auto_use_waits_for_the_last_setting() {
    let text = "AUTO_USE_ROLE_Submit = $(WANTED)\nDAEMON_LIST = MASTER\nWANTED = $(IsMaster)";
    assert_eq!(load_as("MASTER", None, text).list("DAEMON_LIST").unwrap(), ["MASTER", "SCHEDD"]);
    assert_eq!(load(text).list("DAEMON_LIST").unwrap(), ["MASTER"]);
}

#[test]
fn warnings_name_their_line() {
    let config = load("X = disk\nwarning : low $(X)\nif false\nelse if false\nendif\nY =\u{a0}1");
    assert_eq!(config.warnings()[0], "<Text>, line 2: low disk");
    assert_mentions(&config.warnings()[1], "line 4: `else if`");
    assert_mentions(&config.warnings()[2], "line 6: the value of Y has a no-break");
    for (value, cause) in [
        ("a\u{a0}b", "no-break"),
        ("a\u{200b}", "invisible"),
        ("“a”", "curly"),
        (&*eyrie_classad::text_from_bytes(b"\xfc"), "UTF-8"),
    ] {
        assert_mentions(&load(&format!("X += {value}")).warnings()[0], cause);
    }
    assert!(load("X = Zürich, 東京\n# \u{fffd}").warnings().is_empty());
}

#[test]
fn errors_name_their_line_and_cause() {
    for (text, expected) in [
        ("\nWORD", "line 2: expected `NAME = value`"),
        ("A+= 1", "line 1: \"A+\" is not a knob name"),
        ("A @=end\nx\n", "line 1: this value never ends; add a line `@end`"),
        ("if true\nA = 1\n", "line 1: this `if` is never closed"),
        ("if true\nelse\nelif true\nendif", "line 3: `elif` follows `else`"),
        ("endif", "line 1: `endif` has no `if`"),
        ("if 2 > 1\nendif", "line 1: cannot test `2 > 1`"),
        ("use COLOUR : Red", "line 1: `COLOUR` is not a category"),
        ("use ROLE : Pilot", "line 1: ROLE has no template `Pilot`; it has CentralManager, "),
        ("use ROLE : Submit(1", "line 1: the arguments of Submit lack"),
        ("use POLICY : Want_Hold_If(X)", "line 1, use POLICY:WANT_HOLD_IF: too few arguments"),
        ("include maybe : x", "line 1: expected `include [ifexist]"),
        ("#opt:strict\nA : 1", "line 2: after #opt:strict"),
        ("X = here\nerror : stop $(X)", "line 2: stop here"),
    ] {
        let message = load_error(text);
        assert_mentions(&message, expected);
        assert_eq!(message.lines().count(), 1, "{message}");
    }
}
