"""The grid universe and `eyrie annex`, against moto on loopback."""

import base64
import json
import re
import shutil
import sys
from collections import Counter

import pytest

from cloud import KEY_ID, OTHER_KEY_ID, SECRET, URL, Cloud
from pool import ToolError, stays, until

pytestmark = [pytest.mark.jobs, pytest.mark.beyond]

QUICK = "GRIDMANAGER_JOB_PROBE_INTERVAL = 1\n"
KEYS = {"id": f"{KEY_ID}\n", "secret": f"\ufeff{SECRET}\r\n"}
INSTANCE = f"""
    universe = grid
    grid_resource = ec2 {URL}
    ec2_access_key_id = id
    ec2_secret_access_key = secret
    ec2_ami_id = ami-12345678
    ec2_instance_type = m5.large
"""
# Serves the folder `metadata` of a host on its loopback.
METADATA_URL = "http://127.0.0.1:5001"
METADATA_SERVER = [sys.executable, "-m", "http.server", "5001", "--bind", "127.0.0.1", "--directory"]


class Manager:
    """alice's `eyrie up`, with no worker of its own."""

    def __init__(self, pool):
        self.host = pool.desk(name="manager")
        self.eyrie = pool.dir / "eyrie"
        self.home = self.host.dir / "alice"
        (self.home / "eyrie").mkdir(parents=True)
        for name, text in (KEYS | {"eyrie/local.conf": QUICK + "DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD"}).items():
            (self.home / name).write_text(text)
        for path in (self.home, *self.home.rglob("*")):
            shutil.chown(path, "alice", "alice")
        self.environment = ["env", "-i", "PATH=/usr/bin:/bin", f"XDG_STATE_HOME={self.home}"]

    def start(self):
        alice = ["setpriv", "--reuid=alice", "--regid=alice", "--clear-groups", *self.environment]
        self.host.start([*alice, self.eyrie, "up", "--listen", self.host.ip, "--port", str(self.host.pool.port)])
        until(lambda: self.run("q"))

    def run(self, *words):
        return self.host.run(*self.environment, self.eyrie, *words, user="alice", cwd=self.home)

    def rent(self, *words, metadata=("--share-metadata",)):
        account = "--endpoint", URL, "--access-key-file", "id", "--secret-key-file", "secret", "--image", "ami-12345678"
        return json.loads(self.run("annex", "start", "burst", *account, *metadata, "--max-price", "0.5", "--json", *words))

    def annex(self):
        return json.loads(self.run("annex", "status", "--json"))["annexes"].get("burst")


@pytest.fixture
def rented(pool):
    manager = Manager(pool)
    manager.start()
    with Cloud(manager.host) as cloud:
        yield manager, cloud


def test_a_stock_submit_file_starts_an_instance_and_the_job_ends_with_it(pool):
    pool.collector()
    schedd = pool.own_schedd(QUICK)
    with Cloud(schedd) as cloud:
        job = schedd.submit(INSTANCE + """
            ec2_user_data = one,
            ec2_user_data_file = more
            ec2_keypair_file = key.pem
            ec2_tag_names = Team
            ec2_tag_Team = a & <b>
            ec2_parameter_names = Monitoring.Enabled
            ec2_parameter_Monitoring_Enabled = true""", files=KEYS | {"more": "two"})
        until(job.running, 1)
        [launch] = cloud.ask()["launches"]
        [instance] = cloud.instances()
        assert (launch["UserData"], launch["Monitoring.Enabled"], instance["tags"]["Team"]) == ("one,two", "true", "a & <b>")
        assert job.field("EC2InstanceName", "GridJobStatus") == f"{instance['id']} running"
        key = job.dir / "key.pem"
        assert cloud.ask()["keys"] == [instance["key"]] and "PRIVATE KEY" in key.read_text() and key.stat().st_mode & 0o777 == 0o600
        cloud.ask(shut_down=instance["id"])
        assert job.finish() == [0] and len(job.events("GRID_SUBMIT")) == 1 and cloud.ask()["keys"] == []

        spot = schedd.submit(INSTANCE + "ec2_spot_price = 0.02", files=KEYS)
        until(spot.running, 1)
        assert cloud.ask()["launches"][-1]["InstanceMarketOptions.SpotOptions.MaxPrice"] == "0.02"
        for tool, running in (("condor_hold", 0), ("condor_release", 1), ("condor_rm", 0)):
            schedd.run(tool, spot.id)
            until(lambda: len(cloud.instances("running")), running)
        until(lambda: spot.events("JOB_ABORTED"))
        assert len(cloud.instances()) == 3

        for commands, files, cause in (
            ("", {"secret": "wrong"}, "AuthFailure"),
            ("ec2_parameter_names = Monitoring.On\nec2_parameter_Monitoring_On = true", {}, "UnknownParameter"),
            ("ec2_ebs_volumes = vol-1:/dev/sdf\nec2_availability_zone = us-east-1a", {}, "InvalidVolume"),
            (f"ec2_secret_access_key = {schedd.write('others', SECRET, 0o600)}\nskip_filechecks = true", {}, "Permission denied"),
        ):
            job = schedd.submit(INSTANCE + commands, files=KEYS | files)
            [held] = until(lambda: job.events("JOB_HELD"))
            assert cause in held["HoldReason"]
        until(lambda: cloud.instances("running"), [])
        assert SECRET not in schedd.log() + schedd.run("condor_q", "-allusers", "-long")


