"""CCB: Eyrie as the broker, as the requester and as the hidden daemon; and a pool with two collectors."""

import re

import pytest

from pool import SECURITY, stays, stock_prefix, until

BROKERED = "CCB_ADDRESS = $(COLLECTOR_HOST)\nCCB_RECONNECT_TIME = 2\n"


def hidden(add_host, config=BROKERED, **options):
    host = add_host(config, start=False, **options)
    host.refuse_inbound()
    return host.start()


def brokered_address(desk, *query):
    """The address in an ad, once it names a broker."""
    def look():
        address = desk.run("condor_status", *query, "-af", "MyAddress").strip()
        return "CCBID=" in address and address
    return until(look)


def statistic(desk, name):
    return int(until(lambda: desk.run("condor_status", "-collector", "-af", name).strip()))


def run_a_job(schedd, worker):
    job = schedd.submit("transfer_input_files = in", "wc -c < in; hostname", files={"in": "x" * 3_000_000})
    assert job.finish() == [0]
    assert job.output() == f"3000000\n{worker.fqdn}\n"


def test_a_pilot_that_may_only_advertise_registers_and_runs_a_job(pool):
    cm = pool.cm("""
        SEC_DEFAULT_AUTHENTICATION_METHODS = FS, IDTOKENS, PASSWORD
        ALLOW_ADVERTISE_STARTD = pilot@pool.example
        ALLOW_ADVERTISE_MASTER = $(DAEMONS), pilot@pool.example
    """)
    until(cm.names, set())

    def pilot(name, *levels):
        worker = pool.worker(BROKERED + "SEC_DEFAULT_AUTHENTICATION_METHODS = FS, IDTOKENS", name=name, start=False,
                             password=None, security=SECURITY + "DAEMONS = $(DAEMONS), submit-side@matchsession")
        limits = [word for level in levels for word in ("-authz", level)]
        token = cm.run("condor_token_create", "-identity", "pilot@pool.example", *limits)
        worker.write("tokens.d/pilot", token, 0o600)
        worker.refuse_inbound()
        return worker.start()

    pilot("reader", "READ")
    worker = pilot("pilot", "READ", "ADVERTISE_STARTD", "ADVERTISE_MASTER")
    run_a_job(pool.schedd(), worker)
    assert statistic(cm, "CCBEndpointsConnected") == 1


def test_addresses_from_five_socket_names_survive_a_stop_and_a_crash(pool):
    subs = [f"cm.pool.example:{pool.port}?sock=collector{n}" for n in range(5)]
    cm = pool.collector("".join(f"""
        COLLECTOR{n} = $(COLLECTOR)
        COLLECTOR{n}_ARGS = -f -local-name COLLECTOR{n} -sock collector{n}
        DAEMON_LIST = $(DAEMON_LIST) COLLECTOR{n}
    """ for n in range(5)))
    desk = pool.desk()
    until(desk.names, set())
    worker = hidden(pool.worker, f"CCB_ADDRESS = {' '.join(subs)}\nCCB_RECONNECT_TIME = 2")
    address = until(lambda: (seen := brokered_address(desk, worker.fqdn)).count("#") == 5 and seen)
    contacts = re.search(r"CCBID=([^&>]*)", address)[1]
    singly = [address.replace(contacts, contact) for contact in contacts.split("%20")]
    assert len({contact.split("#")[1] for contact in contacts.split("%20")}) == 5

    for end in (cm.stop, cm.crash):
        end()
        cm.start()
        for one in singly:
            until(lambda one=one: desk.ping("READ", one))
    files = {path.name: path.stat().st_mode & 0o777 for path in (cm.dir / "spool").glob("*.ccb_reconnect")}
    assert files == {f"{cm.ip}-collector{n}.ccb_reconnect": 0o600 for n in range(5)}


def test_an_address_survives_the_swap_from_a_stock_broker_and_back(pool):
    cm, desk = pool.host("cm", "stock", "MASTER COLLECTOR"), pool.desk()
    until(desk.names, set())
    address = brokered_address(desk, hidden(pool.worker).fqdn)
    for kind in ("cm", "stock"):
        cm.stop()
        cm.kind = kind
        cm.start()
        until(lambda: desk.ping("READ", address))


def test_a_target_that_is_cut_off_is_dropped_and_a_quiet_one_is_kept(pool):
    cm, desk = pool.collector("CCB_HEARTBEAT_INTERVAL = 2"), pool.desk()
    until(desk.names, set())
    quiet, lost = (hidden(pool.worker, "CCB_ADDRESS = $(COLLECTOR_HOST)", name=name) for name in ("quiet", "lost"))
    until(lambda: statistic(desk, "CCBEndpointsConnected"), 2)
    cm.firewall(f"ip saddr {lost.ip} drop")
    until(lambda: statistic(desk, "CCBEndpointsConnected"), 1)
    stays(lambda: statistic(desk, "CCBEndpointsConnected"), 1, seconds=8)
    assert desk.ping("READ", brokered_address(desk, quiet.fqdn))


