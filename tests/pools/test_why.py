"""`eyrie why`, among stock schedds and workers."""

import json
import re

import pytest

from pool import OPEN, SECURITY, until

pytestmark = pytest.mark.beyond

# A slot that reads GlobalJobId makes each job an autocluster of its own.
NOSY = 'START = TARGET.GlobalJobId =!= "none"'

# Puts three bad questions to the negotiator, each by itself, and then forty good ones at once.
QUESTIONS = r"""
def put(question, job=b""):
    link = connect(port)
    link.sendall(message(75, sock + b"\0test\0" + number(-1) + number(0)) + message(69001, question + b"\0" + job))
    return link

def answer(link):
    return json.loads(link.makefile("rb").read()[13:])

result = [answer(put(b"[1,")), answer(put(b'{"about": "idle", "by": "1 +"}')),
          answer(put(b'{"about": "job", "id": {"cluster": 1}, "schedds": []}', ad("Requirements = (")))]
result += map(answer, [put(b'{"about": "idle"}') for _ in range(40)])
"""


@pytest.fixture(autouse=True)
def eyrie_is_the_manager(request):
    if "cm" not in request.config.software.roles:
        pytest.skip("stock HTCondor does not do this")


def why(host, *words, **options):
    return host.run(host.pool.dir / "eyrie", "why", *words, **options)


def ask(host, *words, **options):
    return json.loads(why(host, *words, "--json", **options))


def refusal(host, *words, **options):
    done = host.attempt(host.pool.dir / "eyrie", "why", *words, **options)
    assert done.returncode == 1, done
    return done.stdout + done.stderr


def explained(host, job, reason, *words):
    """Wait until the first job of a cluster has this reason, and return the report."""
    def report():
        found = ask(host, "job", f"{job.id}.0", *words)
        seen.append(found)
        return found["reason"]

    seen = []
    until(report, reason)
    return seen[-1]


def advice(report):
    return [suggestion["text"] for suggestion in report["suggestions"]]


def idle(host, *words):
    return {site["site"]: site["causes"] for site in ask(host, "idle", *words)["sites"]}


def site(name):
    return f'GLIDEIN_Site = "{name}"\nSTARTD_ATTRS = $(STARTD_ATTRS) GLIDEIN_Site\n'


def test_a_job_that_matches_nothing_learns_the_clause_and_the_change_that_lets_it_run(pool):
    cm = pool.cm("MATLAB_LIMIT = 0")
    worker = pool.worker('START = TARGET.Project =!= "banned"', cpus=2)
    schedd = pool.schedd()
    choosy, banned = schedd.submit("requirements = Memory > 999999"), schedd.submit('+Project = "banned"')
    limited, greedy = schedd.submit("concurrency_limits = matlab"), schedd.submit("request_memory = 4000")
    until(cm.names, worker.slots)

    report = explained(schedd, choosy, "job_requirements")
    assert {each["clause"]: (each["removes"], each["alone"]) for each in report["job_clauses"] if each["removes"]} == {
        "Memory > 999999": (2, 2)}
    assert advice(report)[0] == "Memory >= 1024 in place of Memory > 999999 would match 2 slots"

    [clause] = explained(schedd, banned, "slot_requirements")["slot_clauses"]
    assert (clause["clause"], clause["within"].upper(), clause["removes"]) == ('TARGET.Project =!= "banned"', "START", 2)
    assert explained(schedd, limited, "concurrency_limit")["limit"] == "matlab"

    assert advice(explained(schedd, greedy, "job_requirements")) == ["request_memory 1024 would match 2 slots"]
    assert "request_memory 1024 would match 2 slots" in why(schedd, "job", greedy.id, user="bob")
    schedd.run("condor_qedit", greedy.id, "RequestMemory", "1024")
    assert "@worker.pool.example" in explained(schedd, greedy, "running")["explanation"]


