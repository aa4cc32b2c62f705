"""The same jobs on stock HTCondor, on Eyrie, and on both mixed pairs of schedd and startd.

Whatever differs from stock must be on the manual's list, docs/differences.md. See README.md.
"""

import difflib
import json
import os
import pwd
import re
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from job_differences import DIFFERENCES
from job_records import PoolRecords
from job_scenarios import ROOT, generate
from pool import Pool, until

pytestmark = [pytest.mark.jobs, pytest.mark.beyond]

HERE = Path(__file__).resolve().parent
# Who runs the schedd, and who the startd. A host of the kind "cm" is Eyrie's.
PAIRS = {"stock": ("stock", "stock"), "eyrie": ("cm", "cm"), "eyrie-schedd": ("cm", "stock"), "eyrie-startd": ("stock", "cm")}
# This Python may lie in root's home, so she is allowed to read there.
AS_ALICE = ("setpriv", "--reuid=alice", "--regid=alice", "--clear-groups", "--inh-caps=+dac_read_search",
            "--ambient-caps=+dac_read_search")

SCHEDD = """
    FILESYSTEM_DOMAIN = pool.example
    PERIODIC_EXPR_INTERVAL = 1
    PERIODIC_EXPR_TIMESLICE = 0.5
    SCHEDD_ENABLE_PER_USER_MATCH_LIMITS = false
    SCHEDULER_UNIVERSE_COOL_DOWN_DURATION = 0
    MAX_HISTORY_LOG = 1000000000
"""
# It has room for all, so that not even a nice user waits. No job takes over a claim with more cores than it asks for,
# which would depend on the job before it.
WORKER = """
    START = MY.PartitionableSlot =?= true || MY.Cpus == TARGET.RequestCpus
    FILESYSTEM_DOMAIN = pool.example
    DISK = 100000000
"""


def furnish(root, job):
    home, seen = root / f"{job.seed}/home", root / f"{job.seed}/seen"
    for folder in (seen, *(home / name for name in job.folders)):
        folder.mkdir(parents=True)
    (seen / "reference").write_text("shared data\n")
    for name, text in {"job.sh": job.program(), **job.files}.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
        (home / name).chmod(0o755 if name.endswith(".sh") else 0o644)
    for name, target in job.links.items():
        (home / name).symlink_to(target)
    alice = pwd.getpwnam("alice")
    for path in (root / str(job.seed)).rglob("*"):
        os.lchown(path, alice.pw_uid, alice.pw_gid)


def run_on(pair, jobs, options):
    """Run the jobs in a new pool, and give the facts of each by its seed."""
    schedd_kind, worker_kind = PAIRS[pair]
    with Pool(options.software, keep=options.getoption("keep")) as pool:
        root = pool.dir / "jobs"
        for job in jobs:
            furnish(root, job)
        pool.host("cm", "stock" if pair == "stock" else "cm", "MASTER COLLECTOR NEGOTIATOR")
        schedd = pool.host("submit", schedd_kind, "MASTER SCHEDD", SCHEDD, start=False)
        worker = pool.worker(WORKER, cpus=128, partitionable=True, kind=worker_kind, start=False)
        for host in (schedd, worker):
            host.run("mount", "--bind", root, ROOT)
            host.start()
        until(lambda: schedd.run("condor_q", "-totals", user="alice") and schedd.names(), timeout=120)

        plans = [{"description": job.description(), "home": job.home, "seen": job.seen, "spools": job.spools,
                  "interruption": job.interruption, "lost_input": job.lost_input, "releases": job.releases} for job in jobs]
        done = schedd.attempt(*AS_ALICE, "env", "-u", "OPENSSL_MODULES", "EXPORTED=by the owner", sys.executable, "-c",
                              (HERE / "job_owner.py").read_text(), input=json.dumps(plans), timeout=400 + 5 * len(jobs))
        assert done.returncode == 0, f"{pair}: {done.stderr}"
        records = PoolRecords(pool, schedd)
        if pool.keep:
            print(f"{pair}: {pool.dir}")
        return {job.seed: records.facts(root / str(job.seed)) for job in jobs}


