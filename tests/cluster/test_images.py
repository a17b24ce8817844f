import os
import re
import urllib.request

import ddpjob
from support.cluster import attempt_command, command
from support.trainee import TRAINEE
from support.waiting import wait_for


def as_in_the_readme(output):
    return ("--user", os.getuid() or 4321, "-v", f"{output}:/output")


def writable(folder):
    folder.mkdir()
    folder.chmod(0o777)
    return folder


def test_the_trainer_image_trains_the_example_with_no_arguments(tmp_path):
    output = writable(tmp_path / "out")
    assert "weights: w1=2.00" in command("docker", "run", "--rm", *as_in_the_readme(output), "ddpjob-trainer")
    assert ddpjob.load_weights(output).keys() == {"weight", "bias"}


def test_the_trainer_image_serves_metrics_and_saves_on_docker_stop(tmp_path):
    output = writable(tmp_path / "out")
    options = ("-p", "127.0.0.1::9464", "-v", f"{TRAINEE.parent}:/workspace:ro", *as_in_the_readme(output))
    job = ("--workers-per-node", 2, TRAINEE.name, "--pace", 0.05, "--epochs", 1000)
    container = command("docker", "run", "--detach", *options, "ddpjob-trainer", *job).strip()
    try:
        log = output / "steps-0.log"
        wait_for(lambda: log.exists() and len(log.read_text().splitlines()) > 3, "steps")
        with urllib.request.urlopen(
            f"http://{command('docker', 'port', container, '9464').strip()}/metrics"
        ) as response:
            assert float(re.search(r'ddpjob_step\{ddpjob="trainee"\} (.+)', response.read().decode())[1]) >= 3
        command("docker", "stop", container)
        assert command("docker", "wait", container).strip() == "143"
    finally:
        command("docker", "rm", "--force", container)
    assert (output / f"checkpoints/step-{len(log.read_text().splitlines())}-a1/manifest.json").exists()


def test_the_operator_image_has_no_torch():
    done = attempt_command(
        "docker", "run", "--rm", "--entrypoint", "python", "ddpjob-operator", "-c", "import kopf, torch"
    )
    assert "No module named 'torch'" in done.stderr


def test_the_trainer_image_has_what_nccl_and_torch_compile_look_for():
    script = """
        python -c 'import ctypes; ctypes.CDLL("libibverbs.so.1")'
        ls /etc/libibverbs.d/mlx5.driver
        echo '#include <vector>' | g++ -x c++ -shared -fPIC -o /tmp/empty.so -
        echo "$LD_LIBRARY_PATH"
    """
    printed = command("docker", "run", "--rm", "--entrypoint", "sh", "ddpjob-trainer", "-ec", script)
    assert printed.splitlines()[-1] == "/usr/local/nvidia/lib64"
