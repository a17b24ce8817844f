"""`ddpjob ui FOLDER` in a real browser, in front of real runs."""

import contextlib
import gzip
import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tarfile
import urllib.error
import urllib.parse
import urllib.request
import uuid

import psutil
import pytest
from playwright.sync_api import expect

import ddpjob
from support.local import DDPJOB, write_script
from support.page import chromium, click, drawn, go_to, opened, serving
from support.trainee import SCRIPTS
from support.waiting import wait_for

HOSTILE = "<img src=x onerror=alert(1)>&amp;"
HAS_RED = """canvas => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.some(
    (red, at, all) => at % 4 == 0 && red > 180 && all[at + 1] < 80 && all[at + 3] > 100)"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, tmp_path):
    """Of this test's folder. Runs that the page starts end with the test."""
    mark = uuid.uuid4().hex
    with serving(tmp_path, env={**os.environ, "TEST_PAGE_MARK": mark}) as url, opened(browser, url) as page:
        yield page
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get("TEST_PAGE_MARK") == mark:
            with contextlib.suppress(psutil.Error):
                process.kill()


def phase(page):
    return page.locator("h1 .phase")


def fits(page, width):
    page.set_viewport_size({"width": width, "height": 700})
    return wait_for(lambda: page.evaluate("document.documentElement.scrollWidth") == width, "the page to fit")


def stored_run(folder, rows, **status):
    folder.mkdir()
    attempts = [{"attempt": 1, "nodes": 1, "startTime": "2026-03-01T09:00:00Z", "endTime": "2026-03-01T09:01:00Z"}]
    (folder / "status.json").write_text(
        json.dumps({"phase": "Succeeded", "attempt": 1, "attempts": attempts, **status})
    )
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def test_a_job_is_watched_through_a_fault_looked_into_and_steered_with_no_reload(page, start, tmp_path):
    expect(page.get_by_text("There is no job here yet")).to_be_visible()
    run = start("--nodes", 2, SCRIPTS / "inspected.py", "--steps", 10**5)
    expect(page.get_by_role("row", name="out")).to_contain_text(
        re.compile(r"Running.* of 100,000\s.* left\s+Exact", re.S)
    )
    page.get_by_role("link", name="out").click()
    assert page.url.endswith("/jobs/out")
    reached = drawn(page, "loss")[0][-1]
    wait_for(lambda: drawn(page, "loss")[0][-1] > reached, "a longer curve", interval=0.3)

    page.evaluate("window.isTheSamePage = true")
    os.kill(run.worker(1), signal.SIGKILL)
    expect(page.locator("main section").first).to_contain_text("rank 1 was killed by SIGKILL")
    expect(page.locator(".ranks .failed")).to_have_text("rank 1 failed in attempt 1")
    expect(page.get_by_role("img", name=re.compile(r"loss by step, rank 1 was killed.* at step \d+"))).to_be_visible()
    wait_for(lambda: page.locator("figure canvas").evaluate(HAS_RED), "the fault's line", interval=0.3)
    expect(page.locator("#attempts tr")).to_have_count(3)
    expect(page.locator("#goodput")).to_contain_text("recovery")
    (run.output / "slow-work-0").touch()
    expect(page.locator(".ranks .slow")).to_have_text(re.compile(r"rank 0 \d+% slower"))
    (run.output / "slow-work-0").rename(run.output / "slow-data-1")
    click(page, "Save now")
    expect(page.get_by_role("status")).to_have_text(re.compile(r"Step \d+ is saved"))
    assert page.evaluate("window.isTheSamePage")

    go_to(page, "Profile")
    page.get_by_label("Steps").fill("2")
    click(page, "Profile")
    expect(page.locator("#result")).to_contain_text("the data loader is slow on rank 1")
    with page.expect_download() as trace:
        page.get_by_role("link", name="rank-1.json.gz").click()
    assert json.loads(gzip.decompress(trace.value.path().read_bytes()))["traceEvents"]
    (run.output / "slow-data-1").unlink()
    go_to(page, "Stacks")
    os.kill(pid := run.worker(0), signal.SIGSTOP)
    click(page, "Take stacks")
    expect(page.locator(".stack.odd")).to_contain_text("rank 0: stopped by a signal")
    os.kill(pid, signal.SIGCONT)
    go_to(page, "Manifest")
    expect(page.locator("pre")).to_contain_text("nodes: 2")

    go_to(page, "Events")
    page.get_by_role("button", name="Scale…").click()
    page.get_by_label("Nodes").fill("1")
    page.keyboard.press("Enter")
    expect(page.locator("table")).to_contain_text(
        re.compile(r"attempt 3 runs on 1 of 1.*Resizing.*WorkerCrashed", re.S)
    )
    run.trains(after_attempt=2, workers=1)
    click(page, "Suspend")
    expect(phase(page)).to_have_text("Suspended")
    go_to(page, "Checkpoints")
    newest = os.path.relpath(run.status["lastCheckpoint"]["path"], run.output)
    with page.expect_download() as archive:
        page.get_by_role("button", name=f"Download {newest}").click()
    with tarfile.open(archive.value.path()) as members:
        members.extractall(tmp_path / "unpacked")
    got, expected = (
        ddpjob.load_weights(next((tmp_path / "unpacked").iterdir())),
        ddpjob.load_weights(run.output / newest),
    )
    assert got.keys() == expected.keys() and all(got[name].equal(expected[name]) for name in got)
    click(page, "Resume")
    run.trains(after_attempt=3)
    go_to(page, "Overview")
    expect(page.get_by_role("img", name=re.compile(r"Resizing at step \d+, Suspending at step"))).to_be_visible()

    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.get_by_role("button", name="Delete…").click()
    click(page, "Cancel")
    run.trains(after_attempt=3)
    assert not any(url.endswith("/delete") for url in requested)
    click(page, "Delete…")
    expect(page.get_by_text("There is no job here yet")).to_be_visible()
    assert run.ends(143)["lastCheckpoint"]["step"] == run.steps()[-1].step


