"""A script that knows nothing of ddpjob. Rank 0 saves to the output folder, and every rank resumes from there."""

import os
import shutil
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

output, notes = Path(os.environ["DDPJOB_OUTPUT_DIR"]), Path(sys.argv[1])
dist.init_process_group("gloo")
rank, attempt = dist.get_rank(), os.environ["DDPJOB_ATTEMPT"]
saved = sorted(output.glob("logs/checkpoints/epoch-*"), key=lambda folder: (folder / "state.pt").stat().st_mtime)
done, total = torch.load(saved[-1] / "state.pt") if saved else (0, torch.zeros(1))
(notes / f"start-{attempt}-{rank}").write_text(str(done))
for epoch in range(done + 1, 41):
    dist.all_reduce(part := torch.tensor([float(epoch)]))
    total += part
    if rank == 0:
        (output / "unfinished").mkdir(exist_ok=True)
        torch.save((epoch, total), output / "unfinished/state.pt")
        (output / "logs/checkpoints").mkdir(parents=True, exist_ok=True)
        (output / "unfinished").rename(output / f"logs/checkpoints/epoch-{epoch}")
        shutil.rmtree(output / f"logs/checkpoints/epoch-{epoch - 2}", ignore_errors=True)
        (notes / "progress").write_text(f"{os.getpid()} {epoch}")
    time.sleep(0 if (notes / "hurry").exists() else 0.5)
(output / f"total-{rank}.txt").write_text(str(int(total)))
(output / str(rank)).mkdir(exist_ok=True)
(output / f"{rank}/train.log").write_text("done")
