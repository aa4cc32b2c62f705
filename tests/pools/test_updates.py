"""What real pools send a collector, odd and broken things included. Some tests ask a stock collector the same."""

import pytest

from pool import OPEN, machine, stays, until

pytestmark = pytest.mark.collector


def collector_and_desk(pool, config="", **options):
    cm, desk = pool.collector(config, **options), pool.desk(**options)
    until(desk.names, set())
    return cm, desk


def side_by_side(pool, config=""):
    """A desk for the collector under test, and one for a stock collector with the same config."""
    _, ours = collector_and_desk(pool, config)
    elsewhere = "CONDOR_HOST = judge.pool.example\n"
    pool.host("judge", "stock", "MASTER COLLECTOR", elsewhere + config)
    theirs = pool.desk(elsewhere, name="judge-desk")
    until(theirs.names, set())
    return ours, theirs


def test_a_malformed_ad_costs_only_itself_and_is_logged_with_its_sender(pool):
    cm, desk = collector_and_desk(pool, security=OPEN)
    desk.raw(r"""
        link = connect(port)
        for body in (slot("first"), slot("backslash", r'OSIssue = "\S"'), slot("broken", 'ClaimId = "hush" +'),
                     ad("no name"), number(10**9), slot("last")):
            link.sendall(message(UPDATE_STARTD_AD, body))
        result = None""")
    until(desk.names, {"first", "backslash", "last"})
    assert desk.run("condor_status", "-constraint", 'Name == "backslash"', "-af", "OSIssue") == "\\S\n"
    [line] = until(lambda: [line for line in cm.log().splitlines() if "broken" in line])
    assert desk.ip in line and "ClaimId" in line and "hush" not in cm.log()


def test_a_flood_of_malformed_ads_is_logged_at_a_bounded_rate(pool):
    cm, desk = collector_and_desk(pool, security=OPEN)
    desk.raw("""
        connect(port).sendall(message(UPDATE_STARTD_AD, slot("bad", "A = (")) * 3000 + message(UPDATE_STARTD_AD, slot("good")))
        result = None""")
    until(desk.names, {"good"})
    assert until(lambda: cm.log().count("malformed")) < 30


def test_acknowledged_and_merged_updates(pool):
    _, desk = collector_and_desk(pool, security=OPEN)
    assert desk.raw("""
        link = connect(port)
        link.sendall(message(UPDATE_STARTD_AD_WITH_ACK, slot("a", "Kept = 1", "Changed = 1")))
        result = link.recv(13, socket.MSG_WAITALL)[5:] == number(1)
        for name in ("nobody", "a"):
            connect(port).sendall(message(MERGE_STARTD_AD, slot(name, "Changed = 2", "Added = 3")))""")
    until(lambda: desk.run("condor_status", "-af", "Name", "Kept", "Changed", "Added"), "a 1 2 3\n")


def test_slow_readers_delay_neither_a_look_up_nor_a_cycle(pool):
    cm, desk = pool.cm(security=OPEN + "ALLOW_WRITE = *\nSEC_DEFAULT_AUTHENTICATION = OPTIONAL"), pool.desk(security=OPEN)
    until(lambda: desk.names("-negotiator"))
    active, located, cycles = desk.raw("""
        import time
        padding = [f'Pad{n} = "{n:01000}"' for n in range(30)]
        connect(port).sendall(b"".join(message(UPDATE_STARTD_AD, slot(f"s{n}", *padding)) for n in range(500)))
        collector = htcondor2.Collector()
        while len(collector.query(htcondor2.AdType.Startd, projection=["Name"])) < 500:
            time.sleep(0.2)
        readers = [connect(port, receive_buffer=4096) for _ in range(60)]
        for reader in readers:
            reader.sendall(message(QUERY_STARTD_ADS, ad('TargetType = "Machine"')))
        for reader in readers:
            reader.recv(1)
        cycles = set()
        for _ in range(100):
            cycles.add(collector.query(htcondor2.AdType.Negotiator)[0].get("LastNegotiationCycleTime0"))
            if len(cycles) > 2:
                break
            time.sleep(0.3)
        located = collector.locate(htcondor2.DaemonType.Negotiator)["Name"]
        result = collector.query(htcondor2.AdType.Collector)[0]["ActiveQueryWorkers"], located, len(cycles)""")
    assert active >= 60 and located == cm.fqdn and cycles > 2


