"""What a negotiator may see, how it divides the pool, and whom it tells of a match."""

import contextlib
from collections import Counter

import pytest

from cedar import Expression, sinful
from console import ON_COMMAND, TRUSTING, Console, free_slot
from pool import stays, until
from scripted_schedd import ScriptedSchedd

pytestmark = pytest.mark.negotiator


def test_constraints_hide_slots_submitters_and_jobs(pool):
    cm = pool.cm("""
        NEGOTIATOR_SLOT_CONSTRAINT = SlotID != 1
        NEGOTIATOR_SUBMITTER_CONSTRAINT = Name != "bob@pool.example"
        NEGOTIATOR_JOB_CONSTRAINT = Shy =!= true
    """)
    pool.worker(cpus=4)
    schedd = pool.schedd()
    hidden = [schedd.submit("requirements = TARGET.SlotID == 1"), schedd.submit("requirements = TARGET.SlotID == 2", user="bob"),
              schedd.submit("requirements = TARGET.SlotID == 3\n+Shy = true")]
    until(schedd.submit("requirements = TARGET.SlotID == 4").starts)
    stays(lambda: [job.starts() for job in hidden], [[]] * 3, seconds=4)
    cm.configure("NEGOTIATOR_SLOT_CONSTRAINT =\nNEGOTIATOR_SUBMITTER_CONSTRAINT =\nNEGOTIATOR_JOB_CONSTRAINT =")
    cm.run("condor_reconfig")
    until(lambda: [job.starts() for job in hidden], [["worker"]] * 3)


def test_two_negotiators_each_hand_out_their_own_slots(pool):
    for site, add in (("east", pool.cm), ("west", pool.negotiator)):
        add(f"""
            NEGOTIATOR_NAME = {site}
            NEGOTIATOR_SLOT_CONSTRAINT = Machine == "{site}.pool.example"
            NEGOTIATOR_MATCH_EXPRS = Matchmaker
            Matchmaker = "{site}"
        """)
        pool.worker(name=site)
    schedd = pool.schedd()
    until(schedd.submit(count=2).running, 2)
    until(lambda: {job.get("MATCH_EXP_NegotiatorMatchExprMatchmaker"): job["RemoteHost"] for job in schedd.json("condor_q", "-allusers")},
          {"east": "slot1@east.pool.example", "west": "slot1@west.pool.example"})
    until(lambda: {name.split("@")[0] for name in schedd.names("-negotiator")}, {"east", "west"})


def test_a_consumption_policy_lets_one_cycle_carve_a_slot_many_times(pool):
    pool.collector()
    worker = pool.worker("CONSUMPTION_POLICY = true\nCONSUMPTION_CPUS = 2", cpus=6, partitionable=True)
    schedd = pool.schedd("CLAIM_PARTITIONABLE_LEFTOVERS = false")
    jobs = schedd.submit(count=4)
    until(lambda: (schedd.names(), [ad["IdleJobs"] for ad in schedd.ads("-submitters")]), (worker.slots, [4]))
    pool.negotiator("NEGOTIATOR_INTERVAL = 3600\nNEGOTIATOR_CYCLE_DELAY = 3600\nNEGOTIATOR_UPDATE_AFTER_CYCLE = true")
    until(jobs.running, 3)
    until(lambda: sorted(ad["Cpus"] for ad in schedd.ads()), [0, 2, 2, 2])
    until(lambda: [ad.get("LastNegotiationCycleMatches0") for ad in schedd.ads("-negotiator")], [3])


@pytest.mark.parametrize("depth_first, slots", [(True, 2), (False, 8)])
def test_depth_first_gives_no_more_partitionable_slots_than_the_jobs_can_fill(pool, depth_first, slots):
    cm, desk = pool.cm(ON_COMMAND + f"NEGOTIATOR_DEPTH_FIRST = {depth_first}", security=TRUSTING), pool.desk()
    with Console(desk, cm) as console, ScriptedSchedd(desk) as schedd:
        schedd.submit("alice@pool.example", 8)
        console.await_first_cycle()
        console.negotiate([free_slot(f"slot1@node{n}", PartitionableSlot=True, Cpus=4) for n in range(10)], [schedd])
    assert len(schedd.matches) == slots


