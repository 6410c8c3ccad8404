"""Two real processes on loopback, with two devices each."""

import contextlib
import json
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from flowtrain import ParamRestore, Predictor, init_distributed
from tests.helpers import (
    Mlp,
    arrays,
    assert_close,
    environment,
    flow,
    free_ports,
    numpy_loss,
    stats_rows,
)
from tests.loop.test_loaders import Loader
from tests.model import test_step_model
from tests.model.carrying import train_by_hand
from tests.parallel import data_job, job, open_job, own_loop_job, sampling_job, tuning_job


def launch(module=job, **options):
    """Each rank's exit status and output."""
    port = free_ports(1)[0]
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(2):
            command = [
                sys.executable,
                "-m",
                module.__name__,
                json.dumps({"rank": rank, "port": port, **options}),
            ]
            output = stack.enter_context(open(f"out-{rank}", "w"))
            ranks.append(
                subprocess.Popen(
                    command,
                    env=environment(JAX_COMPILATION_CACHE_DIR=""),
                    stdout=output,
                    stderr=output,
                )
            )
            stack.callback(ranks[-1].wait)
            stack.callback(ranks[-1].kill)
        statuses = [process.wait(200) for process in ranks]  # well below JAX's own five minutes
    return statuses, [Path(f"out-{rank}").read_text() for rank in range(2)]


def seen(rank):
    return json.loads(Path(f"rank-{rank}.json").read_text())


def alone(folder, sharded=True, devices=4, **options):
    run = job.build(folder, sharded, devices, **options)[0]
    run.train()
    return run


@pytest.mark.slow
def test_two_processes_sample_as_one_does():
    statuses, outputs = launch(sampling_job)
    assert statuses == [0, 0], outputs
    assert seen(0) == seen(1) == sampling_job.draws(log_dir="alone")
    assert len(set(map(str, seen(0)))) == 4


