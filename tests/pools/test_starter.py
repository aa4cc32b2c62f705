"""What a job finds on Eyrie's startd, what it may do there, and what it leaves. The schedd is stock's."""

import ctypes
import os
import signal
import subprocess
import sys

import pytest

from pool import stays, until

pytestmark = pytest.mark.jobs

SERVER = """
import http.server, pathlib, ssl
class Files(http.server.SimpleHTTPRequestHandler):
    def do_PUT(self):
        pathlib.Path(self.path[1:]).write_bytes(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(201)
        self.end_headers()
server = http.server.ThreadingHTTPServer(("", 8000), Files)
if pathlib.Path("key.pem").exists():
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("cert.pem", "key.pem")
    server.socket = tls.wrap_socket(server.socket, server_side=True)
server.serve_forever()
"""
# It keeps its memory, since without a cgroup a peak between two measurements is not seen.
GREEDY = """perl -e '$kept = "x"; $kept x= 300_000_000; sleep 600'; sleep 600"""
# The processes that a shadow forks for transfers end late, as they may on a busy host.
LINGER = """
#include <sys/syscall.h>
#include <unistd.h>
static pid_t shadow;
__attribute__((constructor)) static void note(void) { shadow = getpid(); }
void _exit(int status) { if (getpid() != shadow) sleep(2); for (;;) syscall(SYS_exit_group, status); }
"""


@pytest.fixture(scope="module")
def schedd(module_pool):
    module_pool.cm()
    config = "MachineMaxVacateTime = 3\nMOUNT_UNDER_SCRATCH = /tmp\nFILETRANSFER_PLUGINS = $(LIBEXEC)/data_plugin"
    module_pool.own_worker(config, cpus=8, partitionable=True)
    return module_pool.schedd()


def worker_of(job):
    return next(host for host in job.host.pool.hosts if host.name == "worker")


def hold(job):
    [event] = until(lambda: job.events("JOB_HELD"))
    return event["HoldReasonCode"], event["HoldReasonSubCode"], event["HoldReason"]


def assert_nothing_is_left(job):
    worker = worker_of(job)
    until(lambda: (list((worker.dir / "execute").iterdir()), worker.pid_of("sleep")), ([], None), timeout=10)


def test_the_older_syntaxes_the_two_ads_and_usage(schedd):
    job = schedd.submit("arguments = a  'b c'\nenvironment = ONE=1 1;TWO=2", """
        printf '[%s]' "$@" "$ONE" "$TWO" "$OMP_NUM_THREADS"
        grep -h '^Owner =\\|^Memory =' "$_CONDOR_JOB_AD" "$_CONDOR_MACHINE_AD"
        head -c 3000000 /dev/zero >made; timeout 1 sh -c 'while :; do :; done'; sleep 2""")
    assert job.finish() == [0]
    assert job.output() == """[a]['b][c'][1 1][2][1]Owner = "alice"\nMemory = 128\n"""
    assert sorted(path.name for path in job.dir.iterdir()) == ["err.0", "events.log", "job.sh", "job.sub", "made", "out.0"]
    usage = "RemoteUserCpu + RemoteSysCpu > 0", "DiskUsage > 2900", "ResidentSetSize > 0"
    until(lambda: job.field(*usage, tool="condor_history"), "true true true")


def test_a_program_that_cannot_start_holds_its_job(schedd):
    code, subcode, reason = hold(schedd.submit("executable = /no/such\ntransfer_executable = false"))
    assert (code, subcode) == (6, 2) and "/no/such" in reason


def test_processes_that_escape_their_group_and_files_in_tmp_go_with_the_job(schedd):
    job = schedd.submit(script="""
        (setsid env -i sh -c 'trap "" TERM HUP; sleep 601 & sleep 602 &' &)
        mkdir -p closed/in; touch /tmp/litter /dev/shm/eyrie-litter closed/in/file; chmod 0 closed/in closed
        sleep 2; grep -las '^sleep.60[12]' /proc/*/cmdline | wc -l""")
    assert job.finish() == [0] and job.output() == "2\n"
    assert_nothing_is_left(job)
    assert not (worker_of(job).dir / "tmp/litter").exists() and not os.path.exists("/dev/shm/eyrie-litter")


def test_a_process_that_makes_itself_the_jobs_sibling_goes_too(schedd):
    clone = {"x86_64": 56, "aarch64": 220}[os.uname().machine]
    job = schedd.submit(script=f"""perl -e 'syscall({clone}, 0x8011, 0, 0, 0, 0) == 0 and exec "sleep", 606'; echo $?; sleep 3""")
    until(lambda: worker_of(job).pid_of("sleep 606"))
    assert job.finish() == [0]
    assert_nothing_is_left(job)