@pytest.mark.parametrize("inform, state", [(True, "Matched"), (False, "Unclaimed")])
def test_a_startd_hears_of_its_match_from_the_negotiator_only_on_request(pool, inform, state):
    cm, worker, desk = pool.cm(f"NEGOTIATOR_INFORM_STARTD = {inform}"), pool.worker(), pool.desk()
    until(cm.names, worker.slots)

    def states():
        return [ad["State"] for ad in cm.ads()]

    with ScriptedSchedd(desk) as schedd:
        schedd.submit("alice@pool.example")
        assert desk.advertise("UPDATE_SUBMITTOR_AD", *schedd.submitter_ads())
        until(lambda: schedd.matches)
        until(states, [state])
        stays(states, [state], seconds=4)


def test_a_schedd_gets_only_slots_with_which_it_shares_an_ip_version(pool):
    cm, desk = pool.cm(ON_COMMAND + "ENABLE_IPV6 = true\nNETWORK_INTERFACE = *", security=TRUSTING, start=False), pool.desk()
    for number, host in enumerate((cm, desk), 1):
        host.run("ip", "address", "add", f"fd77::{number}/64", "dev", "eth0", "nodad")
    stacks = {"four": [desk.ip], "six": ["fd77::2"], "both": [desk.ip, "fd77::2"]}
    with Console(desk, cm.start()) as console, contextlib.ExitStack() as stack:
        schedds = [stack.enter_context(ScriptedSchedd(desk, name, ips)) for name, ips in stacks.items()]
        for schedd in schedds:
            schedd.submit(f"{schedd.name}@pool.example", 3, Requirements=Expression(f'TARGET.KeptFor == "{schedd.name}"'))
        console.await_first_cycle()
        console.negotiate([free_slot(f"{name}@{owner}", MyAddress=sinful(ips, 20000), Stack=name, KeptFor=owner)
                           for name, ips in stacks.items() for owner in stacks], schedds)
    assert {schedd.name: {match.slot["Stack"] for match in schedd.matches} for schedd in schedds} == {
        "four": {"four", "both"}, "six": {"six", "both"}, "both": {"four", "six", "both"}}


@pytest.mark.beyond
@pytest.mark.parametrize("partition", ["Site", ""], ids=["by-site", "whole-pool"])
def test_quotas_can_hold_within_each_site_with_no_more_asking(pool, partition):
    cm, desk = pool.cm(ON_COMMAND + f"""
        GROUP_NAMES = atlas, cms
        GROUP_QUOTA_DYNAMIC_atlas = 0.5
        GROUP_QUOTA_DYNAMIC_cms = 0.5
        EYRIE_PARTITION_BY = {partition}
    """, security=TRUSTING), pool.desk()
    sizes = {"north": 4, "south": 8, "west": 12}
    with Console(desk, cm) as console, ScriptedSchedd(desk, "one") as one, ScriptedSchedd(desk, "two") as two:
        for schedd, user in ((one, "atlas.alice"), (two, "cms.bob")):
            schedd.submit(f"{user}@pool.example", 100, Rank=Expression('TARGET.Site == "west"'))
        console.await_first_cycle()
        console.negotiate([free_slot(f"slot{n}@{site}", Site=site) for site, size in sizes.items() for n in range(size)], [one, two])
    shares = [Counter(match.slot["Site"] for match in schedd.matches) for schedd in (one, two)]
    if partition:
        assert shares == [{"north": 2, "south": 4, "west": 6}] * 2
    else:
        assert sorted(shares, key=len) == [{"west": 12}, {"north": 4, "south": 8}]
    assert [schedd.lists_sent for schedd in (one, two)] == [1, 1]


@pytest.mark.beyond
def test_a_schedd_that_stops_halfway_through_its_list_holds_up_none_of_nine_others(pool):
    """The timeouts outlast the test."""
    cm = pool.cm("NEGOTIATOR_TIMEOUT = 600\nNEGOTIATOR_MAX_TIME_PER_SCHEDD = 600", security=TRUSTING)
    desk = pool.desk()
    with Console(desk, cm) as console, contextlib.ExitStack() as stack:
        stuck, *others = schedds = [stack.enter_context(ScriptedSchedd(desk, f"schedd{n}")) for n in range(10)]
        for number, schedd in enumerate(schedds):
            schedd.submit(f"user{number}@pool.example", 2, Requirements=Expression(f"TARGET.KeptFor == {number}"))
        stuck.awake.clear()
        console.publish([free_slot(f"slot{n}@node", KeptFor=n // 2) for n in range(20)], [stuck])
        until(lambda: stuck.lists_sent)
        for schedd in others:
            console.advertise_submitters(schedd)
        until(lambda: [len(schedd.matches) for schedd in schedds], [0] + [2] * 9)
        stuck.awake.set()
        until(lambda: len(stuck.matches), 2)
