"""Sub-collectors in one process, and forwarding between hosts, to and from stock collectors."""

import re

import pytest

from pool import machine, stays, until

pytestmark = pytest.mark.reach


def tier(pool, name, parents="", config="", kind="cm", **options):
    """A collector on a host of its own, once it answers."""
    hosts = " ".join(f"{parent}.pool.example:{pool.port}" for parent in parents.split())
    config = f"""
        CONDOR_HOST = {name}.pool.example
        CONDOR_VIEW_HOST = {hosts}
        UPDATE_VIEW_COLLECTOR_WITH_TCP = true
        {config}"""
    host = pool.host(name, kind, "MASTER COLLECTOR", config, **options)
    until(lambda: host.names("-collector"))
    return host


def child(name, arguments, parent="localhost"):
    return f"""
        {name} = $(COLLECTOR)
        {name}_ARGS = -f -local-name {name} {arguments}
        {name}.CONDOR_VIEW_HOST = {parent}
        DAEMON_LIST = $(DAEMON_LIST) {name}
    """


def update(host, address, *ads, command="UPDATE_STARTD_AD"):
    assert host.advertise(command, *ads, flags=("-pool", address))


def invalidate(host, address, name):
    update(host, address, machine(name, MyType="Query", TargetType="Machine"), command="INVALIDATE_STARTD_ADS")


def invalidate_all(host, address):
    query = 'MyType = "Query"\nTargetType = "Machine"\nRequirements = true\n'
    host.run("condor_advertise", "-pool", address, "INVALIDATE_STARTD_ADS", input=query)


def values(host, attribute, *args):
    return dict(line.split() for line in host.run("condor_status", *args, "-af", "Name", attribute).splitlines())


def statistics(host, address, *names):
    return host.run("condor_status", "-pool", address, "-collector", "-af", *names).split()


def test_each_of_41_children_is_reached_by_its_port_and_by_its_socket_name(pool):
    ports = [pool.new_port() for _ in range(41)]
    children = "".join(f"""
        COLLECTOR{n} = $(COLLECTOR)
        COLLECTOR{n}_ARGS = -f -p {port} -sock collector{n}
        COLLECTOR{n}_ENVIRONMENT = "_CONDOR_COLLECTOR_LOG=$(LOG)/Collector{n}Log"
        DAEMON_LIST = $(DAEMON_LIST) COLLECTOR{n}""" for n, port in enumerate(ports))
    cm = tier(pool, "cm", config="CONDOR_VIEW_HOST = localhost" + children)
    forms = [(f"{cm.fqdn}:{port}", f"{cm.address}?sock=collector{n}") for n, port in enumerate(ports)]
    until(lambda: cm.names("-pool", forms[-1][0]), set())
    for n, (by_port, by_name) in enumerate(forms):
        update(cm, by_port, machine(f"port{n}"))
        update(cm, by_name, machine(f"name{n}"))
    until(cm.names, {f"{form}{n}" for n in range(41) for form in ("port", "name")})
    assert [cm.names("-pool", address) for address in forms[7]] == [{"port7", "name7"}] * 2
    assert statistics(cm, cm.address, "MachineAds", "UpdatesTotal_Slot") == ["82", "82"]
    assert statistics(cm, forms[7][0], "MachineAds", "UpdatesTotal_Slot") == ["2", "2"]


