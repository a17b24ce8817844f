"""Parses a torchrun command line into the launcher, its options, and the script with its arguments."""

import posixpath
import re
from dataclasses import dataclass

from ddpjob_operator.convert.words import Word

PYTHON = re.compile(r"python[0-9.]*")
# How nodes find each other, which in a DDPJob is the operator's business.
MEETING_OPTIONS = (
    *("rdzv-backend", "rdzv-endpoint", "rdzv-id", "rdzv-conf", "standalone"),
    *("node-rank", "master-addr", "master-port", "local-addr"),
)
SIZE_OPTIONS = ("nnodes", "nproc-per-node", "max-restarts")
_SWITCHES = ("standalone", "module", "no-python", "run-path", "virtual-local-rank", "use-env")
_OPTIONS = {
    *(*MEETING_OPTIONS, *SIZE_OPTIONS, *_SWITCHES),
    *("monitor-interval", "start-method", "role", "numa-binding", "signals-to-handle", "shutdown-timeout"),
    *("log-dir", "logs-specs", "redirects", "tee", "event-log-handler", "local-ranks-filter"),
    *("duplicate-stdout-filters", "duplicate-stderr-filters"),
}
_SHORT = {"-m": "module", "-r": "redirects", "-t": "tee"}
_OLD_MODULE = "torch.distributed.launch"


@dataclass(frozen=True)
class Option:
    name: str
    value: str
    words: list[Word]


@dataclass(frozen=True)
class Torchrun:
    launcher: list[Word]
    options: list[Option]
    # The script or module, and its arguments.
    target: list[Word]

    def option(self, name: str) -> Option | None:
        return next((option for option in reversed(self.options) if option.name == name), None)

    @property
    def passes_local_rank(self) -> bool:
        """As an argument, which a DDPJob's script does not get."""
        is_old = self.launcher[-1].text == _OLD_MODULE and not self.option("use-env")
        return is_old or any("${local_rank}" in word.text for word in self.target)


def parse_torchrun(words: list[Word]) -> Torchrun | None:
    """None for another program, and for an option of which we cannot tell whether it takes a value."""
    if not (start := _launcher_length([word.text for word in words])):
        return None
    options, position = [], start
    while position < len(words) and words[position].text.startswith("-"):
        flag, equals, value = words[position].text.partition("=")
        if (name := _option_name(flag)) is None:
            return None
        given = words[position : position + (1 if equals or name in _SWITCHES else 2)]
        options.append(Option(name, given[1].text if len(given) == 2 else value, given))
        position += len(given)
    return Torchrun(words[:start], options, words[position:]) if position < len(words) else None


def _launcher_length(texts: list[str]) -> int:
    program = posixpath.basename(texts[0])
    if program == "torchrun":
        return 1
    start = 2 if texts[1:2] == ["-u"] else 1
    is_module = texts[start : start + 2] in (["-m", "torch.distributed.run"], ["-m", _OLD_MODULE])
    return start + 2 if PYTHON.fullmatch(program) and is_module else 0


def _option_name(flag: str) -> str | None:
    if not flag.startswith("--"):
        return _SHORT.get(flag)
    name = flag[2:].replace("_", "-")
    meant = [option for option in _OPTIONS if option.startswith(name)]  # argparse takes abbreviations
    return meant[0] if len(meant) == 1 else None
