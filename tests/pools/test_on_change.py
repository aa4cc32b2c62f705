"""Matching as soon as a job or a slot appears, without waiting for a cycle."""

import time
from collections import Counter

import pytest

from cedar import Expression
from console import ON_COMMAND, TRUSTING, Console, claimed_by, free_slot
from pool import stays, until
from scripted_schedd import ScriptedSchedd

pytestmark = [pytest.mark.negotiator, pytest.mark.beyond]

# After the cycle that comes with starting, not even a schedd's request brings another.
NO_CYCLES = """
NEGOTIATOR_INTERVAL = 3600
NEGOTIATOR_MIN_INTERVAL = 3600
NEGOTIATOR_CYCLE_DELAY = 3600
NEGOTIATOR_UPDATE_AFTER_CYCLE = true
"""


def manager_past_its_only_cycle(pool, config="", **options):
    cm = pool.cm(NO_CYCLES + config, **options)
    until(lambda: cm.names("-negotiator", "-constraint", "LastNegotiationCycleEnd0 > 0"))
    return cm


def test_new_worker_gets_a_waiting_job_at_once(pool):
    cm = manager_past_its_only_cycle(pool)
    job = pool.schedd().submit()
    until(lambda: cm.names("-submitters"))
    pool.worker()
    until(job.starts, ["worker"])


def test_each_new_job_gets_a_waiting_slot_at_once(pool):
    cm = manager_past_its_only_cycle(pool)
    worker, schedd = pool.worker(cpus=2), pool.schedd()
    until(cm.names, worker.slots)
    for _ in range(2):  # the second comes from a submitter that the manager already knows
        until(schedd.submit().starts, ["worker"])


def test_a_released_concurrency_limit_goes_to_a_waiting_job_at_once(pool):
    manager_past_its_only_cycle(pool, "MATLAB_LIMIT = 1")
    pool.worker(cpus=2)
    schedd = pool.schedd()
    holder = schedd.submit("concurrency_limits = matlab\nrequirements = TARGET.SlotID == 1")
    until(holder.starts)
    # On another slot, so that the slot it gets has not changed.
    waiter = schedd.submit("concurrency_limits = matlab\nrequirements = TARGET.SlotID == 2", user="bob")
    stays(waiter.starts, [], seconds=4)
    schedd.run("condor_rm", holder.id, user="alice")
    until(waiter.starts, ["worker"])


def test_shares_stay_fair_when_slots_come_one_at_a_time(pool):
    cm, desk = manager_past_its_only_cycle(pool, security=TRUSTING), pool.desk()
    factors = {f"user{n}@pool.example": 1000 if n % 2 else 3000 for n in range(10)}
    with Console(desk, cm) as console, ScriptedSchedd(desk) as schedd:
        for user, factor in factors.items():
            console.set_factor(user, factor)
            schedd.submit(user, 100)
        console.publish([], [schedd])
        until(lambda: schedd.lists_sent >= len(factors))
        for count in range(1, 41):
            slot = free_slot(f"slot1@node{count}")
            console.advertise_slots([slot])
            until(lambda: len(schedd.matches), count, pause=0.02)
            console.advertise_slots([slot | claimed_by(schedd.matches[-1].user)])
    shares = Counter(match.user for match in schedd.matches)
    assert all(shares[user] and abs(shares[user] - 6000 / factor) <= 1 for user, factor in factors.items()), shares


def test_a_stream_of_changes_does_not_become_a_stream_of_questions(pool):
    cm, desk = manager_past_its_only_cycle(pool, security=TRUSTING), pool.desk()
    with Console(desk, cm) as console, ScriptedSchedd(desk) as schedd:
        start = time.monotonic()
        for number in range(200):
            schedd.submit("alice@pool.example", Requirements=Expression(f"TARGET.Number == {number}"))
            console.advertise_submitters(schedd)
            console.advertise_slots([free_slot(f"slot1@node{number}", Number=number)])
            time.sleep(0.02)
        until(lambda: sorted(match.slot["Number"] for match in schedd.matches), list(range(200)))
        assert schedd.lists_sent <= 4 * (time.monotonic() - start)


def test_with_the_knob_off_nothing_is_matched_until_a_cycle(pool):
    cm, desk = pool.cm(ON_COMMAND, security=TRUSTING), pool.desk()
    with Console(desk, cm) as console, ScriptedSchedd(desk) as schedd:
        console.await_first_cycle()
        schedd.submit("alice@pool.example")
        console.publish([free_slot("slot1@node")], [schedd])
        stays(lambda: (schedd.lists_sent, schedd.matches), (0, []), seconds=3)
        console.reschedule()
        until(lambda: len(schedd.matches), 1)
