"""What one change costs, by the size of the pool. It is no test: name this file to run it, with -s and a release build."""

import statistics
import time
from pathlib import Path

import pytest

from cedar import Expression
from console import TRUSTING, Console, claimed_by, free_slot
from pool import until
from scripted_schedd import ScriptedSchedd

USERS, SHAPES, CHANGES = 10, 50, 30
CONFIG = "NEGOTIATOR_INTERVAL = 3600\nNEGOTIATOR_UPDATE_AFTER_CYCLE = true"


def cpu_seconds(host):
    """Of every thread of the host's daemons."""
    def below(pid):
        tasks = list(Path(f"/proc/{pid}/task").iterdir())
        children = [child for task in tasks for child in (task / "children").read_text().split()]
        fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
        return (int(fields[11]) + int(fields[12])) / 100 + sum(map(below, children))
    return below(host.process.pid)


def measure(label, cm, schedd, change):
    waits, before = [], cpu_seconds(cm)
    for number in range(CHANGES):
        start, matches = time.monotonic(), len(schedd.matches)
        change(number)
        until(lambda matches=matches: len(schedd.matches) > matches, pause=0.002)
        waits.append(time.monotonic() - start)
        time.sleep(number % 10 / 10)
    cpu = (cpu_seconds(cm) - before) / CHANGES
    print(f"{label}: median {statistics.median(waits):.2f} s, worst {max(waits):.2f} s, {cpu * 1000:.0f} ms of CPU each")


@pytest.mark.parametrize("size", [1000, 10_000, 100_000])
def test_cost_of_a_change(pool, size):
    cm, desk = pool.cm(CONFIG, security=TRUSTING), pool.desk()
    users = [f"user{number}@pool.example" for number in range(USERS)]
    with Console(desk, cm) as console, ScriptedSchedd(desk) as schedd:
        console.await_first_cycle()
        # A tenth of the slots are free, but too small for any waiting job.
        console.advertise_slots(free_slot(f"slot1@scrap{n}", Memory=1 + n % 500) if n % 10 == 0
                                else free_slot(f"slot1@node{n}") | claimed_by(users[n // 10 % USERS]) for n in range(size))
        for user in users:
            for shape in range(SHAPES):
                schedd.submit(user, 100, RequestMemory=600 + shape, Requirements=Expression("TARGET.Memory >= RequestMemory"))
        console.advertise_submitters(schedd)
        until(lambda: schedd.lists_sent >= USERS)
        time.sleep(5)

        def add_job(_):
            schedd.submit(users[0], Requirements=Expression("TARGET.Memory < 600"))
            console.advertise_submitters(schedd)

        print()
        measure(f"{size} slots, a slot comes free", cm, schedd,
                lambda number: console.advertise_slots([free_slot(f"slot1@node{number * 10 + 1}")]))
        measure(f"{size} slots, a job is submitted", cm, schedd, add_job)
