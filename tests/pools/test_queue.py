"""Eyrie's schedd and stock's tools: the queue, who may change it, and what is refused."""

import shutil

import pytest

from pool import until

pytestmark = pytest.mark.jobs
# The start of a submit description for a job that stays idle.
UNMATCHABLE = "requirements = false\n"


@pytest.fixture(scope="module")
def schedd(module_pool):
    module_pool.collector()
    return module_pool.own_schedd("""
        PERIODIC_EXPR_INTERVAL = 1
        MAX_JOBS_PER_SUBMISSION = 50
        PROTECTED_JOB_ATTRS = Budget
        SYSTEM_PERIODIC_HOLD = Greedy =?= true
        SYSTEM_PERIODIC_HOLD_REASON = "too greedy"
        SUBMIT_REQUIREMENT_NAMES = Modest
        SUBMIT_REQUIREMENT_Modest = RequestCpus < 100
        SUBMIT_REQUIREMENT_Modest_REASON = "ask for fewer cores"
    """)


def refusal(schedd, description, **options):
    with pytest.raises(AssertionError) as failure:
        schedd.submit(description, **options)
    return str(failure.value)


def test_an_owner_edits_a_job_and_nobody_changes_whose_it_is(schedd):
    job = schedd.submit(UNMATCHABLE + "+Colour = 1\n+Budget = 1", count=2)

    def edit(user, *words):
        return schedd.attempt("condor_qedit", *words, user=user).returncode == 0

    assert edit("alice", f"{job.id}.1", "Colour", "2") and not edit("bob", f"{job.id}.1", "Colour", "3")
    assert job.field("Colour").split() == ["1", "2"]
    assert edit("alice", job.id, "Colour", "4") and edit(None, f"{job.id}.0", "Colour", "5")
    assert not edit("alice", f"{job.id}.0", "Budget", "2") and edit(None, f"{job.id}.0", "Budget", "3")
    for user in ("alice", None):
        assert not edit(user, f"{job.id}.0", "Owner", '"bob"') and not edit(user, f"{job.id}.0", "User", '"bob@pool.example"')
    schedd.run("condor_prio", "-p", "7", f"{job.id}.1", user="alice")
    assert schedd.attempt("condor_prio", "-p", "9", f"{job.id}.1", user="bob").stderr
    assert job.field("Owner", "Colour", "Budget", "JobPrio").splitlines() == ["alice 5 3 0", "alice 4 1 7"]
    assert schedd.attempt("condor_hold", job.id, user="bob").returncode != 0
    schedd.run("condor_rm", job.id)
    until(lambda: len(job.events("JOB_ABORTED")), 2)


def test_a_job_cannot_be_submitted_in_anothers_name(schedd):
    assert refusal(schedd, UNMATCHABLE + '+Owner = "bob"')
    job = schedd.submit(UNMATCHABLE + '+AuthTokenSubject = "bob"')
    assert job.field("Owner", "User", "AuthTokenSubject") == "alice alice@pool.example undefined"


def test_limits_and_submit_requirements_refuse_the_whole_submission(schedd):
    assert "MAX_JOBS_PER_SUBMISSION" in refusal(schedd, UNMATCHABLE + "+Doomed = true", count=51)
    assert "ask for fewer cores" in refusal(schedd, UNMATCHABLE + "+Doomed = true\nrequest_cpus = 50 + 50 * $(Process)", count=2)
    assert schedd.run("condor_q", "-allusers", "-constraint", "Doomed", "-af", "ProcId") == ""
    assert len(schedd.submit(UNMATCHABLE, count=50).field("ProcId").split()) == 50


@pytest.mark.beyond
@pytest.mark.parametrize("description, name", [
    ("universe = local", "the local universe"),
    ("universe = parallel\nmachine_count = 1", "the parallel universe"),
    ("stream_output = true", "stream_output"),
    ("cron_minute = 0", "cron_minute"),
    ("max_materialize = 1", "late materialization"),
])
def test_what_eyrie_lacks_is_refused_by_name(schedd, description, name):
    assert name in refusal(schedd, description, count="word in (a, b)")


@pytest.mark.beyond
def test_a_job_with_too_many_attributes_is_refused(schedd):
    assert "at most 10000 attributes" in refusal(schedd, "".join(f"+A{number} = 1\n" for number in range(10_001)))


@pytest.mark.beyond
def test_a_spool_folder_that_another_user_left_is_not_taken_over(schedd):
    cluster = int(schedd.submit(UNMATCHABLE).id) + 1
    folder = schedd.dir / f"spool/{cluster}/0/cluster{cluster}.proc0.subproc0"
    schedd.run("mkdir", "-p", folder, user="condor")
    (folder / "planted").touch()
    shutil.chown(folder, "bob")
    assert schedd.submit(UNMATCHABLE, flags=["-spool"]).id == str(cluster)
    assert folder.owner() == "alice" and (folder / "job.sh").exists() and not (folder / "planted").exists()