def test_a_failed_run_shows_its_words_as_text_is_retried_and_its_log_is_followed(page, start, tmp_path):
    script = f"""
        import os, time
        rank = os.environ["RANK"]
        print("\\x1b[31mhello from", rank, {HOSTILE!r})
        if not os.path.exists("mended"):
            time.sleep(1 if rank == "1" else 100)
            raise ValueError({HOSTILE!r})
        while not os.path.exists("more"):
            time.sleep(0.1)
        print("MORE from", rank)
        time.sleep(1000)
    """
    name = f"{HOSTILE} 100% #?{{1}}"
    start("--workers-per-node=2", "--max-restarts=0", write_script(tmp_path, script), output=name).fails()
    expect(page.locator(".why")).to_contain_text(f"rank 1: ValueError: {HOSTILE}")
    page.get_by_role("link", name=name).click()
    expect(page.locator("#last-fault pre")).to_contain_text(re.compile(f"Traceback.*{re.escape(HOSTILE)}", re.S))
    expect(page.get_by_text("No value has been reported")).to_be_visible()
    go_to(page, "Stacks")
    click(page, "Take stacks")
    expect(page.get_by_role("status")).to_contain_text("has no workers just now, since it is Failed")
    go_to(page, "Checkpoints")
    expect(page.get_by_text("no checkpoint yet")).to_be_visible()

    (tmp_path / "mended").touch()
    click(page, "Retry…")
    expect(phase(page)).to_have_text("Running")
    page.get_by_role("link", name="rank 1", exact=True).click()
    lines = page.get_by_role("log").locator("div")
    expect(lines).to_have_text([f"#1 rank 1hello from 1 {HOSTILE}"])
    (tmp_path / "more").touch()
    expect(lines).to_have_text([re.compile("hello from 1"), re.compile("MORE from 1")])
    page.get_by_label("Rank").fill("")
    page.get_by_label("Search").fill("more FROM 0")
    expect(lines).to_have_text([re.compile("MORE from 0")])
    page.reload()
    expect(lines).to_have_text([re.compile("MORE from 0")])
    page.get_by_label("Search").fill("")
    page.get_by_label("Attempt").select_option("1")
    expect(lines).to_have_count(4)
    assert page.locator("main img").count() == 0

    record = json.loads((tmp_path / name / ".job.json").read_text())
    with socket.socket(socket.AF_UNIX) as own:
        own.connect(f"{record['sockets']}/run")
        pid = int.from_bytes(own.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4), "little")
    os.kill(pid, signal.SIGKILL)
    expect(page.locator(".state")).to_contain_text("RunGone")
    click(page, "Resume…")
    expect(phase(page)).to_have_text("Running")


