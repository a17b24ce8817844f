"""An environment with a peer in it, made on first use. It sees this one's packages, so both run the very same torch."""

import functools
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

REQUIREMENTS = {
    "ray": "ray[train]==2.61.0",
    # It imports a class that later releases of OpenTelemetry have dropped.
    "torchft": "torchft==0.2.0 opentelemetry-sdk==1.39.0 opentelemetry-exporter-otlp-proto-http==1.39.0",
}
FOLDERS = Path(__file__).resolve().parents[1] / ".venv/environments"


@functools.cache
def python_with(peer: str) -> Path:
    folder, requirement = FOLDERS / peer, REQUIREMENTS[peer]
    python, installed = folder / "bin/python", folder / "installed"
    if not installed.exists() or installed.read_text() != requirement:
        print(f"Installing {requirement} in {folder}", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        (packages / "main.pth").write_text(sysconfig.get_path("purelib") + "\n")
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *requirement.split()], check=True)
        installed.write_text(requirement)
    return python