def test_a_job_cannot_steer_the_mounts_of_its_own_plugin(schedd):
    job = schedd.submit('transfer_plugins = mine = plugin.sh\ntransfer_output_remaps = "x = mine://host/x"',
                        "touch x; mv .private/tmp moved; ln -s /root .private/tmp", files={"plugin.sh": "#!/bin/sh\n"})
    assert "Failed to confine" in hold(job)[2]


def test_a_job_whose_folder_is_in_tmp_keeps_only_that_folder_and_only_if_it_is_its_own(schedd):
    worker = next(host for host in schedd.pool.hosts if host.name == "worker")
    worker.run("sh", "-ec", "mkdir /tmp/hers /tmp/roots; touch /tmp/hers/in; chown alice /tmp/hers")
    shared = 'should_transfer_files = NO\nrequirements = FileSystemDomain =!= ""\nremote_initialdir = /tmp/'
    own, other = (schedd.submit(shared + name, "ls . ..") for name in ("hers", "roots"))
    assert own.finish() == [0] and own.output().split() == [".:", "in", "..:", "hers"]
    code, _, reason = hold(other)
    assert code == 14 and "MOUNT_UNDER_SCRATCH" in reason


def test_a_job_that_ignores_its_signal_is_killed_and_one_that_heeds_it_saves_its_work(schedd):
    deaf = schedd.submit(script="trap '' TERM; sleep 603")
    heedful = schedd.submit("kill_sig = SIGUSR1\nwhen_to_transfer_output = ON_EXIT_OR_EVICT",
                            "cat saved && exit; trap 'echo kept >saved; exit 1' USR1; sleep 604 & wait")
    until(lambda: worker_of(deaf).pid_of("sleep 603") and worker_of(deaf).pid_of("sleep 604"))
    schedd.run("condor_vacate_job", heedful.id, user="alice")
    schedd.run("condor_rm", deaf.id, user="alice")
    stays(lambda: bool(worker_of(deaf).pid_of("sleep 603")), True, seconds=1)
    assert heedful.finish() == [0] and (heedful.dir / "saved").read_text() == "kept\n"
    assert_nothing_is_left(deaf)


def test_a_link_as_output_gives_only_what_the_job_could_read(schedd):
    key = schedd.pool.dir / "worker/password_file"
    honest = schedd.submit(script=f"mkdir d; echo mine >d/file; ln -s $PWD/d/file link; ! grep -q . {key} /proc/$PPID/environ")
    assert honest.finish() == [0] and (honest.dir / "link").read_text() == "mine\n" and not (honest.dir / "link").is_symlink()
    for script in (f"ln -s {key} loot", f"ln -sf {key} _condor_stdout"):
        thief = schedd.submit(script=script)
        assert thief.finish() == [0]
        assert all(path.read_bytes() != key.read_bytes() for path in thief.dir.iterdir())
    assert_nothing_is_left(honest)


def test_a_job_over_its_memory_is_held(schedd):
    job = schedd.submit(script=GREEDY)
    code, subcode, reason = hold(job)
    assert (code, subcode) == (34, 102) and "request_memory" in reason
    assert_nothing_is_left(job)


def test_an_https_server_must_show_a_certificate_that_the_job_trusts(schedd):
    site = schedd.pool.desk(name="secure")
    site.write("page", "in private")
    site.run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={site.fqdn}",
             "-addext", f"subjectAltName=DNS:{site.fqdn}", "-keyout", site.dir / "key.pem", "-out", site.dir / "cert.pem")
    site.start([sys.executable, "-c", f"import os; os.chdir('{site.dir}')\n{SERVER}"])
    wish = f"transfer_input_files = https://{site.fqdn}:8000/page"
    job = schedd.submit(f"{wish}\nenvironment = SSL_CERT_FILE={site.dir}/cert.pem", "cat page")
    assert job.finish() == [0] and job.output() == "in private"
    code, _, reason = hold(schedd.submit(wish))
    assert code == 13 and "certificate" in reason


def test_urls_go_through_the_own_plugin_a_stock_one_or_the_jobs(schedd):
    site = schedd.pool.desk(name="site")
    site.write("page", "from afar ")
    site.start([sys.executable, "-c", f"import os; os.chdir('{site.dir}')\n{SERVER}"])
    url = f"http://{site.fqdn}:8000"
    plugin = """#!/bin/sh\nprintf ' and mine' >"$(sed 's/.*LocalFileName = "\\(.*\\)".*/\\1/' "$2")"\n"""
    plugin += """echo '[ TransferSuccess = true ]' >"$4"\n"""
    job = schedd.submit(f"""
        transfer_input_files = {url}/page, mine://host/own
        transfer_plugins = mine = plugin.sh
        transfer_output_remaps = "result = {url}/stored"
    """, "cat page own | tee result", files={"plugin.sh": plugin})
    assert job.finish() == [0] and job.output() == (site.dir / "stored").read_text() == "from afar  and mine"
    code, _, reason = hold(schedd.submit(f"transfer_input_files = {url}/missing?secret"))
    assert code == 13 and "404" in reason and "secret" not in reason

    stock = schedd.pool.own_worker("START = TARGET.ViaCurl =?= true", name="curl")
    until(lambda: "ftp" in schedd.ads(stock.fqdn)[0]["HasFileTransferPluginMethods"] if schedd.ads(stock.fqdn) else False)
    by_curl = f'+ViaCurl = true\nrequirements = Machine == "{stock.fqdn}"\ntransfer_input_files = {url}'
    job = schedd.submit(f"{by_curl}/page\noutput_destination = {url}", "cat page >copy")
    assert job.finish() == [0] and (site.dir / "copy").read_text() == "from afar "
    code, _, reason = hold(schedd.submit(f"{by_curl}/missing"))
    assert code == 13 and "404" in reason


