"""`eyrie submit -- COMMAND` on a worker that cannot see the user's files. It gives what her shell would, or says why not."""

import pytest
from machines import Desk

pytestmark = pytest.mark.beyond


@pytest.fixture(scope="module")
def desk(module_pool):
    made = Desk(module_pool)
    yield made
    made.close()


def texts(folder):
    return [path.read_text() for path in folder.rglob("*") if path.is_file()]


def test_a_file_that_it_makes_comes_back(desk):
    done = desk.shell("eyrie submit --wait -- sh -c 'echo 42 >result'")
    assert (done.dir / "result").read_text() == "42\n"


def test_a_folder_that_it_makes_comes_back(desk):
    done = desk.shell("eyrie submit --wait --count 4 -- sh -c 'mkdir -p results; echo $(Process) >results/r$(Process)'")
    assert sorted(texts(done.dir / "results")) == ["0\n", "1\n", "2\n", "3\n"]


def test_a_file_that_its_words_name_is_sent(desk):
    done = desk.shell("mkdir in; echo A >in/data; echo 'cat \"$1\"' >script; eyrie submit --wait -- sh script in/data")
    assert done.stdout == "A\n", done.stderr


def test_transferred_files_keep_their_paths(desk):
    done = desk.shell("mkdir a b; echo A >a/x; echo B >b/x; "
                      "eyrie submit --wait --transfer a/x --transfer b/x -- sh -c 'cat a/x b/x'")
    assert done.stdout == "A\nB\n", done.stderr


def test_a_file_that_it_never_saw_is_not_destroyed(desk):
    done = desk.shell("echo old rows >all.csv; eyrie submit --wait -- sh -c 'echo new row >>all.csv'")
    kept = "".join(texts(done.dir))
    assert "old rows" in (done.dir / "all.csv").read_text() and "new row" in kept


def test_jobs_that_write_one_name_lose_nothing(desk):
    done = desk.shell("eyrie submit --wait --count 4 -- sh -c 'echo row $(Process) >result'")
    assert {f"row {n}\n" for n in range(4)} <= set(texts(done.dir))


def test_an_exported_variable_reaches_it(desk):
    done = desk.shell("export ALPHA=0.9; eyrie submit --wait -- printenv ALPHA")
    assert done.stdout == "0.9\n", done.stderr


def test_an_exported_secret_stays_at_home(desk):
    done = desk.shell("export AWS_SECRET_ACCESS_KEY=hunter2; eyrie submit --wait -- sh -c 'env; cat .job.ad; echo ran'")
    assert "ran" in done.stdout and "hunter2" not in done.stdout


def test_redirected_input_is_not_read_as_empty(desk):
    done = desk.shell("seq 3 >n; eyrie submit --wait -- wc -l <n")
    assert done.stdout.strip() == "3" or (done.returncode and "input" in done.stderr), done.stdout
