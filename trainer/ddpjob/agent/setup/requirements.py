"""Installs a job's requirements.txt once per pod, in an environment of its own on top of the image's packages.

The image's own may be read-only to the pod's user, and must not be installed again: torch is among them.
"""

import os
import re
import site
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

from ddpjob.agent.output import say
from ddpjob.errors import Error
from ddpjob.files import leave_file
from ddpjob.wire.protocol import AgentConfig

# In the agent's scratch folder, for as long as the output folder is still being fetched from a bucket.
RESTORING_FILE = "restoring"
_RETRY_SECONDS = 10


def make_environment(folder: Path) -> None:
    """From here on, every Python that this process starts is the new environment's."""
    import venv

    venv.create(folder, symlinks=True)
    packages = folder / "lib" / f"python{sysconfig.get_python_version()}" / "site-packages"
    inherited = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()
    (packages / "~image.pth").write_text("".join(f"import site; site.addsitedir({path!r})\n" for path in inherited))
    sys.executable = str(folder / "bin" / "python")
    # The second is for the image's own programs, such as torchrun, whose first line names the image's Python.
    for variable, entry in (("PATH", folder / "bin"), ("PYTHONPATH", packages)):
        os.environ[variable] = os.pathsep.join(filter(None, [str(entry), os.environ.get(variable)]))


def lock_file(config: AgentConfig) -> Path:
    return Path(config.output_dir, f"requirements-{config.job_uid[:8]}.lock")


def install(requirements: str, lock: Path) -> None:
    """Runs in the new environment. The first pod notes the versions in `lock`, and later ones get the same."""
    command = ["install", "--no-input", "--no-cache-dir", "--progress-bar=off", "-r", requirements]
    say(f"installing {requirements}")
    while (done := _pip(*command, *(["-c", str(lock)] if lock.exists() else []))).returncode:
        print(done.stdout, file=sys.stderr)
        errors = re.findall(r"^ERROR: (.*)", done.stdout, re.MULTILINE) or done.stdout.strip().splitlines()[-1:]
        problem = f"pip cannot install {requirements}: {' '.join(errors)[:600]}"
        if not lock.exists():
            raise Error(f"{problem}. Mend the file, or use an image that has the packages.")
        say(f"{problem}. It worked for another pod, so it is tried again")
        time.sleep(_RETRY_SECONDS)
    say(done.stdout.strip().rpartition("\n")[2] if "Successfully installed" in done.stdout else "nothing was missing")
    if not lock.exists():
        pins = re.findall(r"^[\w.-]+==\S+\n", _pip("freeze", "--local").stdout, re.MULTILINE)
        leave_file(lock, "".join(pins))


def _pip(*arguments: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
