"""One `fit` call, for both clients."""

import pytest

SLOPE, INTERCEPT = 2, 1


def train(config):
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    import ddpjob

    run = ddpjob.init(seed=0)
    x = torch.linspace(-1, 1, 200).unsqueeze(1)
    loader = DataLoader(TensorDataset(x, SLOPE * x + INTERCEPT), batch_size=8, shuffle=True)
    model = nn.Sequential(nn.Linear(1, 16), nn.ReLU(), nn.Linear(16, 1))
    model, optimizer, loader = run.prepare(model, torch.optim.Adam(model.parameters(), lr=config["lr"]), loader)
    for epoch in run.epochs(config["epochs"]):
        own = []
        for inputs, targets in loader:
            loss = nn.functional.mse_loss(model(inputs), targets)
            run.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            own += inputs.flatten().tolist()
        shards = run.gather(own)
        run.report(loss=loss, epoch=epoch, workers=len(shards), samples=sum(map(len, shards)))
        run.save()
    with torch.no_grad():
        run.report(at_half=model(torch.tensor([[0.5]])))
    print("done on", run.rank)


def fit_and_check(client):
    result = client.fit(train, config={"lr": 0.02, "epochs": 12}, nodes=1, workers_per_node=3)
    assert result.metrics["at_half"] == pytest.approx(SLOPE * 0.5 + INTERCEPT, abs=0.05)
    assert result.metrics["loss"] < 0.005
    seen = [(row["step"], row["epoch"], row["workers"], row["samples"]) for row in result.history]
    assert seen == [(9 * (epoch + 1), epoch, 3, 200) for epoch in range(12)]
    assert result.history[-1] == {"step": 108, **result.metrics}
    assert result.checkpoint == f"{result.output_path}/checkpoints/step-108-a1"
    lines = {str(line) for line in client.logs(result.job.name) if "ddpjob" in line.text or "done" in line.text}
    assert lines == {f"[rank {rank}] done on {rank}" for rank in range(3)}
    return result
