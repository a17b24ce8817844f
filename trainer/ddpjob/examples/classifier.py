"""A usual torchrun project: an MLP that classifies sequences of uneven length, with a schedule and an evaluation."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import ddpjob

FEATURES, CLASSES = 16, 4
Sample = tuple[torch.Tensor, int]


class Sequences(Dataset[Sample]):
    """Each sample is 3 to 12 noisy readings around the centre of its class."""

    def __init__(self, centres: torch.Tensor, count: int, augment: bool) -> None:
        self.labels = torch.randint(CLASSES, (count,)).tolist()
        lengths = torch.randint(3, 13, (count,)).tolist()
        self.readings = [
            centres[label] + 3 * torch.randn(n, FEATURES) for label, n in zip(self.labels, lengths, strict=True)
        ]
        self.augment = augment

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Sample:
        readings = self.readings[index]
        if self.augment:
            readings = readings + 0.3 * torch.randn_like(readings)
        return readings, self.labels[index]


def pad(samples: list[Sample]) -> dict[str, torch.Tensor]:
    return {
        "readings": nn.utils.rnn.pad_sequence([readings for readings, _ in samples], batch_first=True),
        "lengths": torch.tensor([len(readings) for readings, _ in samples]),
        "labels": torch.tensor([label for _, label in samples]),
    }


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, CLASSES))

    def forward(self, readings: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.layers(readings.sum(dim=1) / lengths[:, None])
        return scores


class Best:
    """A plain variable would start afresh on a resume, and a worse model could then replace the best."""

    def __init__(self) -> None:
        self.accuracy = 0.0

    def state_dict(self) -> dict[str, float]:
        return {"accuracy": self.accuracy}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.accuracy = state["accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=32, help="per worker")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    options = parser.parse_args()

    run = ddpjob.init(seed=0, precision=options.precision)

    centres = torch.randn(CLASSES, FEATURES)
    training, held_out = Sequences(centres, 2003, augment=True), Sequences(centres, 501, augment=False)
    loader = DataLoader(training, batch_size=options.batch_size, shuffle=True, collate_fn=pad)
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones=[4, 6], gamma=0.3)
    model, optimizer, loader, scheduler = run.prepare(model, optimizer, loader, scheduler, global_batch_size=64)
    evaluation = run.prepare(DataLoader(held_out, batch_size=100, collate_fn=pad), train=False)
    best = Best()
    run.register("best", best)

    for epoch in run.epochs(options.epochs):
        model.train()
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch["readings"], batch["lengths"]), batch["labels"])
            run.backward(loss)
            run.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            run.report(loss=loss)
        scheduler.step()

        model.eval()
        hits = []
        with torch.no_grad():
            for batch in evaluation:
                hits.append(model(batch["readings"], batch["lengths"]).argmax(dim=1) == batch["labels"])
        accuracy = int(run.gather(*hits).sum()) / len(held_out)  # a rank may have had no batch
        run.report(accuracy=accuracy)
        run.log.info(
            "epoch %d: accuracy %.4f, next learning rate %.1e", epoch + 1, accuracy, scheduler.get_last_lr()[0]
        )
        if accuracy > best.accuracy:
            best.accuracy = accuracy
            run.save("best")

    run.unwrap(model).load_state_dict(ddpjob.load_weights(run.output_dir / "checkpoints" / "best"))
    path = run.export(model, "classifier.safetensors")
    run.log.info("best accuracy %.4f, exported to %s", best.accuracy, path)


if __name__ == "__main__":
    main()
