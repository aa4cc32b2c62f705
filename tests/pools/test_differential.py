"""Eyrie and the stock negotiator, given the same slots, jobs and policy, must allocate the same in one cycle.

Without --eyrie stock meets stock, which shows that a scenario has only one right answer.
"""

import contextlib
import dataclasses
import itertools
import re
import shutil
from collections import namedtuple

import pytest

from console import ON_COMMAND, TRUSTING, Console
from scenarios import USUAL_SEEDS, generate
from scripted_schedd import ScriptedSchedd

pytestmark = pytest.mark.negotiator

# With this half-life, priorities do not depend on how long the test takes.
SETUP = """
CONDOR_HOST = $(FULL_HOSTNAME)
USE_SHARED_PORT = false
COLLECTOR_QUERY_WORKERS = 0
PRIORITY_HALFLIFE = 2000000000
"""

Allocation = namedtuple("Allocation", "slots cores preemptions")


class Contestant:
    """A manager that starts afresh for each scenario."""

    def __init__(self, desk, name, kind, **options):
        self.desk = desk
        self.host = desk.pool.host(name, kind, "MASTER COLLECTOR NEGOTIATOR", SETUP + ON_COMMAND, security=TRUSTING, password=None,
                                   start=False, **options)

    def start(self, scenario):
        self.host.crash()
        for folder in ("spool", "log", "lock"):
            for path in (self.host.dir / folder).iterdir():
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        self.host.write("config/scenario", scenario.config())
        self.host.start()
        self.scenario = scenario
        return self

    def matches(self):
        scenario = self.scenario
        with Console(self.desk, self.host) as console, contextlib.ExitStack() as stack:
            console.await_first_cycle()
            for edit, values in ((console.set_factor, scenario.factors), (console.set_floor, scenario.floors),
                                 (console.set_ceiling, scenario.ceilings)):
                for user, value in values.items():
                    edit(user, value)
            schedds = [stack.enter_context(ScriptedSchedd(self.desk, name, running=scenario.running[name])) for name in scenario.idle]
            for schedd in schedds:
                for user, count, job in scenario.idle[schedd.name]:
                    schedd.submit(user, count, **job)
            console.negotiate(scenario.slots, schedds)
        self.host.crash()
        return [match for schedd in schedds for match in schedd.matches]


def allocations(matches):
    def cores(match):
        return match.job["RequestCpus"] if "ConsumptionCpus" in match.slot else match.slot["Cpus"]

    by_user = {match.user: [other for other in matches if other.user == match.user] for match in matches}
    return {user: Allocation(len(own), sum(map(cores, own)), sum("RemoteUser" in match.slot for match in own))
            for user, own in sorted(by_user.items())}


def listing(matches):
    return "".join(f"\n  {match.user} cluster {match.slot['_condor_RESOURCE_CLUSTER']} {match.slot['Name']}" for match in matches)


@pytest.fixture(scope="module")
def contestants(module_pool):
    desk = module_pool.desk(password=None)
    return {"eyrie": Contestant(desk, "cm", "cm"), "stock": Contestant(desk, "stock", "stock"),
            "current": Contestant(desk, "current", "stock", stock="current")}


def test_one_cycle_allocates_what_stock_does(contestants, seed):
    scenario = generate(seed)
    eyrie, stock, current = contestants.values()
    ours, theirs = [started.matches() for started in (eyrie.start(scenario), stock.start(scenario))]
    if allocations(ours) != allocations(theirs) and stock.host.stock != current.host.stock and eyrie.host.pool.software.eyrie:
        theirs = current.start(scenario).matches()  # where the releases disagree, the current one is right
    print(f"{scenario}\n\nEyrie:{listing(ours)}\nStock:{listing(theirs)}")
    assert allocations(ours) == allocations(theirs)


def without(pattern, scenario):
    return dataclasses.replace(scenario, knobs={name: value for name, value in scenario.knobs.items() if not re.search(pattern, name)})


@pytest.mark.parametrize("lift", [
    lambda scenario: without("^GROUP_NAMES", scenario),
    lambda scenario: without("LIMIT", scenario),
    lambda scenario: dataclasses.replace(scenario, ceilings={}),
], ids=["quotas", "limits", "ceilings"])
def test_the_scenarios_are_not_tame_for_bounds_keep_jobs_waiting(contestants, lift):
    def started(scenario):
        return len(contestants["stock"].start(scenario).matches())

    bounded = [scenario for scenario in map(generate, USUAL_SEEDS) if lift(scenario) != scenario]
    assert at_least(2, (started(scenario) < started(lift(scenario)) for scenario in bounded))


def test_the_scenarios_are_not_tame_for_claims_are_preempted(contestants):
    def preempts(scenario):
        return any("RemoteUser" in match.slot for match in contestants["stock"].start(scenario).matches())

    willing = [scenario for scenario in map(generate, USUAL_SEEDS) if "PREEMPTION_REQUIREMENTS" in scenario.knobs]
    assert at_least(5, map(preempts, willing))


def at_least(count, verdicts):
    """Stops as soon as it can, since each verdict costs a cycle."""
    return count in itertools.accumulate(verdicts)