def test_a_waiting_job_can_be_edited_and_a_stubborn_instance_holds_up_only_its_own(pool):
    pool.collector()
    schedd = pool.own_schedd(QUICK)
    with Cloud(schedd) as cloud:
        cloud.ask(stock={"m5.large": 0})
        jobs = schedd.submit(INSTANCE + "want_graceful_removal = false", count=3, files=KEYS)
        until(lambda: jobs.field("EyrieCloudProblem").count("InsufficientInstanceCapacity"), 3)
        schedd.run("condor_qedit", jobs.id, "EC2InstanceType", '"t3.micro"', user="alice")
        until(jobs.running, 3)
        stubborn = cloud.instances()[1]["id"]
        cloud.ask(protect=stubborn)
        schedd.run("condor_rm", jobs.id)
        until(lambda: jobs.field("EC2InstanceName"), stubborn)
        assert "OperationNotPermitted" in jobs.field("EyrieCloudProblem") and len(cloud.instances("running")) == 1
        stays(lambda: jobs.field("EC2InstanceName"), stubborn, seconds=2)
        schedd.run("condor_rm", "-forcex", jobs.id)
        until(lambda: jobs.field("JobStatus"), "")


def test_lost_requests_lost_answers_and_a_changed_key_neither_leak_an_instance_nor_double_one(pool):
    pool.collector()
    schedd = pool.own_schedd(QUICK)
    with Cloud(schedd) as cloud:
        # The refusal of a second try says nothing of the first, so there is a third.
        made = cloud.ask(fail=["InternalError", "InvalidParameterValue"], garble=True, provide="us-east-1a")
        job = schedd.submit(INSTANCE + f"""
            ec2_availability_zone = us-east-1a
            ec2_ebs_volumes = {made["volume"]}:/dev/sdf
            ec2_elastic_ip = {made["address"]}""", files=KEYS)
        until(job.running, 1)
        tokens = cloud.ask()["tokens"]
        [instance] = cloud.instances()
        assert tokens == tokens[:1] * 3 and instance["address"] == made["address"] and "/dev/sdf" in instance["devices"]

        (job.dir / "id").write_text(OTHER_KEY_ID)
        schedd.run("condor_rm", job.id)
        until(lambda: "put back the key" in job.field("EyrieCloudProblem"))
        (job.dir / "id").write_text(KEY_ID)
        until(lambda: job.events("JOB_ABORTED"))
        assert [instance["state"] for instance in cloud.instances()] == ["terminated"]

        cloud.ask(fail=["RequestExpired"])
        job = schedd.submit(INSTANCE, files=KEYS)
        until(job.running, 1)
        cloud.ask(end=[job.field("EC2InstanceName"), "Server.InternalError"])
        [held] = until(lambda: job.events("JOB_HELD"))
        assert (held["HoldReasonCode"], held["HoldReasonSubCode"]) == (41, 13) and not job.events("JOB_TERMINATED")

        for fault, cause in (
            ({"fail": ["InvalidParameterValue"]}, "InvalidParameterValue"),
            ({"stillborn": "Server.InsufficientInstanceCapacity"}, "did not start: Server.InsufficientInstanceCapacity"),
            ({"stillborn": "Client.VolumeLimitExceeded"}, "did not start: Client.VolumeLimitExceeded"),
        ):
            cloud.ask(**fault)
            job = schedd.submit(INSTANCE + "ec2_keypair_file = key.pem", files=KEYS)
            [held] = until(lambda: job.events("JOB_HELD"))
            assert cause in held["HoldReason"]
            until(lambda: cloud.ask()["keys"], [])


