"""The owner of the jobs of test_job_differential.py. It runs as her on the submit host, with the plans on standard input.

She submits each job, interrupts it as its plan says, and notes its ad in the queue whenever it rests there.
"""

import json
import os
import sys
import time
from pathlib import Path

import htcondor2

AT_ONCE = 24
# Seconds for which a job's ad must not change before it counts as resting: a shadow writes to it after a hold.
SETTLE = 2.5
# Seconds after which a job that has not left the queue is noted as stuck, and removed.
GIVE_UP = 90
IDLE, RUNNING, REMOVED, COMPLETED, HELD = 1, 2, 3, 4, 5
SPOOLING = 16
WATCHED = ["ClusterId", "JobStatus", "HoldReasonCode", "RemoteHost", "EnteredCurrentStatus"]

schedd = htcondor2.Schedd()


class OwnedJob:
    def __init__(self, plan):
        self.plan, self.seen = plan, Path(plan["seen"])
        self.interruption, self.releases = plan["interruption"], plan["releases"]
        self.notes, self.has_retrieved = 0, False
        os.chdir(plan["home"])
        submit = htcondor2.Submit(plan["description"])
        if plan["lost_input"]:
            submit["requirements"] = "MY.Lost =?= true"
        result = schedd.submit(submit, spool=plan["spools"])
        self.id = f"{result.cluster()}.0"
        if plan["spools"]:
            schedd.spool(result)
        if plan["lost_input"]:
            os.remove(plan["lost_input"])
            schedd.edit(self.id, "Lost", "true")
        self.began = self.changed = time.monotonic()
        self.last = None

    def act(self, action):
        schedd.act(getattr(htcondor2.JobAction, action), [self.id])

    def note(self, moment):
        self.notes += 1
        [ad] = schedd.query(f"ClusterId == {self.id[:-2]}")
        (self.seen / f"queue.{self.notes}.{moment}").write_text(ad.printOld())
        self.changed = time.monotonic()

    def step(self, ad):
        status, now = ad["JobStatus"], time.monotonic()
        if (values := [ad.get(name) for name in WATCHED]) != self.last:
            self.last, self.changed = values, now
        # HTCondor marks a job as held before its shadow has stopped it.
        rests = now - self.changed > SETTLE and not isinstance(ad.get("RemoteHost"), str)
        if now - self.began > GIVE_UP:
            self.began = now
            self.note("stuck")
            self.act("RemoveX" if status == REMOVED else "Remove")
        elif status == RUNNING and self.interruption and self.is_waiting():
            interruption, self.interruption = self.interruption, None
            schedd.edit(self.id, "Ready", "true", htcondor2.TransactionFlag.SetDirty) if interruption == "Edit" else self.act(interruption)
        elif status == HELD and ad.get("HoldReasonCode") != SPOOLING and rests:
            self.note("held")
            self.act("Release" if self.releases else "Remove")
            self.releases = max(self.releases - 1, 0)
        elif status == COMPLETED and self.plan["spools"] and rests and not self.has_retrieved:
            self.has_retrieved = True
            self.note("completed")
            os.chdir(self.plan["home"])
            schedd.retrieve(f"ClusterId == {self.id[:-2]}")

    def is_waiting(self):
        """It has waited for long enough that its schedd knows of its start."""
        waiting = self.seen / "run1/waiting"
        return waiting.exists() and time.time() - waiting.stat().st_mtime > SETTLE


def main():
    plans, jobs = json.load(sys.stdin)[::-1], {}
    while plans or jobs:
        while plans and len(jobs) < AT_ONCE:
            plan = plans.pop()
            try:
                job = OwnedJob(plan)
                jobs[int(job.id[:-2])] = job
            except htcondor2.HTCondorException as refusal:
                (Path(plan["seen"]) / "refused").write_text(str(refusal))
        time.sleep(0.5)
        queue = {ad["ClusterId"]: ad for ad in schedd.query(projection=WATCHED)}
        jobs = {cluster: job for cluster, job in jobs.items() if cluster in queue}
        for cluster, job in jobs.items():
            try:
                job.step(queue[cluster])
            except htcondor2.HTCondorException as failure:
                (job.seen / "refused").write_text(str(failure))
                job.act("Remove")


main()
