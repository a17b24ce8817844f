"""Checks that this machine can run a job, before anything is started."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from ddpjob.uris import is_uri
from ddpjob_operator.errors import Error
from ddpjob_operator.local.environment import environment_for
from ddpjob_operator.spec.job import JobSpec

# What a framework's scripts import, and what to install for that.
_PACKAGES = {"pytorch": ("torch", "ddpjob with its extra [trainer]"), "tensorflow": ("tensorflow", "it there")}


def visible_gpus() -> list[str]:
    """Entries for CUDA_VISIBLE_DEVICES. Asks the driver's own tool, since torch takes seconds to import."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    present = [str(index) for index in range(len(re.findall(r"^GPU \d+:", listing, re.MULTILINE)))]
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    visible = []
    for entry in map(str.strip, chosen.split(",")):
        if entry not in present and not entry.startswith(("GPU-", "MIG-")):
            break  # as CUDA does
        visible.append(entry)
    return visible


def check(spec: JobSpec, folder: Path) -> None:
    """`folder` is where the job would run."""
    if sys.platform != "linux":
        raise Error("`ddpjob run` needs Linux. Elsewhere, run the script with python, or use the trainer image")
    if not folder.is_dir():
        raise Error(f"the code folder {folder} is not a folder. Check the path")
    if spec.script is not None and not (folder / spec.script).is_file():
        raise Error(f"the script {spec.script!r} is not a file in {folder}. Check its name and folder")
    package, remedy = _PACKAGES[spec.framework]
    if spec.command is None and importlib.util.find_spec(package) is None:
        raise Error(f"{sys.executable} has no {package}. Install {remedy}")
    search_path = environment_for(spec)["PATH"]  # which also refuses what only a cluster can look up
    for program in (spec.command or [])[:1]:
        if shutil.which(folder / program if "/" in program else program, path=search_path) is None:
            raise Error(f"the command {program!r} was not found, or is not executable. Check its name and PATH")
    wanted = spec.pods * spec.gpus_per_node
    if wanted and wanted > (found := len(visible_gpus())):
        sizes = "--gpus-per-node, --nodes or --spares" if spec.spares else "--gpus-per-node or --nodes"
        raise Error(f"the job needs {wanted} GPU(s), and this machine has {found}. Lower {sizes}")
    if (source := spec.checkpoint.init_from) is not None and not (is_uri(source) or (folder / source).exists()):
        raise Error(f"checkpoint.initFrom is {source!r}, which is not in {folder}. Check the path")
