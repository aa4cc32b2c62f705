"""Taking a slot from the job that holds it."""

import pytest

from pool import stays, until

pytestmark = pytest.mark.negotiator

BY_PRIORITY = "PREEMPTION_REQUIREMENTS = RemoteUserPrio > SubmitterUserPrio * 1.2\n"
BY_RANK = "RANK = TARGET.Urgent =?= true\n"


def favour_bob(cm):
    until(lambda: cm.run("condor_userprio", "-setfactor", "bob@pool.example", 1))


def occupy(cm, schedd, count=1):
    jobs = schedd.submit(count=count)
    until(lambda: len(jobs.starts()), count)  # a starter that is stopped before the job begins may leave without a word
    until(lambda: len(cm.names("-constraint", 'Activity == "Busy"')), count)
    return jobs


def test_a_slot_drops_its_job_only_for_one_that_it_ranks_higher(pool):
    cm, schedd = pool.cm(), pool.schedd()
    pool.worker(BY_RANK)
    favour_bob(cm)
    incumbent = occupy(cm, schedd)
    ordinary = schedd.submit(user="bob")
    stays(ordinary.starts, [], seconds=4)
    until(schedd.submit("+Urgent = true").starts, ["worker"])
    until(lambda: incumbent.events("JOB_EVICTED"))
    assert ordinary.starts() == []


@pytest.mark.parametrize("policy, rank", [(BY_PRIORITY, ""), ("", BY_RANK)], ids=["priority", "rank"])
def test_a_slot_with_retirement_time_left_is_promised_only_under_early_preemption(pool, policy, rank):
    cm, schedd = pool.cm(policy), pool.schedd()
    worker = pool.worker(rank + "MAXJOBRETIREMENTTIME = 3600")
    favour_bob(cm)
    incumbent = occupy(cm, schedd)
    challenger = schedd.submit("+Urgent = true", user="bob")

    def promised():
        return cm.names("-constraint", 'Activity == "Retiring" && PreemptingUser == "bob@pool.example"')

    stays(promised, set(), seconds=4)
    cm.configure("NEGOTIATOR_CONSIDER_EARLY_PREEMPTION = true")
    cm.run("condor_reconfig")
    until(promised, worker.slots)
    assert (incumbent.running(), challenger.starts()) == (1, [])
    schedd.run("condor_rm", incumbent.id, user="alice")
    until(challenger.starts, ["worker"])


def test_a_wide_job_displaces_just_enough_dynamic_slots_if_that_is_allowed(pool):
    cm, schedd = pool.cm(BY_PRIORITY), pool.schedd()
    pool.worker(cpus=3, partitionable=True)
    favour_bob(cm)
    narrow = occupy(cm, schedd, count=3)
    wide = schedd.submit("request_cpus = 2", user="bob")
    stays(wide.starts, [], seconds=4)
    cm.configure("ALLOW_PSLOT_PREEMPTION = true")
    cm.run("condor_reconfig")
    until(lambda: (wide.running(), narrow.running(), len(narrow.events("JOB_EVICTED"))), (1, 1, 2))
