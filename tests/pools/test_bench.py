"""The swarm of `eyrie bench` speaks a protocol that stock daemons understand."""

import json

import pytest

pytestmark = pytest.mark.beyond


def test_stock_takes_the_swarms_glideins_and_matches_its_jobs_alone_and_as_a_tree(pool):
    desk, software = pool.desk(), pool.software
    report = json.loads(desk.run(
        "env", "TMPDIR=/tmp", pool.dir / "eyrie", "bench", "--json", "--out", "/tmp/results", "--sizes", "60",
        "--children", "2", "--stock", software.stock / "sbin/condor_master", user="alice", timeout=300))
    points = report["figures"]["points"]
    assert [point["contestant"] for point in points] == ["Eyrie", "HTCondor", "HTCondor tree"]
    assert all(point["outcome"] == "finished" and point["matches"] > 0 for point in points)
