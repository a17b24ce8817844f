"""A script that logs by itself keeps one W&B run and one TensorBoard folder through its attempts."""

import csv
import json

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.local import write_script

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1"}
# It resumes as if from a checkpoint of step 3, after a kill at step 6.
LOGS_EVERYWHERE = """
    import os, signal, socket, types
    attempt = int(os.environ["DDPJOB_ATTEMPT"])
    socket.gethostname = lambda: f"pod-{attempt}"

    import lightning.pytorch.loggers, pytorch_lightning.loggers, wandb
    from torch.utils.tensorboard import SummaryWriter
    from transformers.integrations import TensorBoardCallback

    writers = [SummaryWriter(), SummaryWriter(comment=f"-began-in-{attempt}"), SummaryWriter("shared")]
    callback = TensorBoardCallback()
    state = types.SimpleNamespace(is_world_process_zero=True, is_hyper_param_search=False)
    callback.on_train_begin(types.SimpleNamespace(output_dir="hf", to_json_string=lambda: "{}"), state, None)
    writers.append(callback.tb_writer)
    loggers = []
    for package in (lightning.pytorch, pytorch_lightning):
        for kind in (package.loggers.TensorBoardLogger, package.loggers.CSVLogger):
            loggers.append(kind("."))
            loggers[-1].log_hyperparams({"rate": 0.1})
    print("run", pytorch_lightning.loggers.WandbLogger().experiment.id)

    writers[0].add_scalar("score", attempt, 0)
    for step in range(1, 7) if attempt == 1 else range(4, 10):
        for writer in writers:
            writer.add_scalar("loss", attempt, step)
        for logger in loggers:
            logger.log_metrics({"loss": attempt}, step)
            if step % 3 == 0:
                logger.log_metrics({f"score{attempt}": attempt}, step)
            logger.save()
        if step % 3 == 0:
            writers[0].add_scalar("score", attempt, step // 3)
    if attempt == 1:
        for writer in writers:
            writer.flush()
        with open(f"{loggers[1].log_dir}/metrics.csv", "a") as cut_off:
            cut_off.write("1,")
        os.kill(os.getpid(), signal.SIGKILL)
"""
STARTS_RUNS = """
    import json, os, signal, wandb, torch.distributed as dist
    from pathlib import Path
    attempt, rank, runs = int(os.environ["DDPJOB_ATTEMPT"]), int(os.environ["RANK"]), {}
    dist.init_process_group("gloo")

    def note(what, run):
        runs[what] = run.id, run.settings.resume
        return run

    def finished(what, **options):
        note(what, wandb.init(**options)).finish()

    if rank == 0:
        finished("first", name=f"began in {attempt}")
        if attempt == 1:
            finished("fold 0", name="fold 0")
        finished("named", id="mine")
        finished("never", resume="never")
    run = note("last", wandb.init(name="fold 1", config={"attempt": 1}))
    note("again", wandb.init())
    if attempt == 2:
        run.config.update({"attempt": 2})
    Path(f"runs-{attempt}-{rank}.json").write_text(json.dumps(runs))
    dist.barrier()
    if attempt == 1:
        os.kill(os.getpid(), signal.SIGKILL)
"""


def curve(folder, tag="loss"):
    return [(each.step, each.value) for each in EventAccumulator(str(folder)).Reload().Scalars(tag)]


def test_every_logger_keeps_its_folder_and_has_each_step_once(start, tmp_path):
    (tmp_path / "lightning_logs/version_0").mkdir(parents=True)  # another job's
    run = start(write_script(tmp_path, LOGS_EVERYWHERE), env=OFFLINE)
    assert run.succeeds()["restarts"] == 1

    expected = [(step, 1 if step <= 3 else 2) for step in range(1, 10)]
    plain, commented = sorted(tmp_path.glob("runs/*"), key=lambda folder: len(folder.name))
    (trainers,) = tmp_path.glob("hf/runs/*")
    versions = sorted(tmp_path.glob("lightning_logs/*"))
    assert [folder.name for folder in versions] == [f"version_{number}" for number in range(5)]
    for folder in (plain, commented, tmp_path / "shared", trainers, versions[1], versions[3]):
        assert curve(folder) == expected, folder
    assert curve(plain, "score") == [(0, 1), (1, 1), (2, 2), (3, 2)], "it counts epochs, and begins above the loop"
    for folder in (versions[2], versions[4]):
        rows = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
        assert [(int(row["step"]), int(row["loss"])) for row in rows if row["loss"]] == expected
        assert [row["step"] for row in rows if row["score1"]] == ["3", "6"]
        assert [row["step"] for row in rows if row["score2"]] == ["6", "9"]
    first, second = (line for line in run.printed.splitlines() if line.startswith("run "))
    assert first == second


def test_each_wandb_run_of_each_rank_is_resumed_unless_the_script_has_chosen(start, tmp_path):
    run = start(script=write_script(tmp_path, STARTS_RUNS), workersPerNode=2, env=OFFLINE)
    assert run.succeeds()["restarts"] == 1

    before, after, others_before, others_after = (
        json.loads((tmp_path / f"runs-{attempt}-{rank}.json").read_text()) for rank in (0, 1) for attempt in (1, 2)
    )
    for what in ("first", "last"):
        assert after[what] == [before[what][0], "allow"]
    assert others_after["last"] == [others_before["last"][0], "allow"]
    assert len({before[what][0] for what in ("first", "fold 0", "last")} | {others_before["last"][0]}) == 4
    assert after["again"] == after["last"]
    assert before["named"] == after["named"] == ["mine", None]
    assert before["never"][0] != after["never"][0]
