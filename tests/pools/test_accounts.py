"""The accounts, as condor_userprio shows and edits them. Slots and submitters here are only ads."""

import re
import time

import pytest

from pool import OPEN, machine, stays, until

pytestmark = pytest.mark.negotiator

GROUPS = """
    GROUP_NAMES = lab, lab.ice, shop
    GROUP_QUOTA_lab = 6
    GROUP_QUOTA_lab.ice = 4
    GROUP_QUOTA_DYNAMIC_shop = 0.5
    GROUP_ACCEPT_SURPLUS_shop = true
    GROUP_PRIO_FACTOR_lab = 10
    NEGOTIATOR_CONSIDER_PREEMPTION = false
"""
# The weights of the slots that each user holds.
HOLDERS = {"ann": [1], "lab.bo": [1, 1], "lab.ice.cy": [3], "shop.di": [4]}
# With this, priorities stay as they are set.
STILL = "PRIORITY_HALFLIFE = 1e12\n"


@pytest.fixture
def previous(request):
    return request.config.getoption("stock") == "previous"


def claimed(name, user, weight=1):
    return machine(name, StartdIpAddr="<10.77.0.250:20000>", State="Claimed", Activity="Busy", Cpus=weight,
                   SlotWeight=weight, RemoteUser=f"{user.split('.')[-1]}@pool.example", Requirements=False,
                   AccountingGroup=f"{user}@pool.example", EnteredCurrentState=int(time.time()))


def occupy(host):
    slots = [claimed(f"slot{n}@{user}", user, weight) for user, held in HOLDERS.items() for n, weight in enumerate(held)]
    submitters = [{"MyType": "Submitter", "Name": f"{user}@pool.example", "ScheddName": "submit", "IdleJobs": 0,
                   "MyAddress": "<10.77.0.251:20000>", "ScheddIpAddr": "<10.77.0.251:20000>", "WeightedIdleJobs": 0,
                   "RunningJobs": len(held), "WeightedRunningJobs": sum(held)} for user, held in HOLDERS.items()]
    until(lambda: host.advertise("UPDATE_STARTD_AD", *slots) and host.advertise("UPDATE_SUBMITTOR_AD", *submitters))


def edit(host, option, user, *values):
    return until(lambda: host.run("condor_userprio", f"-{option}", f"{user}@pool.example", *values))


def users(host, *attributes, source="-negotiator"):
    lines = host.run("condor_userprio", source, "-af", "Name", *attributes).splitlines()
    return {name.split("@")[0]: [round(float(value.replace("undefined", "0"))) for value in values]
            for name, *values in map(str.split, lines) if "@" in name}


def table(host, *options):
    """A listing, without the times and the hours of use. Stock's rows that tie come in no set order."""
    text = host.run("condor_userprio", *options)
    text = re.sub(r"\d+/\d+(/\d+)? +\d\d:\d\d|\d+\+\d\d:\d\d(:\d\d)?|<now>", "TIME", text)
    return sorted(" ".join(re.sub(r"\b0\.[0-2]\d\b", "0.00", line).split()) for line in text.splitlines())


