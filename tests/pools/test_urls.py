"""What becomes of a job whose transfer plugin fails on Eyrie's startd. The schedd is stock's."""

import contextlib
import os
import signal
import time

import pytest

from pool import until

pytestmark = pytest.mark.jobs

OWN_PLUGIN = "transfer_plugins = mine = plugin.sh\ntransfer_input_files = mine://me:hushed@host/a?sig=hushed, mine://host/b\n"
ONE_REPORT = """echo '[ TransferSuccess = true; TransferUrl = "mine://host/b" ]' >"$4" """


@pytest.fixture(scope="module")
def schedd(module_pool):
    module_pool.cm()
    module_pool.own_worker("FILETRANSFER_PLUGINS =", cpus=4, partitionable=True)
    return module_pool.schedd()


def submit(schedd, description, plugin=""):
    return schedd.submit(description, "true", files={"plugin.sh": f"#!/bin/sh\n{plugin}\n"})


@pytest.mark.beyond
def test_a_file_without_a_report_of_success_holds_the_job_and_shows_no_secret(schedd):
    cases = {0: ONE_REPORT, 3 << 8: f"{ONE_REPORT}; exit 3", 9: "kill -9 $$"}
    jobs = {subcode: submit(schedd, OWN_PLUGIN, plugin) for subcode, plugin in cases.items()}
    for subcode, job in jobs.items():
        [held] = until(lambda job=job: job.events("JOB_HELD"))
        assert (held["HoldReasonCode"], held["HoldReasonSubCode"]) == (13, subcode)
        assert "mine://host/a" in held["HoldReason"] and "hushed" not in held["HoldReason"]
    assert not any("hushed" in host.log() for host in schedd.pool.hosts if host.name == "worker")


def test_a_missing_or_silent_plugin_sends_the_job_back(schedd, request):
    if request.config.getoption("stock") == "previous":
        pytest.skip("HTCondor 23 holds a job whatever the subcode")
    missing = '+TransferInput = "unknown://host/a"\nrequirements = TARGET.HasFileTransferPluginMethods =!= undefined\n'
    for subcode, description in (("-1001", missing), ("-1004", OWN_PLUGIN)):
        job = submit(schedd, description)
        until(lambda job=job: job.field("VacateReasonSubCode"), subcode)
        assert not job.events("JOB_HELD")
        schedd.run("condor_rm", job.id)


@pytest.mark.beyond
@pytest.mark.parametrize(("number", "trap", "is_upload"), [
    (signal.SIGHUP, "", False),
    (signal.SIGHUP, "trap 'echo [ TransferSuccess = false ] >$4; exit 1' HUP", True),
    (signal.SIGUSR1, "trap 'echo [ TransferSuccess = false ] >$4; exit 0' USR1", False),
    (signal.SIGTERM, "", True),
])
def test_a_job_whose_plugin_is_signalled_with_its_worker_goes_back(schedd, number, trap, is_upload):
    """The plugin hears first. The startd hears only of SIGHUP, which it outlives; so the supervisor must tell it of the others."""
    [worker] = [host for host in schedd.pool.hosts if host.name == "worker"]
    upload = "transfer_plugins = mine = plugin.sh\noutput_destination = mine://host/\n"
    job = submit(schedd, upload if is_upload else OWN_PLUGIN, f"{trap}\nsleep 777 & wait")
    until(lambda: any("sleep 777" in line for line in worker.processes()))
    processes = worker.processes()
    plugin = [pid for line, pid in processes.items() if "plugin.sh" in line or "sleep 777" in line]
    names = ("job-supervisor", "eyrie") if number == signal.SIGHUP else ("job-supervisor",)
    others = [pid for line, pid in processes.items() if line.split(" ")[0].endswith(names)]
    for group in (plugin, others):
        for pid in group:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        time.sleep(0.1)
    until(lambda: job.events("JOB_EVICTED") or job.events("SHADOW_EXCEPTION") or job.events("JOB_HELD"))
    assert not job.events("JOB_HELD") and not job.events("JOB_TERMINATED")
    schedd.run("condor_rm", job.id)
    until(lambda: any("sleep 777" in line for line in worker.processes()), False)
