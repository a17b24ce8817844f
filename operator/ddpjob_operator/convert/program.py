"""Decides what a container runs, and whether that becomes a DDPJob's script, module or command."""

import posixpath
import re
from dataclasses import dataclass, field

from ddpjob_operator.convert.fields import Fields
from ddpjob_operator.convert.pod import Pod
from ddpjob_operator.convert.torchrun import MEETING_OPTIONS, PYTHON, SIZE_OPTIONS, Torchrun, parse_torchrun
from ddpjob_operator.convert.words import SHELL_NAME, Word, as_command, expand, literal
from ddpjob_operator.spec.kubernetes import Object

_PROGRAMS = ("torchrun", "bash", "sh", "env", "accelerate", "deepspeed", "uv")
_TORCHRUN = re.compile(r"\btorchrun\b|\btorch\.distributed\.(run|launch)\b")
_OWN_MEETING = re.compile(r"--(rdzv[-_][a-z]+|standalone|nnodes[= ]\d+:\d+)")
# Variables that Kubeflow derives from the job itself, so an option that holds one says nothing new.
_FROM_THE_JOB = re.compile(r"\$\((PET_\w+|WORLD_SIZE)\)")


@dataclass(frozen=True)
class Program:
    # script, module or command, and args.
    entry: Object
    # Whether a torchrun starts as many workers as the job says.
    follows_job_size: bool = False
    # What torchrun's own options say of the job's size, by their names.
    sizes: dict[str, str] = field(default_factory=dict)


def read_program(pod: Pod, entrypoint: list[str] | None) -> Program:
    words = _words_of(pod, entrypoint)
    if torchrun := parse_torchrun(words):
        return _from_torchrun(torchrun, pod.written)
    text = " ".join(word.text for word in words)
    has_torchrun = bool(_TORCHRUN.search(text))
    if has_torchrun and (own := _OWN_MEETING.findall(text)):
        options = ", ".join(f"--{option}" for option in own)
        pod.written.note(f"remove {options} from the command: torchrun finds the other nodes by its PET_* variables")
    return Program(_command(words, pod.written), has_torchrun and "--nproc" not in text)


def _words_of(pod: Pod, entrypoint: list[str] | None) -> list[Word]:
    command, args = (expand(pod.trainer.get(key, []), pod.trainer) for key in ("command", "args"))
    if command:
        if entrypoint:
            pod.written.note("takes the place of the image's entry point, so --entrypoint was not used", "command")
        return command + args
    if entrypoint:
        return [*map(literal, entrypoint), *args]
    first = posixpath.basename(args[0].text) if args else ""
    if first not in _PROGRAMS and not PYTHON.fullmatch(first):
        raise pod.written.problem(
            "has no command, and a DDPJob does not use the image's entry point: "
            'say what it is, as in --entrypoint "python train.py"'
        )
    pod.written.note("taken as the whole command. If the image has an entry point, give it with --entrypoint", "args")
    return args


def _from_torchrun(torchrun: Torchrun, written: Fields) -> Program:
    sizes, kept, dropped = {}, [], []
    for option in torchrun.options:
        is_known_now = not any(word.variables for word in option.words)
        if option.name in SIZE_OPTIONS and is_known_now:
            sizes[option.name] = option.value
        elif option.name in (*MEETING_OPTIONS, "nnodes"):
            dropped.append(f"--{option.name}")
        elif not (option.name in SIZE_OPTIONS and _FROM_THE_JOB.fullmatch(option.value)):
            kept.append(option)
    if dropped:
        written.note(f"torchrun's {', '.join(dropped)} left out: the operator brings all the job's nodes together")

    obstacles = [f"--{option.name}" for option in kept if option.name not in ("module", "use-env")]
    obstacles += [f"$({variable.name})" for word in torchrun.target for variable in word.variables]
    obstacles += ["the local rank as an argument"] if torchrun.passes_local_rank else []
    if obstacles:
        written.note(f"torchrun stays a command, without warm restarts, because of {', '.join(obstacles)}")
        words = [*torchrun.launcher, *(word for option in kept for word in option.words), *torchrun.target]
        return Program(_command(words, written), all(option.name != "nproc-per-node" for option in kept), sizes)
    target, *args = (word.text for word in torchrun.target)
    return Program({"module" if torchrun.option("module") else "script": target, "args": args}, True, sizes)


def _command(words: list[Word], written: Fields) -> Object:
    for variable in (variable for word in words for variable in word.variables):
        if not SHELL_NAME.fullmatch(variable.name):
            raise written.problem(f"a shell cannot fill in $({variable.name}): name it with letters, digits and _")
    return {"command": as_command(words)}
