"""The dashboard in a real browser, and the metrics before Prometheus's own checker."""

import os
import re
import shutil
import subprocess
import sys
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

EYRIE = os.environ["EYRIE"]
MARKUP = "<img src=x onerror=\"document.title='hacked'\"><b id=forged>"
ADVERTISE = """
import sys, classad2, htcondor2
name, text = sys.argv[1:]
ad = {"MyType": "Machine", "Name": name, "MyAddress": "<127.0.0.1:1>", "State": "Unclaimed", "Cpus": 9000, "ClaimId": "hush-hush"}
ad |= dict.fromkeys(["GLIDEIN_Site", "Activity", "RemoteUser", "Motto"], text)
htcondor2.Collector().advertise([classad2.ClassAd(ad)], "UPDATE_STARTD_AD")
"""

expect.set_options(timeout=60_000)


@dataclass
class Pool:
    url: str
    env: dict

    def advertise(self, name, text):
        subprocess.run([sys.executable, "-c", ADVERTISE, name, text], env=self.env, check=True)


def up(folder, state, local, *flags):
    state.mkdir(exist_ok=True)
    (state / "local.conf").write_text(local)
    with subprocess.Popen([EYRIE, "up", "--port", "0", "--dir", folder, *flags], stdout=subprocess.PIPE, text=True) as process:
        url = next(found[0] for line in process.stdout if (found := re.search(r"http://\S+", line)))
        yield Pool(url, {"CONDOR_CONFIG": str(state / "condor_config")})
        process.terminate()
        # The pipe closes only when the simulated pool has ended too.
        process.communicate(timeout=30)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    yield from up(folder, folder / "demo", "", "--demo")


@pytest.fixture
def closed(tmp_path):
    yield from up(tmp_path, tmp_path, 'EYRIE_HTTP_REQUIRE_TOKEN = true\nCOLLECTOR_REQUIREMENTS = !regexp("unwanted", Name)')


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    """It fails the test if a script does, or if anything is asked of another host."""
    page, faults = browser.new_page(viewport={"width": 1440, "height": 1000}), []
    page.on("pageerror", faults.append)
    page.on("console", lambda line: line.type == "error" and "status of 4" not in line.text and faults.append(line.text))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
    yield page
    page.close()
    assert faults == []


def card(page, title):
    return page.locator(".card").filter(has=page.locator("h2", has_text=re.compile(f"^{title}")))


def shoot(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)


def test_the_overview_is_live_and_says_that_it_is_simulated(page, demo):
    page.goto(demo.url)
    expect(page.locator("#notice")).to_contain_text("simulated")
    slots = page.locator(".tile strong").first
    expect(slots).to_have_text(re.compile(r"^1,\d{3}$"))
    expect(slots).not_to_have_text(slots.inner_text())
    expect(page.locator(".chart:has(polyline)")).to_have_count(6)
    expect(card(page, "Shares")).to_contain_text("physics")
    expect(card(page, "Submitters")).to_contain_text("biology.simulated5")
    expect(card(page, "Refusals")).to_contain_text("authentication")
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        shoot(page, scheme)
    assert len(backgrounds) == 2
    page.set_viewport_size({"width": 400, "height": 800})
    shoot(page, "narrow")
    assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_slots_are_searched_paged_and_opened(page, demo):
    page.goto(demo.url + "#slots")
    first = page.locator("tbody tr a").first
    expect(page.locator("tbody tr")).to_have_count(50)
    name = first.inner_text()
    page.get_by_text("Next page").click()
    expect(first).not_to_have_text(name)
    page.locator("[name=constraint]").fill("Cpus >")
    page.keyboard.press("Enter")
    expect(page.locator("main .error")).to_contain_text("constraint")
    page.goto(demo.url + "#slots?search=site07+unclaimed")
    expect(page.locator("tbody .badge").first).to_have_text("Unclaimed")
    assert set(page.locator("tbody td:nth-child(2)").all_inner_texts()) == {"Site07"}
    shoot(page, "slots")
    first.click()
    expect(page.locator("tr", has_text="EyrieSimulated")).to_contain_text("true")