def test_listings_read_as_those_of_a_stock_manager(pool):
    twin = pool.host("twin", "stock", "MASTER COLLECTOR NEGOTIATOR", GROUPS + STILL + "CONDOR_HOST = twin.pool.example")
    cm = pool.cm(GROUPS + STILL)
    for host in (cm, twin):
        occupy(host)
        edit(host, "setprio", "ann", 3)
        edit(host, "setfactor", "lab.bo", 7)
        edit(host, "setfloor", "lab.ice.cy", 2)
        edit(host, "setceiling", "shop.di", 9)
    for host in (cm, twin):
        until(lambda host=host: users(host, "WeightedResourcesUsed", source="-collector"),
              {user: [sum(held)] for user, held in HOLDERS.items()})
        until(lambda host=host: host.run("condor_userprio", "-constraint", 'Name == "shop"', "-af", "Requested"), "4.0\n")
    views = [[], ["-all"], ["-most"], ["-quotas"], ["-usage"], ["-priority"], ["-flat"], ["-grouporder"],
             ["-hierarchical", "-priority"], ["-surplus", "-sortkey"], ["-constraint", "Floor > 0"]]
    sources = [["-collector"], ["-negotiator"], ["-grouprollup"]]
    others = [["-allusers"], ["-activefrom", 1, 1, 2020], ["-getreslist", "lab.bo@pool.example"]]
    for options in [source + view for source in sources for view in views] + others:
        if options in sources:  # keeps the hours of use small on a slow machine
            for host in (cm, twin):
                host.run("condor_userprio", "-resetall")

        def same(options=options):
            ours, theirs = table(cm, *options), table(twin, *options)
            return [(options, line, line in ours) for line in sorted(set(ours) ^ set(theirs))]

        until(same, [], timeout=20)
    assert any(line.startswith("slot1@lab.bo ") for line in table(cm, *others[-1]))

    def attributes(host, *options):
        return set(re.findall(r"^(\w+?)\d* = ", host.run("condor_userprio", "-long", *options), re.M))

    bookkeeping = {"UnchargedTime", "WeightedUnchargedTime", "TargetType", "CurrentTime", "MyCurrentTime"}
    for options in (["-negotiator"], ["-grouprollup", "-legacy"], ["-grouprollup", "-modular"]):
        assert "SubtreeQuota" in attributes(twin, *options)
        assert attributes(twin, *options) - attributes(cm, *options) <= bookkeeping, options


def test_every_edit_takes_effect_and_survives_kill_9(pool):
    cm = pool.cm(STILL)
    edits = {"setprio": 3, "setfloor": 2, "setceiling": 9, "setaccum": 7200, "setbegin": 1000, "setlast": 2000}
    for option, value in edits.items():
        edit(cm, option, "ann", value)
    edit(cm, "setaccum", "bo", 50)
    edit(cm, "setaccum", "cy", 60)
    edit(cm, "setfactor", "ann", 5)
    shown = ["Priority", "Floor", "Ceiling", "WeightedAccumulatedUsage", "BeginUsageTime", "LastUsageTime"]
    expected = {"ann": [15, 2, 9, 7200, 1000, 2000], "bo": [500, 0, -1, 50, 0, 0], "cy": [500, 0, -1, 60, 0, 0]}
    until(lambda: users(cm, *shown), expected)
    edit(cm, "setfactor", "ann", 5)  # the only edit whose tool waits for the disk
    cm.crash()
    cm.start()
    until(lambda: users(cm, *shown), expected)

    cm.attempt("condor_userprio", "-setceiling", "ann@pool.example", 1, user="alice")
    edit(cm, "resetusage", "bo")
    edit(cm, "delete", "cy")
    until(lambda: users(cm, "WeightedAccumulatedUsage", "Ceiling"), {"ann": [7200, 9], "bo": [0, -1]})
    cm.run("condor_userprio", "-resetall")
    edit(cm, "setceiling", "ann", -1)
    edit(cm, "setfloor", "ann", 0)
    until(lambda: users(cm, "WeightedAccumulatedUsage", "Floor", "Ceiling")["ann"], [0, 0, -1])


def test_leases_end_when_cancelled_or_due_even_after_a_crash(pool, previous):
    if previous:
        pytest.skip("the tools of 23.9 have no leases")
    cm = pool.cm()

    def terms():
        return users(cm, "PriorityFactor", "Floor", "Ceiling").get("ann")

    edit(cm, "setceiling", "ann", 9)
    until(terms, [1000, 0, 9])
    for option, value in (("setceiling", 2), ("setfloor", 1), ("setfactor", 5)):
        edit(cm, option, "ann", value, "-duration", 600)
    again = cm.attempt("condor_userprio", "-setfloor", "ann@pool.example", 3, "-duration", 600)
    assert again.returncode and "already in effect" in again.stderr
    assert cm.attempt("condor_userprio", "-cancelfloorlease", "ann@pool.example", user="alice").returncode
    cm.crash()
    cm.start()
    until(terms, [5, 1, 2])
    for dial in ("ceiling", "floor", "factor"):
        edit(cm, f"cancel{dial}lease", "ann")
    assert terms() == [1000, 0, 9]
    assert cm.attempt("condor_userprio", "-cancelfloorlease", "ann@pool.example").returncode
    assert "lease on" in edit(cm, "setceiling", "ann", 4, "-duration", 2)
    until(terms, [1000, 0, 9])