def test_every_type_of_ad_comes_back_as_it_does_from_stock(pool):
    sent = {
        "STARTD_AD": "Machine", "SCHEDD_AD": "Scheduler", "SUBMITTOR_AD": "Submitter", "MASTER_AD": "DaemonMaster",
        "COLLECTOR_AD": "Collector", "NEGOTIATOR_AD": "Negotiator", "ACCOUNTING_AD": "Accounting", "GRID_AD": "Grid",
        "LICENSE_AD": "License", "STORAGE_AD": "Storage", "HAD_AD": "HAD", "AD_GENERIC": "glideresource",
    }
    extras = {"Test": True, "SlotID": 1, "HashName": "h", "Owner": "o", "ScheddName": "s", "DaemonStartTime": 1,
              "AuthenticatedIdentity": "forged@else", "AuthenticationMethod": "FORGED", "UpdatesTotal": 99}
    answers = []
    for desk in side_by_side(pool):
        for number in (1, 2, 5):
            for command, kind in sent.items():
                assert desk.advertise(f"UPDATE_{command}", machine(kind, MyType=kind, UpdateSequenceNumber=number, **extras))
        until(lambda: len(desk.ads("-any", "-constraint", "UpdateSequenceNumber == 5 && Test")), len(sent) + 1)
        ads = desk.ads("-any", "-constraint", "Test")
        answers.append({ad["MyType"]: {**ad, "LastHeardFrom": type(ad["LastHeardFrom"])} for ad in ads})
    ours, theirs = answers
    assert ours.keys() == theirs.keys()
    for kind in sent.values():
        assert ours[kind] == theirs[kind]
    assert ours["Machine"]["AuthenticatedIdentity"] == "condor@password"


def test_queries_are_answered_as_stock_answers_them(pool):
    answers = []
    for desk in side_by_side(pool):
        desk.run("condor_advertise", "-multiple", "UPDATE_STARTD_AD", input="\n".join(
            f'MyType = "Machine"\nName = "s{n}"\nMachine = "m"\nCpus = {n}\nSpare = Cpus - Used\nUsed = MY.Busy\nBusy = 1\n'
            for n in range(4)))
        desk.advertise("UPDATE_AD_GENERIC", {"MyType": "Thing", "Name": "thing", "Cpus": 2})
        until(lambda: len(desk.names("-any", "-constraint", "Cpus >= 0")), 5)
        answers.append(desk.python("""
            def ask(*query):
                ads = htcondor2.Collector().query(*query)
                return sorted(sorted((name, str(value)) for name, value in ad.items()) for ad in ads)
            slots, any = htcondor2.AdType.Startd, htcondor2.AdType.Any
            result = [ask(slots, "Spare > 0", ["Spare"]), ask(slots, "TARGET.Cpus > 1", ["Name"]),
                      ask(slots, "MY.Cpus > 1", ["name", "Missing"]), ask(slots, "Cpus", ["Name"]),
                      ask(slots, '"text"', ["Name"]), ask(any, "Cpus == 2", ["Name"]),
                      ask(htcondor2.AdType.Generic, "Cpus == 2", ["Name"])]"""))
    assert answers[0] == answers[1] and len(answers[0][0]) == 2


def test_identity_through_a_child_collector_is_the_childs(pool):
    cm, desk = collector_and_desk(pool)
    below = "CONDOR_HOST = child.pool.example\nALLOW_DAEMON = $(ALLOW_DAEMON), alice@pool.example\n"
    child = pool.host("child", "stock", "MASTER COLLECTOR", f"{below}CONDOR_VIEW_HOST = {cm.address}")
    until(child.names, set())
    child.advertise("UPDATE_STARTD_AD", machine("a", AuthenticatedIdentity="forged@else"), user="alice")
    assert until(child.ads)[0]["AuthenticatedIdentity"] == "alice@pool.example"
    assert until(desk.ads)[0]["AuthenticatedIdentity"] == "condor@password"


