"""The real `ddpjob ui`, and a real Chromium in front of it."""

import contextlib
import os
import shutil
import subprocess
import urllib.parse

import pytest

from support.local import DDPJOB

# Or Chromium calls its maker's servers.
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
LOOPBACK_ONLY = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    if (program := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        (pytest.fail if os.environ.get("DDPJOB_REQUIRE_CLUSTER") else pytest.skip)("the page's tests need chromium")
    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=[*QUIET, LOOPBACK_ONLY])
        yield browser
        browser.close()


@contextlib.contextmanager
def serving(*arguments, program=DDPJOB, flags=("--no-browser",), **options):
    """Gives the address that `ddpjob ui` prints."""
    command = [program, "ui", *flags, "--port=0", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()
            complaints = process.communicate(timeout=60)[1]
            print(complaints)
    assert (process.returncode, "Traceback" in complaints) == (0, False)


@contextlib.contextmanager
def opened(browser, url):
    """Fails for an error in the page's scripts, and for a request to another host."""
    problems, origin = [], f"http://{urllib.parse.urlsplit(url).netloc}/"
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        page = context.new_page()
        page.set_default_timeout(90_000)
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("request", lambda request: request.url.startswith(origin) or problems.append(request.url))
        page.goto(url)
        yield page
    assert not problems, problems


def click(page, name):
    """A button, and the one of the same name in its dialog."""
    page.get_by_role("button", name=name, exact=True).click()
    if name.endswith("…"):
        page.get_by_role("dialog").get_by_role("button", name=name[:-1], exact=True).click()


def go_to(page, tab):
    page.get_by_role("navigation").get_by_role("link", name=tab).click()
    page.locator("nav [aria-current]", has_text=tab).wait_for()


def drawn(page, name):
    """What that chart's library holds: the steps, and then each line's values."""
    figure = page.locator("figure", has=page.get_by_role("heading", name=name, exact=True))
    figure.locator("canvas").wait_for()
    return figure.evaluate("figure => figure.plot.data")