def test_a_ceiling_holds_jobs_back_until_it_is_lifted(pool, previous):
    cm = pool.cm()
    edit(cm, "setceiling", "alice", 1, *([] if previous else ["-duration", 600]))
    pool.worker(cpus=2)
    job = pool.schedd().submit(count=2)
    until(job.running, 1)
    stays(job.running, 1, seconds=4)
    edit(cm, *(["setceiling", "alice", -1] if previous else ["cancelceilinglease", "alice"]))
    until(job.running, 2)
    until(lambda: re.findall(r"^slot\d@\S+", cm.run("condor_userprio", "-getreslist", "alice@pool.example"), re.M),
          ["slot1@worker.pool.example", "slot2@worker.pool.example"])


def test_a_map_lets_a_user_set_the_factors_of_a_group(pool):
    cm = pool.cm("""
        NEGOTIATOR_CLASSAD_USER_MAP_NAMES = PRIORITY_FACTOR_AUTHORIZATION
        CLASSAD_USER_MAPFILE_PRIORITY_FACTOR_AUTHORIZATION = $(LOCAL_DIR)/factors
    """, start=False)
    cm.write("factors", "* alice@pool.example lab.,shop.\n")
    edit(cm.start(), "setfactor", "ann", 2)
    for asker, user, factor in (("alice", "shop.di", 3), ("alice", "ann", 4), ("bob", "shop.di", 5)):
        done = cm.attempt("condor_userprio", "-setfactor", f"{user}@pool.example", factor, user=asker)
        assert (done.returncode == 0) == (factor == 3), done.stderr
    assert users(cm, "PriorityFactor") == {"ann": [2], "shop.di": [3]}


@pytest.mark.beyond
@pytest.mark.parametrize("collector", ["cm", "stock"])
def test_two_negotiators_keep_their_accounting_ads_apart(pool, collector):
    cm = pool.host("cm", collector, "MASTER COLLECTOR")
    one, other = (pool.negotiator(f"DEFAULT_PRIO_FACTOR = {factor}", name=name) for name, factor in (("one", 3), ("other", 4)))
    occupy(cm)

    def factors():
        ads = cm.ads("-any", "-constraint", 'MyType == "Accounting" && Name == "ann@pool.example"')
        return {ad["NegotiatorName"]: ad["PriorityFactor"] for ad in ads}

    until(factors, {one.fqdn: 3, other.fqdn: 4})
    for source in ("-collector", "-negotiator"):
        listing = ["condor_userprio", source, "-name", other.fqdn, "-af", "Name", "PriorityFactor"]
        until(lambda listing=listing: re.findall(r"ann@\S+ (.*)", cm.run(*listing)), ["4.0"])
    one.stop()
    until(factors, {other.fqdn: 4})
    stays(factors, {other.fqdn: 4}, seconds=1)