def test_runs_are_filtered_and_compared_by_keyboard_with_gaps_and_fit_a_narrow_dark_window(page, tmp_path):
    values = [3, 2, "nan", "inf", 1]
    stored_run(tmp_path / "a", [{"step": step, "loss": value, HOSTILE: 1} for step, value in enumerate(values)])
    stored_run(tmp_path / "b", [{"step": 1, "loss": 7}, {"step": 9, "loss": 5}], protection="Exact")
    stored_run(tmp_path / "c", [], phase="Failed", reason="CrashLoop", message="out of luck")
    for index, text in enumerate(["[", "[]", '{"startTime": null}', '{"status": 1}']):
        write_script(tmp_path, text, f"damaged-{index}/status.json")
    names = page.locator("td.job a")
    expect(names).to_have_count(3)
    page.get_by_label("Search").fill("LUCK")
    expect(names).to_have_text(["c"])
    page.get_by_label("Phase").select_option("Succeeded")
    expect(page.get_by_text("No job matches")).to_be_visible()
    page.get_by_label("Search").fill("")
    page.get_by_label("Protection").select_option("Exact")
    expect(page).to_have_url(re.compile("protection=Exact"))
    page.reload()
    expect(names).to_have_text(["b"])
    page.get_by_label("Protection").select_option("")
    stored_run(tmp_path / "newest", [], startTime="2100-01-01T00:00:00Z")
    expect(names).to_have_count(3)
    page.get_by_label("Compare a").focus()
    shutil.rmtree(tmp_path / "newest")
    expect(names).to_have_count(2)
    page.keyboard.press("Space")
    page.get_by_label("Protection").select_option("Exact")
    expect(names).to_have_text(["b"])
    assert fits(page, 360) and fits(page, 1280)
    page.get_by_label("Compare b").press("Space")
    page.get_by_role("button", name="Compare").press("Enter")
    steps, *lines = drawn(page, "loss")
    curves = [{step: value for step, value in zip(steps, line, strict=True) if value is not None} for line in lines]
    assert sorted(curves, key=len) == [{1: 7, 9: 5}, {0: 3, 1: 2, 4: 1}]

    page.get_by_role("link", name="a", exact=True).click()
    expect(page.locator("h1")).to_contain_text("Succeeded")
    assert drawn(page, "loss")[:2] == [[0, 1, 2, 3, 4], [3, 2, None, None, 1]]
    assert drawn(page, HOSTILE)[1] == [1] * 5
    expect(page.get_by_text("2 not finite")).to_be_visible()
    (tmp_path / "a/metrics.jsonl").write_text('{"step": 0, "loss": 8}\n')
    wait_for(lambda: drawn(page, "loss")[:2] == [[0], [8]], "the curve to be rolled back", interval=0.3)

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    assert fits(page, 360)
    extremes = {
        "tiny": [1e-300, -1e-40],
        "huge": [1.7e308, -1.7e308],
        "falls": [1, 1e-25, 1e-40],
        "flat": [1, 1 + 1e-15],
    }
    rows = ({"step": step, name: value} for name, values in extremes.items() for step, value in enumerate(values))
    (tmp_path / "a/metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert [drawn(page, name)[0] for name in extremes] == [list(range(len(each))) for each in extremes.values()]

    shutil.move(tmp_path / "a", tmp_path / "away")
    expect(page.get_by_role("alert")).to_contain_text("There is no run 'a'")
    shutil.move(tmp_path / "away", tmp_path / "a")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_request_without_the_token_or_from_another_host_or_origin_is_refused(tmp_path):
    stored_run(tmp_path / "a", [])
    with serving(tmp_path / "a") as url:
        address, token = urllib.parse.urlsplit(url), url.rpartition("=")[2]

        def answer(path, method="GET", **headers):
            with contextlib.closing(http.client.HTTPConnection(address.netloc)) as connection:
                connection.request(
                    method, path, headers={name.replace("_", "-"): text for name, text in headers.items()}
                )
                return connection.getresponse()

        cookie = answer(f"/?token={token}").getheader("Set-Cookie").partition(";")[0]
        data = [("/api/views/", "GET"), ("/api/jobs/a/curves", "GET"), ("/api/jobs/a/delete", "POST")]
        for request in [("/", "GET"), ("/static/page.js", "GET"), *data]:
            assert answer(*request).status == answer(*request, X_Token="wrong").status == 401
            for foreign in (
                {"Host": f"other.test:{address.port}"},
                {"Origin": "http://127.0.0.1:1"},
                {"Origin": "null"},
            ):
                assert answer(*request, X_Token=token, **foreign).status == 403
        assert (answer("/", Cookie=cookie).status, answer("/?token=old", Cookie=cookie).status) == (200, 401)
        assert {answer(*request, Cookie=cookie).status for request in data} == {401}
        assert answer("/api/views/jobs/..%2Fa", X_Token=token).status == 404
        assert [answer(*request, X_Token=token, Origin=f"http://{address.netloc}").status for request in data] == [
            200
        ] * 3
        listeners = [each.laddr.ip for each in psutil.net_connections() if each.laddr.port == address.port]
        assert set(listeners) == {"127.0.0.1"}

        taken = subprocess.run([DDPJOB, "ui", f"--port={address.port}", tmp_path], capture_output=True, text=True)
        assert (taken.returncode, taken.stderr.endswith("Choose another --port\n")) == (1, True)


def test_the_browsers_command_line_has_a_ticket_for_one_request_and_no_token(tmp_path):
    opener = tmp_path / write_script(
        tmp_path, f'#!/bin/sh\necho "$1" > {tmp_path}/part; mv {tmp_path}/part {tmp_path}/url', "open"
    )
    opener.chmod(0o755)
    with serving(tmp_path, flags=(), env={**os.environ, "BROWSER": str(opener)}) as url:
        wait_for((tmp_path / "url").exists, "the browser")
        given = (tmp_path / "url").read_text().strip()
        assert url.rpartition("=")[2] not in given and urllib.request.urlopen(given).url == url
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(given)