def test_a_job_that_needs_what_eyries_workers_lack_is_told_the_feature(pool):
    cm, worker, schedd = pool.cm(), pool.own_worker(), pool.schedd()
    job = schedd.submit('+PreCmd = "/bin/true"')
    until(cm.names, worker.slots)
    assert "(`PreCmd`), which Eyrie's workers lack" in explained(schedd, job, "slot_requirements")["explanation"]


def test_each_policy_of_the_negotiator_is_named_on_any_host(pool):
    cm = pool.cm("""
        GROUP_NAMES = physics
        GROUP_QUOTA_physics = 1
        NEGOTIATOR_SLOT_CONSTRAINT = SlotID != 4
        NEGOTIATOR_SUBMITTER_CONSTRAINT = Name != "mallory@pool.example"
        NEGOTIATOR_JOB_CONSTRAINT = Shunned =!= true
    """)
    # A claim that is kept for the next job would get round the negotiator.
    worker, schedd, desk = pool.worker("CLAIM_WORKLIFE = 0", cpus=4), pool.schedd(), pool.desk()
    physics = "accounting_group = physics\nrequirements = SlotID < 4"
    first = [schedd.submit(physics), schedd.submit("requirements = SlotID < 4", user="bob")]
    until(lambda: [job.running() for job in first], [1, 1])
    until(lambda: cm.run("condor_userprio", "-setceiling", "bob@pool.example", "1"))
    until(cm.names, worker.slots)
    jobs = {
        "quota": schedd.submit(physics),
        "ceiling": schedd.submit(user="bob"),
        "slot_constraint": schedd.submit("requirements = SlotID == 4"),
        "submitter_constraint": schedd.submit("accounting_group_user = mallory"),
        "job_constraint": schedd.submit("+Shunned = true"),
    }
    for reason, job in jobs.items():
        explained(schedd, job, reason)
        assert explained(desk, job, reason)["schedd"] == schedd.fqdn
    assert "physics" in explained(cm, jobs["quota"], "quota", "--schedd", "submit")["explanation"]
    until(lambda: idle(desk), {"(none)": {"quota": 1, "slot_constraint": 1}})
    assert [job.running() for job in jobs.values()] == [0] * len(jobs)


def test_a_full_slot_is_busy_for_the_next_in_line_and_a_matter_of_priority_for_its_holder(pool):
    cm, schedd = pool.cm(), pool.schedd()
    pool.worker(cpus=2, partitionable=True)
    until(schedd.submit("request_memory = 1536").running, 1)
    until(lambda: len(cm.names()), 2)

    bobs = schedd.submit("request_memory = 2000", user="bob")
    report = explained(schedd, bobs, "all_busy")
    assert (report["slots"]["total"], report["slots"]["busy"]) == (1, 1)
    # A slot that has just been carved rests for a moment.
    until(lambda: advice(explained(schedd, bobs, "all_busy")), ["request_memory 512 would match 1 free slot"])
    too_large = schedd.submit("request_memory = 3000", user="bob")
    assert advice(explained(schedd, too_large, "job_requirements")) == ["request_memory 2048 would match 1 slot"]

    cm.run("condor_userprio", "-setfactor", "alice@pool.example", "1000000")
    explained(schedd, schedd.submit("request_memory = 2000"), "priority")
    explained(schedd, bobs, "all_busy")


def test_a_schedd_that_cannot_be_reached_is_the_reason_whoever_else_can_reach_it(pool):
    cm, schedd, desk = pool.cm(), pool.schedd(), pool.desk()
    worker = pool.worker()
    job = schedd.submit("request_memory = 4000")
    until(cm.names, worker.slots)
    explained(desk, job, "job_requirements")

    schedd.firewall(f"ip saddr {desk.ip} ct state new meta l4proto tcp reject with tcp reset")
    report = explained(desk, job, "job_requirements")
    assert advice(report) == ["request_memory 1024 would match 1 slot"]
    assert any(f"cannot ask the schedd {schedd.fqdn}" in note for note in report["notes"])

    schedd.firewall(f"ip saddr {{ {cm.ip}, {desk.ip} }} ct state new meta l4proto tcp reject with tcp reset")
    # The connection that the negotiator keeps is lost with it.
    cm.stop()
    cm.start()
    assert schedd.fqdn in explained(schedd, job, "schedd_unreachable")["explanation"]
    explained(desk, job, "schedd_unreachable")