@pytest.mark.parametrize("description", ["", "executable = /bin/true\ntransfer_executable = false"], ids=["an input", "none"])
def test_a_short_job_runs_once_though_its_shadow_is_slow_to_finish_with_the_inputs(pool, description):
    schedd = pool.schedd(start=False)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", schedd.dir / "linger.so", schedd.write("linger.c", LINGER)], check=True)
    shadow = f'#!/bin/sh\nLD_PRELOAD={schedd.dir}/linger.so exec {schedd.stock}/sbin/condor_shadow "$@"\n'
    schedd.configure(f"SHADOW = {schedd.write('shadow', shadow, 0o755)}")
    pool.cm(), pool.own_worker()
    job = schedd.start().submit(description, "true")
    assert job.finish() == [0]
    assert (job.events("SHADOW_EXCEPTION"), job.starts()) == ([], ["worker"])


def test_a_job_that_fills_the_disk_is_held_and_the_next_one_runs(pool):
    pool.cm()
    worker, schedd = pool.own_worker(start=False), pool.schedd()
    worker.run("mount", "-t", "tmpfs", "-o", "size=20m,mode=755", "tmpfs", worker.dir / "execute")
    worker.start()
    code, subcode, reason = hold(schedd.submit(script="cat /dev/zero >big; sleep 600"))
    assert (code, subcode) == (34, 104) and "request_disk" in reason
    assert schedd.submit(script="head -c 500000 /dev/zero >small").finish() == [0]


def test_a_job_that_keeps_using_more_cores_than_it_has_is_held(pool):
    pool.cm()
    pool.own_worker("EYRIE_CPU_OVERRUN_TIME = 2\nEYRIE_CPU_OVERRUN_FACTOR = 0.01", cpus=2)
    schedd = pool.schedd()
    modest, busy = schedd.submit(), schedd.submit(script="while :; do :; done")
    code, _, reason = hold(busy)
    assert code == 34 and "request_cpus" in reason and modest.running() == 1


def test_in_a_cgroup_the_kernel_keeps_a_job_to_its_memory(pool):
    cm = pool.cm()
    worker = pool.own_worker("BASE_CGROUP = eyrie-test", partitionable=True)
    if not until(cm.ads)[0]["EyrieHasCgroups"]:
        pytest.skip("this machine gives the startd no cgroups")
    schedd = pool.schedd()
    member = schedd.submit(script="cat /proc/self/cgroup")
    assert member.finish() == [0] and "/eyrie-test/eyrie_" in member.output()
    brief = schedd.submit(script="""perl -e '$kept = "x"; $kept x= 60_000_000'""")
    writer = schedd.submit("request_disk = 100MB", "head -c 80M /dev/zero >big; rm big")
    greedy = schedd.submit(script=GREEDY)
    code, subcode, reason = hold(greedy)
    assert (code, subcode) == (34, 102) and "has run out of memory" in reason
    until(lambda: greedy.field("MemoryUsage >= RequestMemory"), "true")
    until(lambda: [job.field("MemoryUsage > 40", tool="condor_history") for job in (brief, writer)], ["true", "false"])
    worker.stop()


def test_a_strangers_job_runs_as_the_slots_user_and_never_as_root(pool):
    pool.cm()
    pool.own_worker("UID_DOMAIN = elsewhere\nSLOT1_USER = bob\nSLOT2_USER = root", cpus=2)
    schedd = pool.schedd()
    job, doomed = schedd.submit("requirements = SlotID == 1", "id -un"), schedd.submit("requirements = SlotID == 2", "id -un")
    assert job.finish() == [0] and job.output() == "bob\n"
    until(lambda: "NOBODY_SLOT_USER" in (doomed.dir / "events.log").read_text())
    assert doomed.starts() == []


