import re
import urllib.request

import pytest

from support.local import write_script
from support.waiting import wait_for

# The pause stands before the forward pass, where the other rank first waits for batch norm's statistics.
SCRIPT = """
    import time, torch, ddpjob
    run = ddpjob.init()
    model = torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    model, optimizer, loader = run.prepare(model, optimizer, torch.utils.data.DataLoader(torch.rand(64, 1), 2))
    for x in run.steps(loader, 10**6):
        time.sleep(0.13 if run.rank == 1 and (run.output_dir / "slow").exists() else 0.1)
        model(x).mean().backward()
        optimizer.step()
"""


@pytest.mark.soak
def test_in_an_even_job_no_rank_is_named_and_one_that_becomes_30_percent_slower_is(start, tmp_path):
    run = start("--workers-per-node", 2, write_script(tmp_path, SCRIPT))
    wait_for(lambda: run.status.get("goodput", {}).get("usefulSeconds", 0) > 13, run.describe, interval=0.2)
    assert "Straggler" not in run.printed
    (run.output / "slow").touch()
    (straggler,) = wait_for(lambda: run.status["stragglers"], run.describe, interval=0.2)
    assert (straggler["rank"], straggler["pod"]) == (1, run.status["pods"][0]["name"])
    wait_for(lambda: f"Straggler: rank 1 on {straggler['pod']} takes" in run.printed, run.describe)
    scraped = urllib.request.urlopen(re.search(r"http://\S+", run.printed)[0], timeout=30).read().decode()
    own = dict(re.findall(r'^ddpjob_own_time_seconds\S+rank="(\d)"\S+ (.+)', scraped, re.MULTILINE))
    assert float(own["0"]) < float(own["1"])
