"""An environment with Ray, made on first use. It sees this one's packages, so both sides run the very same torch."""

import functools
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

REQUIREMENT = "ray[train]==2.61.0"
FOLDER = Path(__file__).resolve().parents[1] / ".venv/environments/ray"


@functools.cache
def ray_python() -> Path:
    python, installed = FOLDER / "bin/python", FOLDER / "installed"
    if not installed.exists() or installed.read_text() != REQUIREMENT:
        print(f"Installing {REQUIREMENT} in {FOLDER}", file=sys.stderr)
        venv.create(FOLDER, clear=True, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", vars={"base": FOLDER}))
        (packages / "main.pth").write_text(sysconfig.get_path("purelib") + "\n")
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", REQUIREMENT], check=True)
        installed.write_text(REQUIREMENT)
    return python


def ray_variables(home: Path) -> dict[str, str]:
    """For a Ray instance that stays on loopback, with its files in `home`."""
    # Without this file Ray asks the clouds' metadata addresses where it runs, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # as for the others: by default its workers yield to every other process
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray swaps 127.0.0.1 for the machine's address, on Linux too
    }
