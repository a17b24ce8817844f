import contextlib
import os

import pytest

# Before torch is imported: tests fork workers from this process, and a fork breaks OpenMP's thread pool.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

with contextlib.suppress(ImportError):  # tests/gpu does without it
    import hypothesis

    hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    hypothesis.settings.load_profile("seeded")

pytest.register_assert_rewrite("support")


def is_for_soak(item):
    """The mark's arguments, if it has any, are the ids of the cases that it is for."""
    return any(not mark.args or item.callspec.id in mark.args for mark in item.iter_markers("soak"))


def pytest_collection_modifyitems(config, items):
    if not os.environ.get("DDPJOB_TEST_FULL_STORMS"):
        config.hook.pytest_deselected(items=[item for item in items if is_for_soak(item)])
        items[:] = [item for item in items if not is_for_soak(item)]


@pytest.fixture
def start(tmp_path):
    """Starts `ddpjob run` in this test's folder, and ends it after the test."""
    from support.local import LocalRun

    runs = []

    def start(*arguments, **options):
        runs.append(LocalRun(tmp_path, *arguments, **options))
        return runs[-1]

    yield start
    for run in runs:
        run.close()


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """A finished run of scripts/trainee.py on 2 workers with no fault, by its arguments."""
    import functools

    from support.local import TRAINEE, LocalRun

    @functools.cache
    def train(*arguments):
        run = LocalRun(tmp_path_factory.mktemp("undisturbed"), "--workers-per-node", 2, TRAINEE, *arguments)
        assert run.succeeds()["attempt"] == 1
        return run

    return train


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from support.s3 import S3

    server = S3(tmp_path_factory.mktemp("s3"))
    with contextlib.closing(server):
        server.start()
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """With its keys and its endpoint in the environment."""
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return s3_server