@pytest.mark.beyond
def test_the_accounts_of_a_stock_negotiator_are_taken_over(pool, previous):
    cm = pool.host("cm", "stock", "MASTER COLLECTOR NEGOTIATOR", GROUPS + STILL)
    occupy(cm)
    for option, value in (("setprio", 3), ("setceiling", 9), ("setfloor", 2), ("setaccum", 7200), ("setlast", 2000)):
        edit(cm, option, "ed", value)
    edit(cm, "setfactor", "lab.bo", 7)
    if not previous:
        edit(cm, "setceiling", "ed", 4, "-duration", 600)
    # Stock may meet the slots in different cycles, and a use that has not begun yet would begin under Eyrie.
    until(lambda: {user for user, use in users(cm, "WeightedAccumulatedUsage", "BeginUsageTime").items() if all(use)} >= set(HOLDERS))
    shown = ["Priority", "PriorityFactor", "Floor", "Ceiling", "BeginUsageTime"]
    before, usage = users(cm, *shown), users(cm, "WeightedAccumulatedUsage")
    cm.stop()
    journal = cm.dir / "spool/Accountantnew.log"
    written = journal.read_bytes()

    cm.kind = "cm"
    cm.start()
    until(lambda: users(cm, *shown), before)
    assert users(cm, "WeightedAccumulatedUsage", "LastUsageTime")["ed"] == [7200, 2000]
    assert users(cm, "WeightedAccumulatedUsage")["shop.di"] >= usage["shop.di"]
    group = cm.run("condor_userprio", "-negotiator", "-constraint", 'Name == "shop"', "-af", "WeightedAccumulatedUsage")
    assert float(group) >= usage["shop.di"][0]
    if not previous:
        edit(cm, "cancelceilinglease", "ed")
        assert users(cm, "Ceiling")["ed"] == [9]

    cm.configure("DEFAULT_PRIO_FACTOR = 50\nGROUP_PRIO_FACTOR_lab = 20")
    cm.signal("HUP")
    until(lambda: [users(cm, "PriorityFactor")[user] for user in ("ann", "lab.bo")], [[50], [7]])
    assert (cm.dir / "spool/Accountantnew.log.before-eyrie").read_bytes() == written

    # What each of the two changes is there for the other, back and forth.
    for kind, floor in (("stock", 3), ("cm", 4)):
        edit(cm, "setfloor", "ed", floor)
        until(lambda: users(cm, "Floor")["ed"], [floor])
        cm.stop()
        cm.kind = kind
        cm.start()
        until(lambda: users(cm, "Floor", "WeightedAccumulatedUsage").get("ed"), [floor, 7200])
        assert users(cm, "PriorityFactor")["lab.bo"] == [7]


@pytest.mark.beyond
def test_thousands_of_imported_accounts_are_all_listed(pool):
    """They come in one ad of over 50,000 attributes."""
    cm = pool.cm(start=False)
    lines = (f"101 Customer.u{n}@pool.example * *\n103 Customer.u{n}@pool.example Floor {n}\n" for n in range(1, 3501))
    cm.write("spool/Accountantnew.log", "".join(lines))
    cm.start()
    assert until(lambda: users(cm, "Floor", source="-grouprollup")) == {f"u{n}": [n] for n in range(1, 3501)}


@pytest.mark.beyond
def test_slots_that_come_and_go_leave_nothing_behind(pool):
    """Each round replaces 2,000 claimed slots with as many under new names."""
    cm = pool.cm("NEGOTIATOR_INTERVAL = 1\nALLOW_ADMINISTRATOR = *", security=OPEN)
    until(cm.names, set())

    def churn(rounds):
        for number in rounds:
            cm.raw(f"""
                link = connect(port)
                link.sendall(message(13, ad('MyType = "Query"', 'TargetType = "Machine"', "Requirements = true")))
                for n in range(2000):
                    lines = ['State = "Claimed"', 'RemoteUser = "user%d@pool.example"' % (n % 20), "SlotWeight = {number + 1}"]
                    link.sendall(message(UPDATE_STARTD_AD, slot("slot%d@glidein{number}" % n, *lines)))
                result = None
            """)
            until(lambda: users(cm, "WeightedResourcesUsed").get("user19"), [100 * (number + 1)])
        [ad] = cm.ads("-negotiator", "-direct", cm.fqdn)
        return (cm.dir / "spool/Accounts.sqlite").stat().st_size, ad["MonitorSelfResidentSetSize"]

    (_, early_memory), (size, memory) = churn(range(4)), churn(range(4, 12))
    assert size <= 32 << 10 and (cm.dir / "spool/Accounts.sqlite-wal").stat().st_size < 512 << 10
    assert memory - early_memory < 4 << 10, "KiB"