def test_jobs_that_share_nobody_are_kept_apart_and_those_of_a_slots_own_user_are_not(pool):
    pool.cm()
    worker, schedd = pool.own_worker(cpus=4, start=False), pool.schedd()
    wrapper = worker.write("execute/wrapper", '#!/bin/sh\nWRAPPED=wrapped exec "$@"\n', 0o755)
    worker.configure(f"UID_DOMAIN = elsewhere\nSLOT3_USER = bob\nSLOT4_USER = bob\nUSER_JOB_WRAPPER = {wrapper}")
    worker.run("install", "-m", "4755", "/usr/bin/id", worker.dir / "setuid-id")
    worker.start()

    def look_at_neighbour(slot):
        schedd.submit(f"requirements = SlotID == {slot}", f"echo private >note; echo $$ >p; mv p pid{slot}; exec sleep 600 3<note")
        [found] = until(lambda: list(worker.dir.glob(f"execute/*/pid{slot}")))
        folder, pid = found.parent, found.read_text().strip()
        job = schedd.submit(f"requirements = SlotID == {slot + 1}", f"""
            try() {{ name=$1; shift; "$@" >/dev/null && echo $name; }}
            id -un; echo $WRAPPED; {worker.dir}/setuid-id -un
            try mounts unshare -rm mount -t tmpfs tmpfs /mnt
            sleep 600 & try own-child sh -c "ls /proc/$!/cwd/ && kill $!"
            try read cat {folder}/note; try write touch {folder}/new
            try cwd cat /proc/{pid}/cwd/note; try root cat /proc/{pid}/root{folder}/note
            try fd cat /proc/{pid}/fd/3; try environ cat /proc/{pid}/environ; try signal kill -0 {pid}
            ln -s {folder}/note link""", user="bob")
        assert job.finish() == [0]
        return job.output().split() + ["link"] * (job.dir / "link").exists()

    unconfined, by_process = ["wrapped", "root", "mounts", "own-child"], ["cwd", "root", "fd", "environ", "signal"]
    assert look_at_neighbour(3) == ["bob", *unconfined, "read", "write", *by_process, "link"]
    has_scopes = ctypes.CDLL(None).syscall(444, None, ctypes.c_size_t(0), 1) >= 6  # Landlock's version
    assert look_at_neighbour(1) == ["nobody", *unconfined, *([] if has_scopes else by_process)]


def test_nobodys_job_has_plugins_and_an_execute_in_tmp_but_no_stream_or_folder_of_another_job(pool):
    pool.cm()
    worker, schedd = pool.own_worker("UID_DOMAIN = elsewhere\nEXECUTE = /tmp/execute", cpus=2, start=False), pool.schedd()
    worker.run("mkdir", "-m", "755", "/tmp/execute")
    worker.start()
    site = pool.desk(name="site")
    site.write("page", "from afar")
    site.start([sys.executable, "-c", f"import os; os.chdir('{site.dir}')\n{SERVER}"])
    schedd.submit(script="echo private >note; exec sleep 600")
    [note] = until(lambda: list(worker.dir.glob("tmp/execute/*/note")))
    folder = f"/tmp/execute/{note.parent.name}"
    job = schedd.submit(f"transfer_input_files = http://{site.fqdn}:8000/page", "cat page; ls .. | wc -l")
    assert job.finish() == [0] and job.output() == "from afar1\n"
    shared = 'should_transfer_files = NO\nrequirements = FileSystemDomain =!= ""\noutput = /dev/null\nerror = /dev/null\n'
    assert hold(schedd.submit(f"{shared}remote_initialdir = {folder}", "true"))[0] == 14
    code, subcode, reason = hold(schedd.submit(f"{shared}input = {folder}/note", "true", flags=["-disable"]))
    assert (code, subcode) == (8, 2) and "note" in reason


def test_on_a_shared_file_system_a_job_runs_where_it_was_submitted(pool):
    pool.cm()
    pool.own_worker("FILESYSTEM_DOMAIN = pool.example")
    job = pool.schedd("FILESYSTEM_DOMAIN = pool.example").submit("should_transfer_files = IF_NEEDED\ninput = in", "cat; pwd",
                                                                 files={"in": "typed "})
    assert job.finish() == [0] and job.output() == f"typed {job.dir}\n"


def test_what_a_crashed_startd_left_is_cleared_by_the_next(pool):
    pool.cm()
    worker = pool.own_worker("MASTER_BACKOFF_CONSTANT = 1")
    job = pool.schedd().submit("periodic_remove = NumJobStarts > 0 && JobStatus == 1", "setsid sleep 605 & wait")
    until(lambda: worker.pid_of("sleep"))
    first, [folder] = worker.pid_of("sleep"), filter(os.path.isdir, (worker.dir / "execute").iterdir())
    job.host.crash()
    os.kill(worker.pid_of("eyrie startd"), signal.SIGKILL)
    until(lambda: (first in worker.processes().values(), list(folder.parent.glob(f"{folder.name}*"))), (False, []))
