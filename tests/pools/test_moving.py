"""The manual's way of moving a pool over, followed to the letter."""

import re
from pathlib import Path

import pytest

from pool import until

MANUAL = Path(__file__).parents[2] / "docs/moving.md"


@pytest.mark.reach
def test_each_step_and_the_way_back_leave_a_pool_that_runs_jobs(pool):
    blocks = MANUAL.read_text().replace("/usr/bin/eyrie", f"{pool.dir}/eyrie")
    watching, collector, negotiator, own_schedd, own_startd = re.findall(r"```\n(.*?)```", blocks, re.DOTALL)
    cm = pool.host("cm", "stock", "MASTER COLLECTOR NEGOTIATOR")
    worker, schedd = pool.worker("UPDATE_INTERVAL = 2"), pool.schedd("SCHEDD_INTERVAL = 2")

    def are_eyrie(flag):
        return sorted("EyrieVersion" in ad for ad in cm.ads(flag))

    def runs_a_job(*, collectors, negotiators):
        assert schedd.submit(script="true").finish() == [0]
        until(lambda: are_eyrie("-collector"), collectors)
        until(lambda: are_eyrie("-negotiator"), negotiators)

    def restart(config):
        cm.stop()
        cm.write("config/99-eyrie", config)
        cm.start()

    until(cm.names, worker.slots)
    restart(watching)
    until(lambda: cm.names("-pool", f"{cm.fqdn}:9700"), worker.slots)
    runs_a_job(collectors=[False, True], negotiators=[False])
    cm.run("condor_userprio", "-setfactor", "alice@pool.example", "1234")
    restart(collector)
    runs_a_job(collectors=[True], negotiators=[False])
    restart(collector + negotiator)
    runs_a_job(collectors=[True], negotiators=[True])
    assert "1234.00" in cm.run("condor_userprio", "-allusers")
    cm.run("condor_preen", "-r")
    assert (cm.dir / "spool/Accounts.sqlite").exists()
    schedd.stop()
    schedd.configure(own_schedd)
    schedd.start()
    until(lambda: are_eyrie("-schedd"), [True])
    worker.stop()
    worker.configure(own_startd)
    worker.start()
    until(lambda: are_eyrie("-startd"), [True])
    restart("")
    runs_a_job(collectors=[False], negotiators=[False])