def run_on_each(pairs, jobs, options):
    with ThreadPoolExecutor(len(pairs)) as threads:
        return dict(zip(pairs, threads.map(lambda pair: run_on(pair, jobs, options), pairs)))


def differences(results):
    """For each unlisted fact that differs, without its run's number: the seed, the pair, stock's value and that pair's."""
    found = defaultdict(list)
    for pair, by_seed in results.items():
        for seed, facts in by_seed.items():
            for name, expected, seen in unlisted(generate(int(seed)), results["stock"][seed], facts):
                found[re.sub(r"^(run|queue)\.?\d+", r"\1", name)].append((seed, pair, expected, seen))
    return found


def unlisted(job, stock, facts):
    listed = [difference for difference in DIFFERENCES if difference.applies(job, stock)]
    # A run or an ad that one side lacks is one difference, which "parts: all" shows.
    lacking = set(stock["parts: all"]) ^ set(facts["parts: all"])
    by_chance = stock["events: by chance"] + facts["events: by chance"]
    for name in sorted(stock.keys() | facts.keys()):
        part, detail = name.split(": ", 1)
        expected, seen = stock.get(name), facts.get(name)
        if name == "events: order":
            for difference in listed:
                expected, seen = difference.rewrite(expected), difference.rewrite(seen)
        is_excused = part in lacking or detail in ("by chance", *by_chance) or any(difference.covers(name) for difference in listed)
        if expected != seen and not is_excused:
            yield name, expected, seen


def contrast(expected, seen):
    """The two values in words. Of two lists of events, or two records, it gives only the parts that differ."""
    if isinstance(expected, list) and isinstance(seen, list):
        changes = [opcode for opcode in difflib.SequenceMatcher(None, expected, seen).get_opcodes() if opcode[0] != "equal"]
        return "; ".join(f"stock {expected[a:b]}, here {seen[c:d]}" for _, a, b, c, d in changes)
    if isinstance(expected, dict) and isinstance(seen, dict):
        expected, seen = ({key: value for key, value in one.items() if other.get(key) != value}
                          for one, other in ((expected, seen), (seen, expected)))
    return f"stock {expected!r}, here {seen!r}"


def report(found):
    """A line for each way in which a fact differs, with the parts and the seeds that show it."""
    groups = defaultdict(lambda: (set(), set()))
    for name, cases in found.items():
        part, detail = name.split(": ", 1)
        for seed, pair, expected, seen in cases:
            parts, seeds = groups[pair, detail, contrast(expected, seen)]
            parts.add(part)
            seeds.add(int(seed))
    return "\n".join(f"{pair}: {detail} in {'/'.join(sorted(parts))}, {len(seeds)} seeds {sorted(seeds)[:3]}: {words}"
                     for (pair, detail, words), (parts, seeds) in sorted(groups.items()))


def test_the_manual_lists_each_difference():
    manual = (HERE.parents[1] / "docs/differences.md").read_text()
    assert [difference.row for difference in DIFFERENCES if f"| {difference.row} |" not in manual] == []


def test_a_job_does_what_it_does_on_stock(request):
    if request.config.getoption("stock") != "current":
        pytest.skip("where the releases differ, Eyrie follows the current one")
    first, _, last = request.config.getoption("job_seeds").partition("-")
    jobs = [generate(seed) for seed in range(int(first), int(last or first) + 1)]
    if len(jobs) == 1:
        print(jobs[0])
    results = run_on_each(PAIRS, jobs, request.config)
    # On a busy machine, stock's schedd and shadow race each other in about one job of 200. So the two pools with that
    # schedd are asked again about a job that differs. Those with Eyrie's schedd get one try.
    for _ in range(2):
        if differing := sorted({case[0] for cases in differences(results).values() for case in cases}):
            print(f"stock's schedd is asked again about {differing}")
            for pair, facts in run_on_each(("stock", "eyrie-startd"), [generate(seed) for seed in differing], request.config).items():
                results[pair].update(facts)
    if request.config.getoption("facts"):
        Path(request.config.getoption("facts")).write_text(json.dumps(results, indent=1))

    assert all(facts["records: count"] == 1 for facts in results["stock"].values()), "stock did not see every job through"
    if found := differences(results):
        pytest.fail(report(found), pytrace=False)