def test_an_annex_reaches_exactly_its_count_through_throttling_a_crash_and_an_interruption(rented):
    manager, cloud = rented
    options = "--count", "130", "--lease", "2h", "--type", "m5.xlarge=0.2,m5.large=0.1,t3.micro,m5.metal=3"
    plan = manager.rent(*options, "--dry-run")["plan"]
    assert ([kind["type"] for kind in plan["types"]], plan["highest_cost"]) == (["t3.micro", "m5.large", "m5.xlarge"], 131.3)
    with pytest.raises(ToolError, match="give --metadata-url"):
        manager.rent(*options, metadata=())
    assert manager.annex() is None

    cloud.ask(throttle=3, stock={"t3.micro": 0, "m5.large": 10}, stall=2)
    manager.rent(*options, "--join-timeout", "0")
    until(lambda: len(cloud.instances()), 110)
    manager.host.crash()
    manager.start()
    until(lambda: manager.annex()["states"], {"running": 130})
    rented_kinds = Counter((instance["type"], instance["lifecycle"]) for instance in cloud.instances())
    assert rented_kinds == {("m5.large", "spot"): 10, ("m5.xlarge", "spot"): 120}

    first, second, *_ = cloud.instances()
    cloud.ask(interrupt=first["id"])
    until(lambda: (len(cloud.instances()), manager.annex()["states"]), (131, {"running": 130}))
    cloud.ask(shut_down=second["id"])
    until(lambda: manager.annex()["states"], {"running": 129})
    stays(lambda: len(cloud.instances()), 131, seconds=2)
    manager.run("annex", "stop", "burst")
    assert len(cloud.instances("terminated")) == 131 and manager.annex() is None and len(cloud.ask()["launches"]) == 4


def test_an_annex_takes_the_cheapest_places_that_have_room_and_stops_while_listing_fails(rented):
    manager, cloud = rented
    subnets = cloud.ask()["subnets"]
    a, b, c = (subnets[f"us-east-1{letter}"] for letter in "abc")
    cloud.ask(full=[c], stock={f"t3.micro@{b}": 2}, prices={
        "m5.large": {"us-east-1d": 0.01, "us-east-1c": 0.02, "us-east-1a": 0.3, "us-east-1b": 0.6},
        "t3.micro": {"us-east-1b": 0.1, "us-east-1a": 0.4}})
    manager.rent("--count", "3", "--lease", "1h", "--type", "m5.large,t3.micro", "--subnet", f"{a},{b},{c}")
    until(lambda: manager.annex()["states"], {"running": 3})

    def launches():
        return [(launch["InstanceType"], launch["SubnetId"], launch.get("CreditSpecification.CpuCredits"))
                for launch in cloud.ask()["launches"]]

    assert launches() == [("t3.micro", b, "standard"), ("m5.large", a, None)]
    cloud.ask(end=[cloud.instances()[-1]["id"], "Server.InsufficientInstanceCapacity"])
    until(lambda: (launches()[2:], manager.annex()["states"]), ([("t3.micro", a, "standard")], {"running": 3}))

    cloud.ask(refuse={"DescribeInstances": "UnauthorizedOperation"})
    until(lambda: "UnauthorizedOperation" in manager.host.log())
    manager.run("annex", "stop", "burst")
    assert [instance["state"] for instance in cloud.instances()] == ["terminated"] * 4


