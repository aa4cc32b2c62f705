"""Eyrie's schedd between its own pool and others: which comes first, and what is worth sending over a thin link."""

import json
import time

import pytest

from pool import stays, until

pytestmark = [pytest.mark.wan, pytest.mark.beyond]

# Nothing here may wait for a cycle, or for the schedd to give up on a silent pool.
CALM = "NEGOTIATOR_INTERVAL = 300\nSCHEDD_INTERVAL = 300\n"
MIB = 1 << 20


def site(pool, name, config="", kind="cm", cpus=1):
    """A manager and a worker. Stock's negotiator needs its cycles."""
    where = f"CONDOR_HOST = {name}-cm.pool.example\n"
    cm = pool.host(f"{name}-cm", kind, "MASTER COLLECTOR NEGOTIATOR", where + (CALM if kind == "cm" else ""))
    cm.worker = pool.own_worker(f'{where}Site = "{name}"\nSTARTD_ATTRS = Site Speed\n{config}', name=name, cpus=cpus)
    return cm


def schedd_of(home, *others, config=""):
    for cm in (home, *others):
        until(cm.names, cm.worker.slots)
    return home.pool.own_schedd(f"{CALM}CONDOR_HOST = {home.fqdn}\nFLOCK_TO = {', '.join(cm.address for cm in others)}\n{config}")


def heavy(schedd, mebibytes, description="", **options):
    with open(schedd.dir / "data", "wb") as data:
        data.truncate(mebibytes * MIB)
    return schedd.submit(f"transfer_input_files = {schedd.dir}/data\nrequest_disk = 100M\n{description}", **options)


def why(schedd, job):
    return json.loads(schedd.run(schedd.pool.dir / "eyrie", "why", "job", job.id, "--json"))


@pytest.mark.parametrize("fault", ["crash", "silence"])
def test_a_dead_pool_does_not_hold_up_the_next_and_is_used_again_on_its_return(pool, fault):
    home, first, second = site(pool, "home", "START = false"), site(pool, "first"), site(pool, "second", kind="stock")
    schedd = schedd_of(home, first, second)
    first.crash() if fault == "crash" else first.firewall("drop")
    job = schedd.submit(script="true")
    assert job.finish(40) == [0] and job.starts() == ["second"]
    first.start() if fault == "crash" else first.firewall()
    assert until(schedd.submit('requirements = Site == "first"').starts, timeout=90) == ["first"]


def test_its_own_pool_is_first_even_while_it_flocks(pool):
    home, far = site(pool, "home", cpus=2), site(pool, "far", cpus=4)
    schedd = schedd_of(home, far)
    schedd.submit("requirements = false")
    assert until(schedd.submit('requirements = Site == "far"').starts) == ["far"]
    # The far pool now hears of every new job as soon as the near one does.
    assert [until(schedd.submit().starts) for _ in range(3)] == [["home"], ["home"], ["far"]]


def test_offers_of_several_pools_go_by_the_administrators_rank_and_then_the_jobs(pool):
    home = site(pool, "home", "START = false")
    others = [site(pool, name, f"Speed = {speed}", cpus=3) for name, speed in (("slow", 1), ("fast", 2), ("dear", 3))]
    schedd = schedd_of(home, *others, config='EYRIE_FLOCK_RANK = MY.Site != "dear"')
    assert until(schedd.submit("rank = Speed").starts) == ["fast"]
    assert until(schedd.submit().starts) == ["slow"]


def test_waiting_for_the_near_site_beats_greed_on_a_thin_link(pool):
    home, far = site(pool, "home", cpus=2), site(pool, "far", cpus=2)
    schedd = schedd_of(home, far, config="EYRIE_FLOCK_PATIENCE = 0")
    pool.throttle(far.worker, 2 * MIB)

    def workload():
        began, jobs = time.monotonic(), heavy(schedd, 36, script="sleep 3", count=4)
        assert jobs.finish() == [0] * 4
        return time.monotonic() - began, sorted(jobs.starts())

    greedy_time, greedy_places = workload()
    # The link's rate is known by now.
    schedd.configure("EYRIE_FLOCK_PATIENCE = 1")
    schedd.run("condor_reconfig")
    until(lambda: schedd.run("condor_config_val", "-schedd", "EYRIE_FLOCK_PATIENCE").strip(), "1")
    patient_time, patient_places = workload()
    assert (greedy_places, patient_places) == (["far", "far", "home", "home"], ["home"] * 4)
    assert patient_time < greedy_time


def test_a_job_waits_until_it_says_and_one_that_only_the_far_site_can_run_does_not(pool):
    home, far = site(pool, "home"), site(pool, "far", cpus=2)
    schedd = schedd_of(home, far, config="EYRIE_FLOCK_LINK_RATE_far_cm_pool_example = 1 MB")
    until(schedd.submit().starts, ["home"])
    waiting = heavy(schedd, 21)
    report = why(schedd, waiting)
    assert (report["reason"], report["until"] - int(waiting.field("QDate"))) in [("near_site_wait", 20 + more) for more in (0, 1, 2)]
    stays(waiting.starts, [], seconds=2)
    schedd.run("condor_rm", waiting.id)

    assert until(heavy(schedd, 90, 'requirements = Site == "far"').starts, timeout=40) == ["far"]
    # It has measured the link by now, which is far quicker than was assumed.
    assert until(heavy(schedd, 21).starts, timeout=120) == ["far"]


def test_transfers_to_a_site_keep_to_its_cap_in_both_directions(pool):
    home, far = site(pool, "home", "START = false"), site(pool, "far")
    schedd = schedd_of(home, far, config="EYRIE_FLOCK_BANDWIDTH = 1 MB")
    job = heavy(schedd, 4, script="cp data copy")
    assert job.finish() == [0] and (job.dir / "copy").stat().st_size == 4 * MIB
    lasted = [f"Transfer{way}Finished - Transfer{way}Started >= 3" for way in ("In", "Out")]
    until(lambda: job.field(*lasted, tool="condor_history"), "true true")