def test_large_ads_arrive_by_udp_from_a_worker_and_from_a_stock_child(pool):
    cm, desk = collector_and_desk(pool)
    cm.firewall(f"udp dport {pool.port} counter")
    below = "CONDOR_HOST = child.pool.example\n"
    large = "".join(f'Pad{n} = "{n:0200}"\n' for n in range(300)) + "STARTD_ATTRS = " + " ".join(f"Pad{n}" for n in range(300))
    pool.host("child", "stock", "MASTER COLLECTOR", f"{below}CONDOR_VIEW_HOST = {cm.address}")
    near = pool.worker(f"UPDATE_COLLECTOR_WITH_TCP = false\n{large}", name="near", cpus=2)
    far = pool.worker(below + large, name="far", cpus=2)
    until(lambda: desk.names("-constraint", "size(Pad299) == 200"), near.slots | far.slots)
    assert cm.counted() > 4 * 60


def test_a_udp_update_after_agreeing_on_no_security(pool):
    _, desk = collector_and_desk(pool, security=OPEN)
    desk.advertise("UPDATE_STARTD_AD", machine("datagram"), flags=["-udp"])
    until(desk.names, {"datagram"})


@pytest.mark.parametrize("command, invalidate, target, flag", [
    ("UPDATE_MASTER_AD", "INVALIDATE_MASTER_ADS", "glidefactory", "-master"),
    ("UPDATE_LICENSE_AD", "INVALIDATE_LICENSE_ADS", "glidefactory", "-any"),
    ("UPDATE_AD_GENERIC", "INVALIDATE_ADS_GENERIC", "glidefactory", "-any"),
])
def test_the_collector_as_a_message_bus(pool, command, invalidate, target, flag):
    """glideinWMS sends invented types under stock's commands, and withdraws them by expression."""
    _, desk = collector_and_desk(pool)
    desk.advertise(command, *({"MyType": target, "GlideinMyType": target, "Name": f"{entry}@{factory}", "Factory": factory}
                              for entry in "ab" for factory in ("east", "west")))

    def messages():
        return desk.names(flag, "-constraint", f'MyType == "{target}"')

    until(messages, {"a@east", "b@east", "a@west", "b@west"})
    desk.run("condor_advertise", invalidate, input=f"""MyType = "Query"
TargetType = "{target}"
Requirements = (Factory == "east") && (GlideinMyType == "{target}")
""")
    until(messages, {"a@west", "b@west"})


def test_claim_ids_reach_no_reader_however_it_asks(pool):
    _, desk = collector_and_desk(pool)
    reader = pool.desk(name="reader", password=None)
    desk.advertise("UPDATE_STARTD_AD", machine("a", ClaimId="hush", _condor_PrivRemoteAdminCapability="hush"))
    until(reader.names, {"a"})
    assert reader.names("-constraint", 'ClaimId == "hush"') == set()
    everything = reader.run("condor_status", "-any", "-long") + reader.run("condor_status", "-af", "ClaimId")
    assert "hush" not in everything and "Capability" not in everything
    assert "hush" not in reader.attempt("condor_status", "-any", "-long", "-admin").stdout


def test_a_user_may_advertise_only_their_own_submitter_ad(pool):
    cm, _ = collector_and_desk(pool)
    for name in ("bob@pool.example", "group.alice@pool.example"):
        cm.advertise("UPDATE_OWN_SUBMITTOR_AD", machine(name, MyType="Submitter", ScheddName="s"), user="alice")
    until(lambda: cm.names("-submitters"), {"group.alice@pool.example"})
    stays(lambda: cm.names("-submitters"), {"group.alice@pool.example"}, seconds=1)


@pytest.mark.parametrize("first, second", [("stock", "cm"), ("cm", "stock")])
def test_absent_ads_pass_between_stock_and_eyrie(pool, first, second):
    config = "CLASSAD_LIFETIME = 3\nABSENT_REQUIREMENTS = true\nCOLLECTOR_PERSISTENT_AD_LOG = $(SPOOL)/absent.log"
    cm, desk = pool.host("cm", first, "MASTER COLLECTOR", config), pool.desk()
    until(desk.names, set())
    desk.advertise("UPDATE_STARTD_AD", machine("gone", Note='a "quoted" text'))
    until(lambda: desk.names("-absent"), {"gone"})
    cm.stop()
    cm.run("chown", "-R", "condor", "spool", "log")
    cm.kind = second
    cm.start()
    until(lambda: [ad["Note"] for ad in desk.ads("-absent")], ['a "quoted" text'])
