"""A `command` is often a shell, with several programs in it."""

import json
import signal
import subprocess
import sys

from support.local import DDPJOB, write_script
from support.manifests import manifest
from support.waiting import wait_for


def test_a_program_under_a_shell_has_time_to_save(start, tmp_path):
    script = """
        import pathlib, signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.5), pathlib.Path("saved").touch(), sys.exit(0)))
        print("started")
        time.sleep(1000)
    """
    run = start(command=["sh", "-c", f"{sys.executable} {write_script(tmp_path, script)}; echo done"])
    wait_for(lambda: "started" in run.printed, "the script")
    run.process.terminate()
    run.ends(128 + signal.SIGTERM)
    assert (tmp_path / "saved").exists()


def test_a_second_program_has_its_own_state_and_later_work_is_no_hang(start, tmp_path):
    script = """
        import sys, time, ddpjob
        run = ddpjob.init(output_dir=sys.argv[1])
        print(sys.argv[1], [epoch for epoch in run.epochs(2) if not time.sleep(0.25)])
    """
    program = f"{sys.executable} {write_script(tmp_path, script)}"
    run = start(command=["sh", "-c", f"{program} a && {program} b && sleep 3"], failurePolicy={"hangTimeoutSeconds": 2})
    status = run.succeeds()
    assert (status["attempt"], status["goodput"]["usefulSeconds"] >= 1) == (1, True)
    assert "b [0, 1]" in run.printed


def test_a_slow_reader_gets_the_end_of_the_output(tmp_path):
    job = json.dumps(manifest({"command": ["seq", "20000"]}))
    pipeline = (
        f"{DDPJOB} run --metrics-port 0 - 2>log | (until grep -q finished log; do sleep 0.1; done; sleep 2; tail -1)"
    )
    assert (
        subprocess.run(pipeline, shell=True, cwd=tmp_path, input=job, capture_output=True, text=True).stdout
        == "20000\n"
    )