def test_the_negotiator_serves_a_hidden_schedd(pool):
    cm = pool.cm()
    until(cm.names, set())
    run_a_job(hidden(pool.schedd), pool.worker())
    assert statistic(cm, "CCBRequestsSucceeded") > 0


def test_a_job_runs_through_the_relay_when_schedd_and_worker_are_both_hidden(pool):
    if pool.software.stock != stock_prefix("current"):
        pytest.skip("only a schedd of HTCondor 25.12 or later asks for a relay")
    cm = pool.cm()
    until(cm.names, set())
    schedd, worker = hidden(pool.schedd), hidden(pool.worker)
    brokered_address(cm, "-schedd")
    run_a_job(schedd, worker)
    until(lambda: statistic(cm, "CCBStreamingActive"), 0)
    assert statistic(cm, "CCBStreamingBytes") > 3_000_000


def test_the_negotiator_needs_no_broker_within_its_private_network(pool):
    network = "PRIVATE_NETWORK_NAME = lab\n"
    cm = pool.cm(network)
    until(cm.names, set())
    schedd = pool.schedd(network + BROKERED)
    brokered_address(cm, "-schedd")
    run_a_job(schedd, pool.worker(network))
    assert statistic(cm, "CCBRequests") == 0


@pytest.mark.parametrize("broker", ["cm", "stock"])
def test_a_hidden_negotiator_is_reached_by_tools_and_keeps_its_address(pool, broker):
    cm, desk = pool.host("cm", broker, "MASTER COLLECTOR"), pool.desk()
    until(desk.names, set())
    # With these intervals, only the change of address makes it advertise again.
    hidden(pool.negotiator, BROKERED + "NEGOTIATOR_UPDATE_INTERVAL = 3600\nMASTER_UPDATE_INTERVAL = 3600")
    addresses = [brokered_address(desk, *query) for query in (["-negotiator"], ["-master", "negotiator.pool.example"])]
    desk.run("condor_userprio", "-setfactor", "alice@pool.example", "123")
    assert "123.00" in desk.run("condor_userprio", "-negotiator", "-allusers", "-all")
    cm.stop()
    cm.start()
    for address in addresses:
        until(lambda address=address: desk.ping("READ", address))


@pytest.mark.parametrize("broker", ["cm", "stock"])
def test_a_hidden_negotiator_reaches_a_hidden_schedd_through_the_relay(pool, broker):
    cm = pool.host("cm", broker, "MASTER COLLECTOR", stock="current")
    until(cm.names, set())
    hidden(pool.negotiator)
    run_a_job(hidden(pool.schedd), pool.worker())


def test_a_tool_that_cannot_be_called_back_falls_back_on_the_relay(pool):
    cm, desk = pool.collector(), pool.desk()
    until(desk.names, set())
    inner = hidden(pool.collector, f"CONDOR_HOST = inner.pool.example\nCCB_ADDRESS = {cm.address}", name="inner")
    address = brokered_address(inner, "-collector")
    assert inner.fqdn in desk.run(pool.dir / "eyrie", "status", "--pool", address)
    desk.refuse_inbound()
    assert inner.fqdn in desk.run(pool.dir / "eyrie", "status", "--pool", address)
    assert statistic(cm, "CCBStreamingSessions") > 0


def test_a_host_that_is_only_a_broker_carries_no_ads(pool):
    cm, broker = pool.cm("ENABLE_CCB_SERVER = false"), pool.collector("CONDOR_HOST = broker.pool.example", name="broker")
    until(broker.names, set())
    worker = hidden(pool.worker, f"CCB_ADDRESS = {cm.address} {broker.address}")
    run_a_job(pool.schedd(), worker)
    assert (statistic(cm, "CCBEndpointsConnected"), statistic(broker, "CCBEndpointsConnected")) == (0, 1)
    assert broker.names() == set()


def test_the_negotiator_carries_on_when_the_first_of_two_collectors_is_suspended(pool):
    both = f"COLLECTOR_HOST = cm.pool.example:{pool.port}, spare.pool.example:{pool.port}\n"
    first, spare = pool.collector(both), pool.collector(both, name="spare")
    # Stock daemons stall on a suspended collector, so these know only the spare.
    only_spare = f"COLLECTOR_HOST = {spare.address}"
    until(first.names, set())
    negotiator = pool.negotiator(both)
    until(lambda: first.names("-negotiator", "-pool", first.address), {negotiator.fqdn})
    first.signal("STOP")
    run_a_job(pool.schedd(only_spare), pool.worker(only_spare))