def test_jobs_are_paged_filtered_opened_and_explained(page, demo):
    page.goto(demo.url + "#queue")
    page.get_by_role("link", name="simulated-schedd").click()
    first = page.locator("tbody tr a").first
    expect(page.locator("tbody tr")).to_have_count(50)
    expect(first).to_have_text("1.0")
    expect(page.locator(".tile", has_text="Idle")).to_contain_text(re.compile(r"\d{3}"))
    page.get_by_text("Next page").click()
    expect(first).not_to_have_text("1.0")
    page.locator("[name=status]").select_option("held")
    page.locator("[name=owner]").fill("biology.simulated5")
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.locator("tbody")).to_contain_text("run0.dat is missing")
    first.click()
    expect(page.locator("tr", has_text="JobBatchName")).to_contain_text("production")
    expect(page.locator("main")).to_contain_text("may hold secrets: Environment")
    assert "hush" not in page.content()
    shoot(page, "job")
    page.goto(demo.url + "#queue?schedd=simulated-schedd&constraint=ProcId<2 %26%26 (ClusterId<4 || ClusterId>1000)")
    expect(page.locator("tbody tr", has_text="running").first).to_contain_text(".compute.site")
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        shoot(page, f"queue-{scheme}")
    page.get_by_text("Why is it idle?").first.click()
    expect(page.locator(".verdict")).to_contain_text("Job 1.0")


def test_markup_in_a_job_stays_text(page, demo):
    def with_markup(route):
        answer = route.fetch().json()
        for job in answer.get("jobs", [answer]):
            job |= dict.fromkeys(["owner", "batch", "hold_reason"], MARKUP) | {"status": "held", "ad": {"Args": MARKUP}}
        route.fulfill(json=answer)

    page.route(re.compile(r"/api/v1/jobs?\?"), with_markup)
    for rest, places in (("&constraint=ClusterId==1 %26%26 ProcId==0", 3), ("&id=1.0", 1)):
        page.goto(demo.url + "#queue?schedd=simulated-schedd" + rest)
        expect(page.locator("td", has_text="<b id=forged>")).to_have_count(places)
        assert page.locator("main img, #forged").count() == 0


def test_the_why_views_give_their_reasons(page, demo):
    page.goto(demo.url + "#jobs")
    expect(card(page, "Why are cores idle")).to_contain_text("cores are idle, and")
    page.locator("[name=id]").fill("1.0")
    page.keyboard.press("Enter")
    expect(page.locator(".verdict")).to_contain_text("Job 1.0")
    expect(card(page, "Why is a job")).to_contain_text("RequestMemory")
    shoot(page, "jobs")
    page.get_by_role("link", name="Why missing?").click()
    refusal = page.locator("tr", has_text="no token")
    expect(refusal).to_contain_text("authentication")
    shoot(page, "workers")
    refusal.locator("a").click()
    expect(page.locator("main")).to_contain_text("lists 0 of its slots")


def test_a_token_opens_it_and_markup_in_an_ad_stays_text(page, closed):
    closed.advertise(MARKUP, MARKUP)
    closed.advertise("unwanted" + MARKUP, MARKUP)
    page.goto(closed.url)
    token = subprocess.check_output([EYRIE, "token", "create", "ann", "--scope", "READ"], env=closed.env, text=True)
    page.locator("[name=token]").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.locator("#refusal")).to_contain_text("may not read")
    page.locator("[name=token]").fill(token)
    page.keyboard.press("Enter")

    def shows_it_as_text(part):
        expect(part).to_contain_text(MARKUP)
        assert page.locator("main img, #forged").count() == 0 and "hacked" not in page.title() and "hush" not in page.content()

    for title in ("Sites", "Slots by site", "Refusals"):
        shows_it_as_text(card(page, title))
    for tab in ("Why idle?", "Why missing?", "Slots"):
        page.get_by_role("link", name=tab, exact=True).click()
        expect(page.locator("[aria-current]")).to_have_text(tab)
        shows_it_as_text(page.locator("main tbody").first)
    page.locator("tbody a", has_text=MARKUP).click()
    shows_it_as_text(page.locator("h2").last)
    expect(page.locator("tr", has_text="Motto")).to_contain_text("<b id=forged>")


def test_promtool_accepts_the_metrics(page, demo):
    demo.advertise("odd", 'quote " and \\ and é')
    page.goto(demo.url + "#slots?search=odd+quote")
    expect(page.locator("tbody tr")).to_have_count(1)
    for _ in range(60):
        metrics = urllib.request.urlopen(demo.url + "metrics").read()
        if b"quote" in metrics and b"eyrie_group_quota{" in metrics:
            break
        page.wait_for_timeout(500)
    assert b"quote" in metrics and b"\neyrie_cycle_duration_seconds " in metrics
    subprocess.run(["promtool", "check", "metrics"], input=metrics, check=True)