def test_a_job_that_is_held_or_gone_says_so_and_one_number_at_two_schedds_needs_a_name(pool):
    cm, schedd, other, desk = pool.cm(), pool.schedd(), pool.schedd(name="other"), pool.desk()
    held = schedd.submit("hold = true", count=2)
    other.submit()
    done = schedd.submit("universe = scheduler", script="exit 3")
    assert "submitted on hold" in explained(schedd, held, "held")["explanation"]
    schedd.run("condor_release", f"{held.id}.1")
    until(lambda: [ask(schedd, "job", held.id)[key] for key in ("job", "reason")], [f"{held.id}.1", "no_slots"])

    until(lambda: cm.names("-schedd"), {schedd.fqdn, other.fqdn})
    assert "choose one with --schedd" in refusal(desk, "job", f"{held.id}.0")
    explained(desk, held, "held", "--schedd", schedd.fqdn)
    explained(desk, held, "no_slots", "--schedd", "other")
    assert f"the collector knows of {other.fqdn}" in refusal(desk, "job", "1", "--schedd", "third")

    until(lambda: schedd.run("condor_history", done.id, "-af", "ExitCode"), "3\n")
    assert "exit code 3" in explained(desk, done, "completed")["explanation"]
    assert json.loads(refusal(schedd, "job", "99.0", "--json"))["reason"] == "unknown_job"


def test_only_those_who_may_read_at_the_negotiator_get_an_answer(pool):
    cm = pool.collector()
    pool.negotiator(security=SECURITY + f"DENY_READ = {pool.ip('stranger')}\n")
    desk, stranger, schedd = pool.desk(), pool.desk(name="stranger"), pool.schedd()
    worker = pool.worker(cpus=2)
    job = schedd.submit("requirements = false")
    until(cm.names, worker.slots)
    until(lambda: idle(desk), {"(none)": {"job_requirements": 2}})
    explained(desk, job, "job_requirements")
    assert stranger.names() == worker.slots
    for words in (["idle"], ["job", job.id]):
        assert "does not let" in refusal(stranger, *words)
    assert idle(desk, "--by", "ClaimId ?: Capability", "--pool", cm.address).keys() == {"(none)"}


def test_a_bad_question_gets_an_error_and_a_crowd_is_answered_or_told_to_wait(pool):
    cm = pool.cm(security=OPEN)
    [address] = until(lambda: cm.run("condor_status", "-negotiator", "-af", "MyAddress")).split()
    answers = cm.raw(f"sock = {re.search(r'sock=([^&>]+)', address)[1].encode()}\n" + QUESTIONS)
    garbled, bad_site, bad_job, *crowd = answers
    assert "not understood" in garbled["error"]
    assert "--by is no expression" in bad_site["error"]
    assert "the job's ad is refused" in bad_job["error"]
    assert sum("report" in answer for answer in crowd) > 16
    assert all("report" in answer or "try again" in answer["error"] for answer in crowd)
    assert ask(cm, "idle")["total_cores"] == 0


def test_every_negotiator_is_asked_and_a_stock_one_is_named_as_such(pool):
    cm = pool.cm("NEGOTIATOR_NAME = aloof\nNEGOTIATOR_SUBMITTER_CONSTRAINT = false")
    pool.negotiator("NEGOTIATOR_NAME = keen")
    pool.negotiator("NEGOTIATOR_NAME = stock\nNEGOTIATOR_SUBMITTER_CONSTRAINT = false", name="old", kind="stock")
    schedd = pool.schedd()
    job = schedd.submit()
    until(lambda: len(cm.names("-negotiator")), 3)
    explained(schedd, job, "submitter_constraint", "--negotiator", "aloof")
    report = explained(schedd, job, "no_slots")
    assert report["negotiator"].startswith("keen")
    assert [other["reason"] for other in report["others"]] == ["submitter_constraint"]
    assert "HTCondor's own" in report["notes"][0]
    assert "condor_q -better-analyze" in refusal(schedd, "idle", "--negotiator", "stock")


