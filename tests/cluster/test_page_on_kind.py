"""`ddpjob ui` and the commands that look inside, on the cluster: for a user who may edit, and one who may only view."""

import contextlib
import json
import re
import socket
import socketserver
import tarfile
import threading
import urllib.parse

import pytest
from playwright.sync_api import expect

from support.cluster import CLAIM, ENVIRONMENT, ClusterJob, attempt_command, client, command, config_map, kubectl
from support.local import DDPJOB
from support.page import chromium, click, drawn, go_to, opened, serving
from support.trainee import SCRIPTS
from support.waiting import wait_for


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


class Line(socketserver.ThreadingTCPServer):
    """A way to the API server that can be cut."""

    daemon_threads, block_on_close = True, False

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.is_cut, self._port = False, port
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, request, _):
        def pump(source, target):
            with contextlib.suppress(OSError):
                while (data := source.recv(65536)) and not self.is_cut:
                    target.sendall(data)
            with contextlib.suppress(OSError):
                target.shutdown(socket.SHUT_RDWR)

        with socket.create_connection(("127.0.0.1", self._port)) as server:
            threading.Thread(target=pump, args=(server, request), daemon=True).start()
            pump(request, server)


@pytest.fixture
def viewer(tmp_path):
    """A kubeconfig with the role `view`, its line, and what logs it in again."""
    config = json.loads(kubectl("config", "view", "--raw", "--minify", "-o", "json"))
    line = Line(urllib.parse.urlsplit(config["clusters"][0]["cluster"]["server"]).port)
    config["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{line.server_address[1]}"

    def log_in():
        kubectl("create", "serviceaccount", "viewer")
        config["users"][0]["user"] = {"token": kubectl("create", "token", "viewer").strip()}
        (tmp_path / "viewer").write_text(json.dumps(config))

    kubectl("create", "rolebinding", "viewer", "--clusterrole=view", "--serviceaccount=default:viewer")
    log_in()
    with line:
        yield tmp_path / "viewer", line, log_in
        line.shutdown()
    kubectl("delete", "--ignore-not-found", "serviceaccount,rolebinding", "viewer")


def inspected(name):
    script = SCRIPTS / "inspected.py"
    spec = {"script": script.name, "code": config_map("inspected", script), "nodes": 2, "checkpoint": CLAIM}
    job = ClusterJob.apply(name, args=["--steps=100000"], **spec)
    job.trains()
    return job


def plant(name, file):
    assert client().exec(name, ["sh", "-c", f'touch "$DDPJOB_EXEC_OUTPUT/{file}"']).returncode == 0


@pytest.mark.timeout(600)
def test_a_job_is_watched_debugged_and_steered_by_whoever_may_and_only_watched_by_a_viewer(browser, viewer):
    ClusterJob.apply("waits", command=["true"], checkpoint={"claimName": "missing"})
    job, (kubeconfig, line, log_in) = inspected("seen"), viewer

    with serving(f"--kubeconfig={kubeconfig}") as url, opened(browser, url) as page:
        expect(page.get_by_role("row", name="waits")).to_contain_text("ClaimNotFound the claim 'missing'")
        page.get_by_role("link", name="seen").click()
        expect(page.get_by_text("your role does not let you read its files")).to_be_visible()
        assert drawn(page, "loss")[0]
        for action in ("Suspend", "Save now", "Delete…"):
            click(page, action)
            expect(page.get_by_role("status")).to_contain_text("Ask for the role `edit`")
        for words in (["stacks"], ["profile"], ["save"], ["debug", "--rank=0"], ["exec", "true"]):
            done = attempt_command(DDPJOB, words[0], "seen", *words[1:], f"--kubeconfig={kubeconfig}")
            assert (done.returncode, "pods/exec" in done.stderr) == (1, True), done.stderr
        line.is_cut = True
        expect(page.get_by_role("alert")).to_contain_text("Cannot reach the cluster")
        kubectl("delete", "serviceaccount", "viewer")
        line.is_cut = False
        expect(page.get_by_role("alert")).to_contain_text("does not accept your credentials")
        log_in()
        expect(page.get_by_role("alert")).to_be_hidden()

    plant("seen", "break-1")
    assert "rank 1 waits at" in job.wait(lambda status: status["reason"] == "AtBreakpoint")["message"]
    assert command(DDPJOB, "stacks", "seen").startswith("rank 1: waiting at a breakpoint   <-- stands out")
    assert "(Pdb rank 1) 42\n" in command(DDPJOB, "debug", "seen", given="p 41 + rank\nc\n")
    assert command(DDPJOB, "exec", "seen", "--rank=1", "--", "sh", "-c", "hostname; cat", given="$(a)").split() == [
        job.pod_names()[1],
        "$(a)",
    ]
    done = client().exec("seen", ["sh", "-c", "printf 'a\\377'; echo b >&2; exit 5"], rank=1)
    assert (done.returncode, done.stdout, done.stderr) == (5, b"a\xff", b"b\n")

    with serving("-A", env=ENVIRONMENT) as url, opened(browser, url) as page:
        page.get_by_role("link", name="seen").click()
        steps = drawn(page, "loss")[0]
        assert steps[0] < 10
        wait_for(lambda: drawn(page, "loss")[0][-1] > steps[-1], "a longer curve", interval=0.5)
        job.signal_worker(1, "KILL")
        expect(page.locator("#last-fault")).to_contain_text("rank 1 was killed by SIGKILL")
        expect(page.locator("#nodes")).to_contain_text("on ddpjob-worker")
        job.trains(after_attempt=1)
        click(page, "Save now")
        expect(page.get_by_role("status")).to_contain_text("is saved")
        go_to(page, "Checkpoints")
        with page.expect_download() as archive:
            page.get_by_role("button", name="Download").first.click()
        with tarfile.open(archive.value.path()) as members:
            assert any(name.endswith("/manifest.json") for name in members.getnames())
        go_to(page, "Stacks")
        click(page, "Take stacks")
        expect(page.locator("#result")).to_contain_text("inspected.py")
        go_to(page, "Profile")
        plant("seen", "slow-data-0")
        click(page, "Profile")
        expect(page.locator("#result")).to_contain_text("the data loader is slow on rank 0")
        go_to(page, "Manifest")
        expect(page.locator("pre")).to_contain_text("claimName: ddpjob-checkpoints")
        go_to(page, "Logs")
        page.get_by_label("Search").fill("RESUMING at")
        page.get_by_role("button", name="Scale…").click()
        page.get_by_label("Nodes").fill("1")
        page.keyboard.press("Enter")
        expect(page.get_by_role("log")).to_contain_text(re.compile(r"#2 rank 0.*resuming at.*#3 rank 0", re.S))
        go_to(page, "Events")
        click(page, "Suspend")
        expect(page.locator("table")).to_contain_text(re.compile("Suspended.*Resizing.*WorkerCrashed", re.S))
        click(page, "Resume")
        expect(page.locator("h1 .phase")).to_have_text("Running")

        job.patch(activeDeadlineSeconds=1)
        expect(page.locator("h1 .phase")).to_have_text("Failed")
        last_step = job.status["progress"]["step"]
        page.goto(page.url.partition("/jobs/")[0] + "/compare?job=default.seen&job=default.waits")
        wait_for(lambda: drawn(page, "loss")[0][-1] > 0.99 * last_step, "the curve from a reader pod", interval=0.5)
        page.get_by_role("link", name="seen").click()
        click(page, "Retry…")
        expect(page.locator("h1")).to_contain_text("seen-retry-")
        retried = client().get(page.url.rpartition(".")[2])
        assert retried.manifest["metadata"]["annotations"]["ddpjob.dev/owner"] == "kubernetes-admin"
        client().delete(retried.name)
        expect(page.get_by_role("alert")).to_contain_text("There is no job 'seen-retry-")
        page.get_by_role("link", name="ddpjob").click()
        page.get_by_role("link", name="seen", exact=True).click()
        click(page, "Delete…")
        expect(page.locator("td.job a")).to_have_text(["waits"])