@pytest.mark.beyond
def test_what_has_no_effect_gets_a_warning(schedd):
    job = schedd.submit(UNMATCHABLE + "notification = always")
    done = schedd.attempt("condor_submit", "job.sub", user="alice", cwd=job.dir)
    assert done.returncode == 0 and "`notification` has no effect" in done.stdout + done.stderr


def test_periodic_expressions_act_on_idle_and_held_jobs_with_stocks_codes(schedd):
    own = schedd.submit(UNMATCHABLE + """
        periodic_hold = NumHolds =?= undefined
        periodic_hold_subcode = 7
        periodic_release = HoldReasonSubCode == 7
        periodic_remove = NumHolds > 0 && JobStatus == 1""")
    system = schedd.submit(UNMATCHABLE + "+Greedy = true")
    until(lambda: [event.type.name for event in own.events()], ["SUBMIT", "JOB_HELD", "JOB_RELEASED", "JOB_ABORTED"])
    assert [(event["HoldReasonCode"], event["HoldReasonSubCode"]) for event in own.events("JOB_HELD")] == [(3, 7)]
    until(lambda: system.field("HoldReasonCode", "HoldReason"), "26 too greedy")


def test_the_queue_and_the_history_are_read_from_another_host(schedd):
    desk = schedd.pool.desk()
    job = schedd.submit(UNMATCHABLE + "batch_name = survey", count=3)
    schedd.run("condor_rm", f"{job.id}.0", f"{job.id}.2", user="alice")
    name = ["-name", schedd.fqdn]
    until(lambda: desk.run("condor_q", *name, job.id, "-af", "ProcId", "JobBatchName"), "1 survey\n")
    assert desk.run("condor_history", *name, job.id, "-af", "ProcId", "JobStatus") == "2 3\n0 3\n"
    assert desk.run("condor_history", *name, job.id, "-forwards", "-match", "1", "-af", "ProcId") == "0\n"
    assert "alice@pool.example" in until(lambda: desk.names("-submitters"))
    assert desk.names("-direct", schedd.fqdn, "-schedd") == {schedd.fqdn}


def test_each_user_sees_their_own_jobs_and_totals(schedd):
    job = schedd.submit(UNMATCHABLE, count=2, user="bob")
    schedd.submit(UNMATCHABLE)
    table = schedd.run("condor_q", user="bob")
    assert "alice" not in table and "Total for bob: 2 jobs; 0 completed, 0 removed, 2 idle" in table.replace("@pool.example", "")
    assert "alice" in schedd.run("condor_q", "-allusers", "-nobatch", user="bob")
    assert "2 jobs; 0 completed" in schedd.run("condor_q", job.id, "-totals", user="bob")


def test_only_an_administrator_disables_a_user_who_then_cannot_submit(schedd):
    earlier = schedd.submit(UNMATCHABLE, user="bob")
    assert schedd.attempt("condor_qusers", "-disable", "bob@pool.example", user="alice").returncode
    schedd.run("condor_qusers", "-disable", "bob@pool.example", "-reason", "unpaid")
    try:
        assert "disabled: unpaid" in refusal(schedd, UNMATCHABLE, user="bob")
        assert "bob@pool.example 0" in schedd.run("condor_qusers", "-af", "User", "Enabled").splitlines()
    finally:
        schedd.run("condor_qusers", "-enable", "bob@pool.example")
    schedd.run("condor_rm", earlier.id, schedd.submit(UNMATCHABLE, user="bob").id, user="bob")


def test_a_job_cannot_name_its_own_account_or_token(schedd):
    job = schedd.submit(UNMATCHABLE + '+OsUser = "bob"\n+AuthTokenSubject = "bob"\n+AuthTokenNew = "x"')
    assert schedd.attempt("condor_qedit", job.id, "AuthTokenNew", '"x"', user="alice").returncode
    assert job.field("OsUser", "AuthTokenSubject", "AuthTokenNew") == "undefined undefined undefined"


def test_one_users_slow_expressions_hold_up_no_other_user(schedd):
    slow = 'regexp("^([a-z-]+[0-9]*)+$", Text)'
    policies = f'+Text = "{"a" * 40}."\nperiodic_hold = {slow}'
    alices = [schedd.submit(UNMATCHABLE + policies, count=50) for _ in range(10)]
    for tool in ["condor_q", "condor_rm", "condor_hold"]:
        schedd.attempt("timeout", "0.5", tool, "-constraint", slow, user="alice")
    bobs = schedd.submit(UNMATCHABLE + "+Greedy = true", user="bob")
    until(lambda: bobs.events("JOB_HELD"))
    schedd.run("condor_rm", bobs.id, user="bob")
    schedd.run("condor_rm", *[job.id for job in alices], user="alice")
    until(lambda: alices[-1].field("JobStatus"), "")