def test_an_instance_that_does_not_join_is_reported_and_stops_further_launches(rented):
    manager, cloud = rented
    cloud.ask(stock={"m5.large": 1})
    manager.rent("--count", "3", "--lease", "1h", "--type", "m5.large=0.1", "--join-timeout", "2")
    until(lambda: manager.annex()["states"], {"held": 3})
    problems = " ".join(manager.annex()["problems"])
    assert "did not join the pool within 2 s" in problems and "other instances failed to join" in problems
    until(lambda: [instance["state"] for instance in cloud.instances()], ["terminated"])


def test_instances_join_by_their_user_data_run_jobs_and_leave_when_idle_or_on_notice(rented):
    manager, cloud = rented
    manager.rent("--count", "2", "--slots", "3", "--lease", "10m", "--idle-exit", "15", "--type", "m5.large=0.1", "--on-demand",
                 metadata=("--metadata-url", METADATA_URL))
    [launch] = until(lambda: cloud.ask()["launches"])
    claims = json.loads(base64.urlsafe_b64decode(re.search(r"eyJ[\w-]+\.([\w-]+)", launch["UserData"])[1] + "=="))
    assert (claims["scope"], claims["exp"] - claims["iat"]) == ("condor:/ADVERTISE_STARTD", 600)
    assert launch["InstanceInitiatedShutdownBehavior"] == "terminate"

    jobs = manager.run("submit", "--terse", "--count", "6", "--memory", "64", "--", "sh", "-c", "hostname; sleep 5").strip()
    idle, interrupted = hosts = [manager.host.pool.desk(name=f"instance{number}") for number in (1, 2)]
    ids = [instance["id"] for instance in cloud.instances()]
    for host, instance in zip(hosts, ids):
        (host.dir / "metadata/latest/meta-data/spot").mkdir(parents=True)
        host.write("metadata/latest/meta-data/instance-id", instance)
        host.write("shutdown", f'#!/bin/sh\necho "$2" >>{host.dir}/shutdowns\n', 0o755)
        host.write("user-data", launch["UserData"])
        host.refuse_inbound()
        server = f"{' '.join(METADATA_SERVER)} {host.dir}/metadata & until eyrie annex instance-id {METADATA_URL}; do sleep 0.2; done"
        host.start(["env", "-i", f"EYRIE_PER_BOOT={host.dir}/tmp", f"PATH={host.dir}:{host.pool.dir}:/usr/sbin:/usr/bin:/bin",
                    "sh", "-c", f"{server}; sh {host.dir}/user-data; sleep 600"])
    until(lambda: manager.annex()["slots"], 6)
    assert "uidrange 1-4294967294 prohibit" in idle.run("ip", "rule")
    manager.run("wait", jobs)
    assert {path.read_text().strip() for path in manager.home.glob("job.*.out")} == {host.fqdn for host in hosts}

    def shutdowns(host):
        return (host.dir / "shutdowns").read_text().split()[1:]

    interrupted.write("metadata/latest/meta-data/spot/instance-action", '{"action": "terminate"}')
    until(lambda: (shutdowns(idle), manager.annex()["slots"]), (["now"], 0))
    assert shutdowns(interrupted) == []
    # It had joined, so its end is no failure.
    cloud.ask(shut_down=ids[0])
    until(lambda: manager.annex()["states"], {"running": 1})


def test_the_schedd_ends_an_annex_with_its_lease_even_if_listing_hangs(rented):
    manager, cloud = rented
    (manager.home / "eyrie/local.conf").write_text(QUICK + "DAEMON_LIST = MASTER COLLECTOR SCHEDD\nPERIODIC_EXPR_INTERVAL = 1")
    manager.host.crash()
    manager.start()
    manager.rent("--count", "2", "--lease", "10", "--type", "m5.large")
    until(cloud.instances)
    cloud.ask(hang=True)
    until(manager.annex, None)
    assert [instance["state"] for instance in cloud.instances()] == ["terminated"] * 2