def test_a_view_has_its_own_rules_and_touches_only_its_own_ads(pool):
    cm = tier(pool, "cm", config=child("LEFT", "-sock left") + child("RIGHT", "-sock right")
              + child("LEAF", "-sock leaf", parent="$(COLLECTOR_HOST)?sock=left") + """
        COLLECTOR_REQUIREMENTS = Name != "banned" && (MyType != "Machine" || AuthenticatedIdentity == "condor@family")
        LEFT.COLLECTOR_REQUIREMENTS = true
        LEAF.COLLECTOR_REQUIREMENTS = Name != "unwanted"
        RIGHT.COLLECTOR_REQUIREMENTS = true
        RIGHT.CLASSAD_LIFETIME = 100""")
    left, right, leaf = (f"{cm.address}?sock={name}" for name in ("left", "right", "leaf"))
    desk = pool.desk()
    until(lambda: [desk.names("-pool", view) for view in (left, right, leaf)], [set()] * 3)
    heard = int(desk.run("date", "+%s")) - 200
    update(desk, cm.address, machine("direct"))
    update(desk, leaf, machine("banned"), machine("unwanted"), machine("moved"), machine("old", LastHeardFrom=heard))
    until(desk.names, {"moved", "old"})
    update(desk, right, machine("moved"), machine("expired", LastHeardFrom=heard), machine("last"))
    until(desk.names, {"moved", "old", "last"})
    assert set(values(desk, "AuthenticatedIdentity").values()) == {"condor@password"}
    cm.run("condor_reconfig")
    assert [desk.names("-pool", view) for view in (left, leaf, right)] == [{"old"}, {"old"}, {"moved", "last"}]
    invalidate(desk, leaf, "moved")
    invalidate_all(desk, left)
    until(desk.names, {"moved", "last"})
    [top], [view] = desk.ads("-collector"), desk.ads("-collector", "-pool", left)
    assert "sock=left" in view["MyAddress"] and top["MyAddress"] != view["MyAddress"] and top["MachineAds"] == 2


def test_a_job_runs_on_a_slot_that_came_through_stock_and_eyrie_in_turn(pool):
    cm = pool.cm()
    tier(pool, "upper", "cm", kind="stock")
    tier(pool, "lower", "upper", "COLLECTOR_FORWARD_FILTERING = true")
    worker = pool.worker("CONDOR_HOST = lower.pool.example")
    job = pool.schedd("CONDOR_HOST = lower.pool.example").submit(script="hostname")
    assert job.finish() == [0] and job.output() == f"{worker.fqdn}\n"
    worker.stop()
    until(cm.names, set())


def test_updates_and_invalidations_on_one_connection_leave_the_exact_set_at_a_parent_that_refuses_some(pool):
    top = tier(pool, "top", config="COLLECTOR_REQUIREMENTS = Bad =!= true", kind="stock")
    lenient = tier(pool, "lenient")
    cm = tier(pool, "cm", "top lenient", """
        SEC_DEFAULT_AUTHENTICATION = OPTIONAL
        SEC_DEFAULT_ENCRYPTION = OPTIONAL
        SEC_DEFAULT_INTEGRITY = OPTIONAL
        ALLOW_ADVERTISE_STARTD = *""")
    for first in (0, 1):
        cm.raw(f"""
            link = connect(port)
            for n in range(1500):
                link.sendall(message(UPDATE_STARTD_AD, slot(f"s{{n}}", f"Bad = {{n % 300 == 8}}")))
                if n % 3 == {first} and n >= 30:
                    link.sendall(message(13, slot(f"s{{n - 30}}")))
            result = None""")
        kept = {n for n in range(1500) if n % 3 != first or n >= 1470}
        until(lambda: [cm.names(), lenient.names()], [{f"s{n}" for n in kept}] * 2)
        until(top.names, {f"s{n}" for n in kept if n % 300 != 8})
    until(lambda: set(re.findall(r'refuses the ad of "s(\d+)"', cm.log())), {"8", "308", "608", "908", "1208"})
    until(lambda: cm.log().count("forwarding all ads"), 2)
    stays(lambda: values(top, "UpdatesTotal"), values(top, "UpdatesTotal"), seconds=2)


def test_an_update_counts_once_when_the_view_host_leads_back_to_the_collector(pool):
    other = tier(pool, "other", "cm", kind="stock")
    port = pool.new_port()
    cm = tier(pool, "cm", "other", f"""
        CONDOR_VIEW_HOST = $(CONDOR_VIEW_HOST) localhost 127.0.0.1 cm $(FULL_HOSTNAME) $(IP_ADDRESS) $(IP_ADDRESS):{port}""")
    # A port that it cannot recognise as its own.
    cm.run("nft", "-f", "-", input=f"""table ip detour {{\nchain out {{\ntype nat hook output priority 0
        tcp dport {port} dnat to {cm.ip}:{pool.port}\n}}\n}}\n""")
    until(lambda: cm.log().count("forwarding all ads"), 2)
    update(cm, cm.address, machine("ours"))
    until(other.names, {"ours"})
    update(other, other.address, machine("theirs"))
    until(cm.names, {"ours", "theirs"})
    stays(lambda: values(cm, "UpdatesTotal"), {"ours": "1", "theirs": "1"}, seconds=2)
    invalidate(cm, cm.address, "ours")
    until(other.names, {"theirs"})


