import os
import subprocess
import sys

import pytest

from ddpjob.agent.install import install
from ddpjob.wire import protocol


@pytest.mark.parametrize("image", ["ours", "a user's"])
def test_an_agent_handles_a_sigterm_that_comes_during_its_imports(tmp_path, image):
    """Death by the signal is not enough: in a pod the agent is PID 1, which gets only the signals that it handles."""
    (tmp_path / "asyncio.py").write_text("import signal\nsignal.raise_signal(signal.SIGTERM)\n")
    install(tmp_path / "kit")
    entry = ["-c", protocol.AGENT_PROGRAM] if image == "ours" else [tmp_path / "kit/agent"]
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, *entry], env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (protocol.STOPPED_EXIT_CODE, "")
