"""Follows a page of docs/tutorials as its reader would, and compares what is printed with what the page shows.

A `sh` block is run, and a `text` block after it is its output. There, a number or a made-up name matches any other,
`...` matches anything, and further lines may come between those shown. A comment before a block says what the prose
around it asks for:

    <!-- save as: FILE -->            the block is that file
    <!-- apply to: FILE -->           the block is a diff, with `...` between its parts
    <!-- second terminal at: TEXT --> run the block in a new shell, once the block before it has printed TEXT
    <!-- Ctrl-C at: TEXT -->          interrupt the block once it has printed TEXT
    <!-- not run: WHY -->             the test has done this already, or must not
"""

import dataclasses
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from support.local import ROOT
from support.waiting import wait_for

_BLOCK = re.compile(r"(?ms)^(?:<!-- ([^:\n]+): ([^\n]*) -->\n)?```(\w+)\n(.*?)^```$")
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\^C")
_LEFT_OUT = re.compile(r"[.#]{3,}")  # or the bar of an attempt in `ddpjob describe`
_VARYING = re.compile(r"\b[0-9a-f]{8,}\b|\d[\d.,]*(?:e-\d+)?(?: ?(?:ms|[smh])(?![a-z])\d*)*")


@dataclasses.dataclass
class Block:
    action: str
    detail: str
    language: str
    text: str
    shown: str = ""


def blocks_of(page):
    blocks = []
    for found in _BLOCK.findall((ROOT / "docs/tutorials" / page).read_text()):
        block = Block(*found)
        if block.language == "text":
            blocks[-1].shown += block.text
        else:
            blocks.append(block)
    return blocks


def first_line_missing(shown, printed):
    def pattern(line):
        parts = (_VARYING.split(part) for part in _LEFT_OUT.split(" ".join(line.split())))
        return ".*".join(f"(?:{_VARYING.pattern})".join(map(re.escape, words)) for words in parts)

    lines = (" ".join(line.split()) for line in printed.splitlines())
    wanted = (line for line in shown.splitlines() if line.strip() not in ("", "..."))
    return next((line for line in wanted if not any(re.fullmatch(pattern(line), each) for each in lines)), None)


class Reader:
    """Starts in the checkout with its environment active, and has a home folder of their own."""

    def __init__(self, folder):
        self._folder, self._terminals = folder, []
        self.home = folder / "home"
        self.work = self.home / "ddpjob-tutorial"
        self.home.mkdir()
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self._environment = {**os.environ, "HOME": str(self.home), "PATH": path, "BROWSER": "true"}
        self._state = folder / "state.sh"
        self._state.touch()

    def follow(self, page):
        """Returns all that the commands printed."""
        blocks, printed = blocks_of(page), ""
        for block, following in zip(blocks, [*blocks[1:], None], strict=True):
            if block.action in ("save as", "apply to"):
                self.write(block)
            elif block.action in ("", "Ctrl-C at"):
                assert block.language == "sh", f"nothing says what to do with\n{block.text}"
                printed += self._run(block, following)
            else:
                assert block.action in ("not run", "second terminal at"), block.action
        return printed

    def write(self, block):
        file = self.work / block.detail
        if block.action == "save as":
            file.write_text(block.text)
            return
        for part in block.text.split("...\n"):
            old, new = ("".join(line[1:] for line in part.splitlines(True) if line[0] != sign) for sign in "+-")
            assert file.read_text().count(old) == 1, old
            file.write_text(file.read_text().replace(old, new))

    def close(self):
        for terminal in self._terminals:
            terminal.close()

    def _run(self, block, following):
        # The next block's shell starts in this one's folder, with its variables.
        terminal = self._open(f"""trap '(export -p; echo "cd $PWD") >{self._state}' EXIT; . {self._state}""", block)
        shown = block.shown
        if block.action == "Ctrl-C at":
            terminal.wait_until_it_prints(block.detail)
            terminal.press_ctrl_c()
        elif following and following.action == "second terminal at":
            terminal.wait_until_it_prints(following.detail)
            second = self._open("cd", following)
            assert second.wait() == 0, second.printed
            shown += following.shown
        code = terminal.wait()
        assert code == 0 or block.action == "Ctrl-C at", f"{block.text}ended with {code}:\n{terminal.printed}"
        missing = first_line_missing(shown, terminal.printed)
        assert missing is None, f"{block.text}did not print {missing!r}:\n{terminal.printed}"
        return terminal.printed

    def _open(self, set_up, block):
        commands = self._folder / f"block-{len(self._terminals)}.sh"
        commands.write_text(f"stty columns 400 rows 50\n{set_up}\n{block.text}")
        self._terminals.append(Terminal(commands, self._environment))
        return self._terminals[-1]


class Terminal:
    """Runs a file of commands on a pseudo-terminal, since ddpjob prints otherwise to a pipe."""

    def __init__(self, commands, environment):
        self._log = commands.with_suffix(".log")
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                ["script", "--quiet", "--return", "--command", f"exec bash -e -o pipefail {commands}", "/dev/null"],
                cwd=ROOT,
                env={**environment, "TERM": "xterm", "SHELL": "/bin/sh"},
                stdin=subprocess.PIPE,
                stdout=log,
                # A test run in the background ignores SIGINT, and its children would inherit that.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    @property
    def printed(self):
        return _ESCAPES.sub("", self._log.read_text(errors="replace"))

    def wait_until_it_prints(self, text):
        wait_for(lambda: text in self.printed, lambda: f"{text!r} in\n{self.printed}")

    def press_ctrl_c(self):
        self._process.stdin.write(b"\x03")
        self._process.stdin.flush()

    def wait(self):
        wait_for(lambda: self._process.poll() is not None, lambda: f"the end of\n{self.printed}", seconds=240)
        return self._process.returncode

    def close(self):
        self._process.terminate()
        self._process.communicate(timeout=30)