def test_idle_cores_are_given_by_site_and_cause(pool):
    cm, schedd, desk = pool.cm(), pool.schedd(), pool.desk()
    retired = "GLIDEIN_ToRetire = 1000\nSTARTD_ATTRS = $(STARTD_ATTRS) GLIDEIN_ToRetire\nSTART = time() < GLIDEIN_ToRetire"
    pool.worker(site("north") + retired, name="retired", cpus=2)
    pool.worker(site("north") + "MEMORY = 512", name="small", cpus=3, partitionable=True)
    pool.worker(site("south") + "SLOT_TYPE_1 = cpus=1, disk=1%", name="cramped")
    pool.worker(site("south") + 'START = Owner == "nobody"', name="picky", cpus=2)
    until(lambda: idle(desk), {"north": {"retiring": 2, "no_idle_jobs": 3}, "south": {"no_idle_jobs": 3}})

    [disk] = cm.run("condor_status", "cramped.pool.example", "-af", "Disk").split()
    schedd.submit(f"request_memory = 1000\nrequest_disk = {int(disk) * 3}", count=3)
    expected = {"north": {"retiring": 2, "short_of_memory": 3}, "south": {"short_of_disk": 1, "slot_requirements": 2}}
    until(lambda: idle(desk), expected)
    assert idle(desk, "--by", "Machine")["small.pool.example"] == {"short_of_memory": 3}
    assert "Idle cores: 8 of 8" in why(desk, "idle")


@pytest.mark.parametrize(("jobs", "whole_queue"), [(2000, True), (100, False)])
def test_an_attribute_that_multiplies_the_autoclusters_is_named_and_can_be_removed(pool, jobs, whole_queue):
    # By default a 25.x schedd offers only the first 20 of a user's jobs.
    cm, schedd = pool.cm(), pool.schedd("SCHEDD_ENABLE_PER_USER_MATCH_LIMITS = false" if whole_queue else "")
    nosy = pool.worker(NOSY, cpus=2)
    until(cm.names, nosy.slots)
    hopeless = "requirements = Memory > 999999"
    schedd.submit(hopeless, count=jobs)
    until(schedd.submit(user="bob").running, 1)

    def multipliers():
        return [(found["attributes"], found["idle_jobs"], found["without"]) for found in ask(cm, "idle")["multipliers"]]

    until(multipliers, [(["GlobalJobId"], jobs, 1)])
    [found] = ask(cm, "idle")["multipliers"]
    assert (found["submitters"], set(found["example_slots"])) == (["alice@pool.example"], nosy.slots)
    assert found["requests"] in ([jobs] if whole_queue else [20, jobs])
    assert "REMOVE_SIGNIFICANT_ATTRIBUTES" in why(cm, "idle")
    assert ask(schedd, "job", f"1.{jobs - 1}")["reason"] == "job_requirements"

    for host in (cm, schedd):
        host.configure("REMOVE_SIGNIFICANT_ATTRIBUTES = $(REMOVE_SIGNIFICANT_ATTRIBUTES), GlobalJobId")
        host.run("condor_reconfig")
    # A schedd regroups its jobs only when its queue changes.
    until(lambda: "GlobalJobId" not in (schedd.dir / "log/SchedLog").read_text().rsplit("attributes changed to")[-1].split("\n")[0])
    schedd.submit(hopeless)
    until(lambda: ask(cm, "idle")["requests"], 1)
    assert ask(cm, "idle")["multipliers"] == []
