import os
import sys

import pytest
import torch

import ddpjob
from ddpjob.examples import data_parallel
from support.workers import on_one_worker, on_workers


def example(folder, strategy, epochs, workers=1):
    def train():
        sys.argv = ["", "--strategy", strategy, "--epochs", str(epochs)]
        data_parallel.main()

    on_workers(workers, train, DDPJOB_OUTPUT_DIR=folder)
    return ddpjob.load_weights(folder)


def test_checkpoints_go_from_data_parallel_to_ddp_on_two_workers_and_back(tmp_path):
    for strategy, epochs, workers in (("data_parallel", 1, 1), ("ddp", 2, 2), ("data_parallel", 3, 1)):
        mixed = example(tmp_path / "mixed", strategy, epochs, workers)
        torch.testing.assert_close(mixed, example(tmp_path / str(epochs), "ddp", epochs), atol=1e-6, rtol=0)
    assert (tmp_path / "mixed/train.log").read_text().count("resuming at step") == 2
    torch.testing.assert_close(mixed["linear.weight"], torch.tensor(data_parallel.TRUE_WEIGHTS), atol=0.01, rtol=0)


def test_several_workers_are_refused(tmp_path):
    with pytest.raises(ddpjob.Error, match="is one process that uses all its GPUs, and this job has 2 workers"):
        example(tmp_path, "data_parallel", 1, workers=2)


def test_a_scripts_own_choice_of_too_few_gpus_is_named(tmp_path):
    def train():
        os.environ["CUDA_VISIBLE_DEVICES"] = "3"
        ddpjob.init(output_dir=tmp_path)

    with pytest.raises(ddpjob.Error, match=r"CUDA_VISIBLE_DEVICES='3' leaves 1 for 2 worker\(s\)"):
        on_one_worker(train, DDPJOB_GPUS_PER_NODE=2, LOCAL_WORLD_SIZE=2)