def test_a_parent_that_is_away_delays_no_other_and_catches_up_on_its_return(pool):
    frozen, dead, alive = tier(pool, "frozen"), tier(pool, "dead", kind="stock"), tier(pool, "alive")
    cm = tier(pool, "cm", "dead", child("EDGE", "-sock edge", parent=f"localhost {frozen.address} {alive.address}"))
    edge = f"{cm.address}?sock=edge"
    until(lambda: cm.names("-pool", edge), set())
    update(cm, edge, machine("kept"), machine("gone"))
    until(lambda: [parent.names() for parent in (frozen, dead, alive)], [{"kept", "gone"}] * 3)
    frozen.signal("STOP")
    dead.crash()
    # More than the frozen parent's socket can hold.
    large = [machine(f"s{n}", Padding="x" * 100_000) for n in range(100)]
    update(cm, cm.address, machine("direct"))
    update(cm, edge, *large)
    invalidate(cm, edge, "gone")
    expected = {"kept", *(ad["Name"] for ad in large)}
    until(alive.names, expected, timeout=20)
    frozen.signal("CONT")
    dead.start()
    until(lambda: [frozen.names(), dead.names()], [expected, expected | {"direct"}])


def test_between_eyries_a_job_runs_each_type_needs_its_level_and_a_gap_is_mended(pool):
    cm = pool.cm("DENY_ADVERTISE_MASTER = */lower.pool.example")
    lower = tier(pool, "lower", "cm", "CONDOR_VIEW_CLASSAD_TYPES = Machine, Submitter, DaemonMaster")
    worker = pool.worker("CONDOR_HOST = lower.pool.example", partitionable=True, cpus=2)
    assert pool.schedd("CONDOR_HOST = lower.pool.example").submit(script="true", count=2).finish() == [0, 0]
    assert lower.fqdn in lower.names("-master") - cm.names("-master")
    until(lambda: "refuses" in lower.log())
    worker.stop()

    update(lower, lower.address, machine("a", Load=1, Old=1), machine("b", Load=1))
    until(lambda: values(cm, "Load"), {"a": "1", "b": "1"})
    cm.firewall(f"ip saddr {lower.ip} meta l4proto tcp reject with tcp reset")
    update(lower, lower.address, machine("a", Load=2))
    invalidate(lower, lower.address, "b")
    until(lambda: "out of reach" in lower.log())
    cm.firewall()
    until(lambda: values(cm, "Load"), {"a": "2"})
    update(lower, lower.address, machine("a", New=1))
    until(lambda: [values(cm, name)["a"] for name in ("Load", "Old", "New")], ["undefined", "undefined", "1"])


def test_types_filtering_and_projection_choose_what_a_parent_gets(pool):
    top = tier(pool, "top", kind="stock")
    cm = tier(pool, "cm", "top", """
        CONDOR_VIEW_CLASSAD_TYPES = Machine, glideresource
        COLLECTOR_FORWARD_FILTERING = true
        COLLECTOR_FORWARD_INTERVAL = 2000000000
        COLLECTOR_FORWARD_PROJECTION = "MyType Name MyAddress State Load" """)
    update(cm, cm.address, machine("skipped", MyType="Submitter"), command="UPDATE_SUBMITTOR_AD")
    update(cm, cm.address, machine("resource", MyType="glideresource"), command="UPDATE_AD_GENERIC")
    update(cm, cm.address, machine("a", State="Owner", Load=1, Extra=1), machine("b", State="Owner", Load=1))
    until(lambda: values(top, "Extra"), {"a": "undefined", "b": "undefined"})
    update(cm, cm.address, machine("a", State="Owner", Load=2), machine("b", State="Claimed", Load=2))
    until(lambda: values(top, "Load"), {"a": "1", "b": "2"})
    assert top.names("-any") & {"resource", "skipped"} == {"resource"}
    update(cm, cm.address, machine("resource", MyType="Query", TargetType="glideresource"), command="INVALIDATE_ADS_GENERIC")
    until(lambda: "resource" not in top.names("-any"))
