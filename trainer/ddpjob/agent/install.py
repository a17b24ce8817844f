"""The init container: copies the agent and the library into a pod whose image has neither.

DESTINATION/library/ddpjob     joins the workers' PYTHONPATH, and holds nothing that could shadow the image's own
DESTINATION/agent              the agent's entry point, and the packages that only the agent sees
"""

import shutil
import sys
from importlib import metadata
from pathlib import Path

import obstore
import prometheus_client

import ddpjob
from ddpjob.wire.protocol import EXIT_ON_SIGTERM

_ENTRY_POINT = f"""\
{EXIT_ON_SIGTERM}
import os, sys
if sys.version_info < (3, 10):
    problem = "ddpjob needs Python 3.10 or later, and this image's python3 is " + sys.version.split()[0]
    sys.exit(problem)
library = os.path.join(os.path.dirname(sys.path[0]), "library")
sys.path.insert(0, library)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [library, os.environ.get("PYTHONPATH")]))
from ddpjob.agent.main import main
main()
"""


def install(destination: Path) -> None:
    for package, folder in ((ddpjob, "library"), (prometheus_client, "agent"), (obstore, "agent")):
        shutil.copytree(package.__path__[0], destination / folder / package.__name__, dirs_exist_ok=True)
    # So that pip finds a requirement of this name met, and fetches no stranger's package.
    record = destination / "library" / f"ddpjob-{metadata.version('ddpjob')}.dist-info"
    record.mkdir(exist_ok=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: ddpjob\nVersion: {metadata.version('ddpjob')}\n")
    (destination / "agent" / "__main__.py").write_text(_ENTRY_POINT)


if __name__ == "__main__":
    install(Path(sys.argv[1]))