@pytest.mark.slow
def test_two_processes_get_the_packed_mixed_and_live_batches_of_one():
    statuses, outputs = launch(data_job)
    assert statuses == [0, 0], outputs
    for name, expected in data_job.seen("whole").items():
        assert len(set(expected)) == 9
        assert seen(0)[name] == pytest.approx(expected, rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("sharded", [True, False])
@pytest.mark.slow
def test_two_processes_give_the_answer_of_one(sharded, server):
    statuses, outputs = launch(sharded=sharded, url=server.url)
    assert statuses == [0, 0], outputs
    whole = alone("whole", sharded, devices=2 if sharded else 4)
    assert_close(seen(0)["params"], jax.tree.map(np.ndarray.tolist, whole.params))
    assert_close(stats_rows(), stats_rows("whole"), 2e-4)
    assert seen(0)["params"] == seen(1)["params"]
    assert seen(0)["fired"] == seen(1)["fired"] != []
    for rank in range(2):  # each loads its half of each batch; 43 leaves a tail that both need
        assert seen(rank)["loaded"] == [
            [i for i in range(64) if i % 16 // 8 == rank],
            [i for i in range(43) if i % 8 // 4 == rank or i >= 40],
        ]
    assert (len(server.posted()), len(server.posted("finished"))) == (3, 1)
    assert len(list(Path("run").glob("events.*"))) == 1
    assert "Finished" in outputs[0]
    assert "epoch" not in outputs[1]

    data, best = arrays(43, 9), Predictor(Mlp("nnx"), ParamRestore("run"))
    exact = numpy_loss(best(data)["logits"], data["label"]).mean()
    assert_close(stats_rows()[-1]["validation_loss"], exact, 1e-6)


@pytest.mark.slow
def test_sigterm_to_one_saves_both_at_one_step_and_they_resume_what_one_process_began():
    alone("run", devices=2, epochs=1)
    statuses, outputs = launch(fault="SIGTERM")
    assert statuses == [143, 143], outputs
    assert seen(0) == seen(1) == {"step": 7}
    assert Path("run/checkpoints/step-7").exists()
    assert launch()[0] == [0, 0]
    alone("whole")
    assert_close(stats_rows(), stats_rows("whole"), 2e-4)


@pytest.mark.slow
def test_after_sigkill_of_one_the_other_ends_and_one_process_resumes():
    statuses, outputs = launch(fault="SIGKILL")
    assert statuses[1] == -signal.SIGKILL
    assert statuses[0] != 0
    assert "probably died" in outputs[0]
    resumed = alone("run", devices=8)
    assert "Restored step 6" in Path("run/log.log").read_text()
    assert_close(resumed.state, alone("whole").state)


@pytest.mark.slow
def test_an_exception_in_one_ends_both_with_the_cause():
    statuses, outputs = launch(fault="raise")
    assert statuses == [1, 1], outputs
    assert "Process 1 failed: Crash: only here" in outputs[0]
    assert "Process 1 failed: Crash: only here" in Path("run/log.log").read_text()


@pytest.mark.slow
def test_both_roll_back_together():
    statuses, outputs = launch(fault="diverge")
    assert statuses == [0, 0], outputs
    assert "at step 8. Went back to step 6" in outputs[0]
    assert seen(0)["params"] == seen(1)["params"]
    assert [row["global_step"] for row in stats_rows() if np.isfinite(row["loss"])] == [
        *range(1, 13)
    ]


@pytest.mark.parametrize("sharded", [True, False])
@pytest.mark.slow
def test_extra_state_and_step_callbacks_through_a_pause_and_a_rollback(sharded):
    statuses, outputs = launch(open_job, sharded=sharded)
    assert statuses == [0, 0], outputs
    assert seen(0) == seen(1)
    assert seen(0)["steps"] == [6, 12]
    whole, data = open_job.build("whole", sharded, 4), [*flow(16 * 14)]
    expected = train_by_hand(whole.params, data[:8] + data[10:])
    assert_close(
        seen(0)["state"], jax.tree.map(lambda x: np.asarray(x).tolist(), [*expected]), 5e-5
    )
    whole.train()
    # `SetAgain` sets the momentum, which is then logged, whenever values happen to reach it.
    ours, theirs = ([row | {"momentum": 0} for row in stats_rows(x)] for x in ("run", "whole"))
    assert_close(ours, theirs, 2e-4)


@pytest.mark.slow
def test_frozen_weights_unfreezing_and_a_branch():
    statuses, outputs = launch(tuning_job)
    assert statuses == [0, 0], outputs
    assert seen(0) == seen(1)
    assert_close(seen(0), jax.tree.map(np.ndarray.tolist, tuning_job.train("whole").params))
    assert_close(stats_rows("run-branch"), stats_rows("whole-branch"), 2e-4)
    files = list(Path("run").glob("*/step-*/frozen/host.safetensors"))
    assert (len(files), len({file.stat().st_ino for file in files})) == (4, 1)


@pytest.mark.slow
def test_stop_training_in_one_stops_both_at_that_step():
    statuses, outputs = launch(fault="stop")
    assert statuses == [0, 0], outputs
    assert seen(0)["step"] == seen(1)["step"] == 7


@pytest.mark.parametrize(
    ("settings", "gpus"),
    [
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "SLURM_LOCALID": "0"}, None),
        ({"SLURM_STEP_TASKS_PER_NODE": "2,4"}, [1]),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x2)"}, [2, 3]),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2)", "CUDA_VISIBLE_DEVICES": "0"}, None),
    ],
)
def test_a_slurm_task_takes_its_part_of_the_nodes_gpus(settings, gpus, monkeypatch):
    from flowtrain.cluster import slurm

    common = {"SLURM_NODEID": "1", "SLURM_LOCALID": "1", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    for name, value in {**common, **settings}.items():
        monkeypatch.setenv(name, value)
    assert slurm._own_gpus() == gpus


def test_in_a_single_process_joining_does_nothing(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "2")  # as in a batch script that does not use srun
    init_distributed()
    init_distributed("127.0.0.1:1", 1, 0)
    assert not jax.distributed.is_initialized()
    with pytest.raises(ValueError, match="Give all of"):
        init_distributed(num_processes=2)


@pytest.mark.slow
def test_a_users_own_step_and_loader_give_their_own_loops_result_and_resume():
    for epochs in (1, 2):
        statuses, outputs = launch(own_loop_job, epochs=epochs)
        assert statuses == [0, 0], outputs
    assert "Restored step 3" in outputs[0]
    loader = Loader()
    wanted = test_step_model.by_hand([*loader, *loader])[0]
    assert seen(0) == seen(1)
    assert_close(seen(0)["params"], jax.tree.map(lambda x: x.tolist(), wanted.params))
    assert_close(seen(0)["validation_loss"], test_step_model.eval_step(wanted, arrays(21))["loss"])
    for as_stream in (False, True):
        statuses, outputs = launch(own_loop_job, epochs=3, seed_by_rank=True, as_stream=as_stream)
        assert all(statuses)
        assert "gives each process another batch" in outputs[0]
