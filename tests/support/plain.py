import json

import pytest

from support.trainee import SCRIPTS

PLAIN_DDP = SCRIPTS / "plain_ddp.py"
AWKWARD_ARGUMENTS = ["two words", "$(HOME)", "$$", "${local_rank}", "'\"; `id`", "", "--nodes", "naïve"]


def assert_trained_together(printed, workers):
    results = [json.loads(line.partition("RESULT")[2]) for line in printed.splitlines() if "RESULT" in line]
    assert sorted(result["rank"] for result in results) == list(range(workers)), printed
    assert len({result["slope"] for result in results}) == 1
    assert results[0]["slope"] == pytest.approx((workers + 1) / 2, abs=0.3)
    return results
