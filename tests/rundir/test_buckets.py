"""A run in a bucket, against an S3 server and a Cloud Storage emulator."""

import json
import os
import re
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from flowtrain import Branch, ParamRestore, Predictor, SaverRestore, SmartInit, export_weights
from flowtrain._util import samples
from flowtrain._util.stats_file import read_stats
from flowtrain.callbacks import (
    HumanHyperParamSetter,
    InferenceRunner,
    LayerStats,
    MinSaver,
    ModelSaver,
    SavePredictions,
)
from flowtrain.loop import control
from flowtrain.loop.stats import history
from flowtrain.rundir import lock, mirror
from flowtrain.rundir.storage import outage
from flowtrain.rundir.storage.locations import locate
from tests.checkpoint import experiment
from tests.helpers import (
    Crash,
    arrays,
    assert_close,
    assert_identical,
    crash_at,
    flow,
    hooks,
    injected,
    linear,
    python,
    stats_rows,
    trained,
    trainer,
    validation,
    wait_until,
    write_script,
)
from tests.parallel.test_processes import launch, seen
from tests.rundir import sharded_job
from tests.rundir.servers import KEY, SECRET
from tests.weights import test_flax_files

# aiohttp warns of each large upload by gcsfs, in a category that Python hides.
pytestmark = [pytest.mark.bucket, pytest.mark.filterwarnings("ignore:Sending a large body")]
only_s3 = pytest.mark.parametrize("storage", ["s3"], indirect=True)


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(control, "_POLL_SECONDS", 0.005)
    monkeypatch.setattr(lock, "_LEASE_SECONDS", 3.0)


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir() if path.is_dir())


def test_samples_are_thinned_undone_and_moved_aside_in_a_bucket(url, monkeypatch, cli):
    def log(self, metrics):
        self.trainer.monitors.put_text("val/é 1", f"<{self.global_step}>")

    def texts():
        return [path.read_text() for path in sorted(locate(url).glob("samples/*"))]

    monkeypatch.setattr(samples, "MOST_OF_A_NAME", 3)
    with pytest.raises(Crash):
        trained(ModelSaver(), hooks(trigger_step=log), crash_at(7), log_dir=url)
    assert texts()[::2] == ["<1>", "<7>"]
    assert cli("plot", url, "-o", "report.html")[0] == 0
    assert "&lt;7&gt;" in Path("report.html").read_text()
    before = texts()
    trained(ModelSaver(), log_dir=url)
    assert texts() == [text for text in before if text <= "<4>"]
    trained(log_dir=url, resume=False)
    assert not texts()


def test_a_rerun_adds_its_folder_to_a_bucket(url):
    done = trained(ModelSaver(), LayerStats(2), log_dir=url)
    for _ in range(2):
        done.rerun([LayerStats(2)], 4)
    steps, values = read_stats(locate(url) / "reruns" / "2")["grad_norm/w"]
    assert [*zip(steps, values, strict=True)] == done.monitors.get_history("grad_norm/w", 4)
    trained(log_dir=url, resume=False)
    assert not list(locate(url).glob("reruns/*/stats.jsonl"))


@pytest.mark.one_per_server
def test_a_broken_run_in_a_bucket_leaves_what_a_whole_one_leaves_on_a_disk(
    storage, url, monkeypatch
):
    monkeypatch.setattr(history, "_LONGEST_TAIL", 10)
    options = {"epochs": 4, "freeze": "hidden"}
    whole = experiment.build("whole", "linen", more=[crash_at(99)], **options)
    whole.train()
    with pytest.raises(Crash):
        experiment.build(url, "linen", more=[crash_at(18)], **options).train()
    resumed = experiment.build(Path(url), "linen", more=[crash_at(99)], **options)
    resumed.train()
    assert names(".") == ["whole"]
    assert resumed.monitors.get_history("loss") == whole.monitors.get_history("loss")
    copy = storage.download(url, "copy")
    assert experiment.outcome(copy) == experiment.outcome("whole")
    for store in ("checkpoints", "min-validation_error"):
        assert names(copy / store) == names(f"whole/{store}")
    assert (copy / "log.log").read_text().count("Batches of 8") == 2
    assert '"global_step": 16' in (copy / "stats.abandoned.jsonl").read_text()
    assert not list(Path(tempfile.gettempdir()).glob("flowtrain-copies-*/*/log.log"))


def test_weights_are_restored_exported_and_served_from_a_bucket(storage, url, cli):
    run = trained(ModelSaver(), validation(), MinSaver("validation_loss"), log_dir=url)
    whole = trained(max_epoch=3)
    for number, init in enumerate([SaverRestore(url), SmartInit(url), Branch(run.log_dir)]):
        later = trained(validation(), session_init=init, max_epoch=3, log_dir=f"later{number}")
        assert_identical(later.params, whole.params)
    export_weights(f"{url}/checkpoints/step-8", f"{url}/out/model.safetensors")
    assert cli("export", url, f"{url}/w.npz") == (0, f"Wrote {url}/w.npz.\n")
    exported = safetensors.numpy.load_file(storage.download(url, "copy") / "out/model.safetensors")
    assert_identical(exported, run.params)
    for source in ("min-validation_loss", "out", "out/model.safetensors", "w.npz"):
        predictor = Predictor(linear(), ParamRestore(f"{url}/{source}"))
        expected = arrays()["x"] @ np.asarray(run.params["w"])
        np.testing.assert_allclose(predictor(arrays())["logits"], expected, atol=1e-5)
    predictor.export(f"{url}/model.jax", arrays())
    assert (run.log_dir / "model.jax").stat().st_size > 100
    with pytest.raises(FileNotFoundError, match=f"{url}/absent"):
        export_weights(f"{url}/absent", "w.npz")


def test_the_checkpoints_of_orbax_and_flax_are_read_from_a_bucket(storage, url):
    test_flax_files.save_steps(9, 10)
    test_flax_files.save_msgpack(test_flax_files.weights(3), "steps/w.msgpack")
    for path in filter(Path.is_file, Path("steps").rglob("*")):
        storage.client().pipe_file(f"{url}/{path}", path.read_bytes())
    sources = "steps", "steps/9", "steps/w.msgpack"
    assert [test_flax_files.step_of(f"{url}/{source}") for source in sources] == [10, 9, 3]


def test_a_live_run_is_watched_and_steered_and_keeps_others_out(url, cli, monkeypatch):
    monkeypatch.setattr(mirror, "_PAUSE_SECONDS", 0.2)
    slow = hooks(trigger_step=lambda self, metrics: time.sleep(0.02))
    callbacks = ModelSaver(), validation(), HumanHyperParamSetter(), slow
    run = trainer(*callbacks, model=linear(optimizer=injected()), max_epoch=10**5, log_dir=url)
    with ThreadPoolExecutor(1) as thread:
        training = thread.submit(run.train)
        try:
            wait_until(lambda: "alive" in cli("status", url)[1] or training.done())
            answer = cli("ctl", url, "set", "learning_rate=1e-4", "--wait")[1]
            assert "learning_rate went from 0.1 to 0.0001" in answer
            with pytest.raises(RuntimeError, match=rf"Another live process \({os.getpid()} on"):
                trained(log_dir=url)
            (run.log_dir / "hyper.txt").write_text("learning_rate: 0.5")
            wait_until(lambda: "to 0.5" in (run.log_dir / "log.log").read_text())
            assert cli("plot", url, "-o", f"{url}/report.html")[0] == 0
        finally:
            assert cli("ctl", url, "stop", "--wait")[0] == 0
        training.result()
    assert f"{url}: stopped" in cli("status", url)[1]
    assert "validation_loss" in (run.log_dir / "report.html").read_text()


def test_a_dead_launch_is_no_obstacle_whatever_its_clock_said(url, cli):
    folder = trained(ModelSaver(), log_dir=url).log_dir
    (folder / ".lease-7").write_text("a last heartbeat")
    report = json.loads((folder / "status.json").read_text())
    report.update(state="alive", host="elsewhere", time=time.time() - 3600)
    (folder / "status.json").write_text(json.dumps(report))
    assert f"{url}: alive" in cli("status", url)[1]
    assert url in cli("ctl", folder.parent, "stop")[1]
    assert re.search(r"alive +my run\n", cli("status", folder.parent)[1])
    assert cli("plot", folder.parent, "-o", "report.html")[0] == 0
    assert "<td>alive</td><td>my run</td>" in Path("report.html").read_text()
    assert trained(ModelSaver(), log_dir=url, max_epoch=3).global_step == 12


@only_s3
def test_of_launches_that_start_at_once_one_gets_the_folder(url):
    def claim(_):
        try:
            with lock.Lock(locate(url)).held():
                time.sleep(2)
        except RuntimeError:
            return False
        return True

    with ThreadPoolExecutor(6) as threads:
        assert sum(threads.map(claim, range(6))) == 1


def test_a_run_whose_folder_was_taken_over_saves_nothing_there(url):
    def take_over(self, metrics):
        if self.global_step == 2:
            (self.trainer.log_dir / ".owner").write_text("another")

    with pytest.raises(RuntimeError, match="taken over"):
        trained(ModelSaver(), hooks(trigger_step=take_over), log_dir=url)
    assert not list(locate(url).glob("checkpoints/step-*/*"))


def test_starting_over_and_going_back_keep_the_earlier_files(storage, url):
    trained(ModelSaver(), log_dir=url, max_epoch=3)
    trained(ModelSaver(), log_dir=url, session_init=SaverRestore(f"{url}/checkpoints/step-4"))
    time.sleep(1)
    (locate(url) / "mine.txt").write_text("mine")
    trained(ModelSaver(), log_dir=url, resume=False, max_epoch=1)
    copy = storage.download(url, "copy")
    gone_back, started_over = sorted(copy.glob("previous/*"))
    assert names(gone_back / "checkpoints") == ["step-12", "step-8"]
    assert names(started_over / "checkpoints") == ["step-4.2", "step-8"]
    assert names(copy / "checkpoints") == ["step-4"]
    assert [len(stats_rows(folder)) for folder in (started_over, copy)] == [8, 4]
    assert (copy / "mine.txt").exists()
    assert trainer(session_init=SaverRestore(gone_back)).global_step == 12


def test_a_damaged_checkpoint_is_set_aside(storage, url, capsys):
    folder = trained(ModelSaver(), log_dir=url).log_dir
    (folder / "checkpoints/step-8/host.safetensors").write_bytes(b"garbled")
    resumed = trained(ModelSaver(), log_dir=url, max_epoch=3)
    assert "Using step-4 instead" in capsys.readouterr().out
    assert_identical(resumed.params, trained(max_epoch=3).params)
    assert "damaged-step-8" in names(storage.download(url, "copy") / "checkpoints")


def test_a_callbacks_own_files_reach_the_bucket_and_come_back(storage, url):
    def trigger(self):
        with self.trainer.local_path("mine/epochs.txt").open("a") as file:
            print(self.epoch_num, file=file)

    def build(epochs):
        runner = InferenceRunner(flow(8, 8), SavePredictions())
        return trainer(ModelSaver(), runner, hooks(trigger=trigger), log_dir=url, max_epoch=epochs)

    build(2).train()
    (run := build(3)).train()
    run.evaluate(flow(8, 8), SavePredictions(), prefix="test")
    with (run.log_dir / "notes.txt").open("w") as file:
        file.write("é")
    copy = storage.download(url, "copy")
    assert (copy / "mine/epochs.txt").read_text() == "1\n2\n3\n"
    assert (copy / "notes.txt").read_text() == "é"
    assert len(list(copy.glob("predictions/*.npz"))) == 4
    with pytest.raises(TypeError, match="local_path"):
        np.save(run.log_dir / "a.npy", 1)
    with pytest.raises(RuntimeError, match="only while the trainer trains"):
        run.local_path("late.txt")


def test_eval_scores_the_checkpoints_of_a_bucket(storage, url, cli):
    script = write_script("""
        from flowtrain.callbacks import ModelSaver
        def get_config(folder: str):
            return trainer(ModelSaver(), validation(), log_dir=folder)
    """)
    assert cli("run", script, "--folder", url)[0] == 0
    status, text = cli("eval", url)
    assert status == 0, text
    copy = storage.download(url, "copy")
    logged = [row["validation_loss"] for row in stats_rows(copy) if "validation_loss" in row]
    assert [row["validation_loss"] for row in stats_rows(copy / "eval")] == logged
    assert len(logged) == 2


@only_s3
def test_an_outage_beyond_all_patience_ends_the_run_with_the_cause(storage, url, monkeypatch):
    monkeypatch.setattr(outage, "PATIENCE_SECONDS", 1)

    def stop_server(self, metrics):
        if self.global_step == 10:
            self.trainer.checkpoints.best_value("none")  # which waits for the save under way
            storage.stop()

    try:
        with pytest.raises(OSError, match=r"Could not save step 12.*has failed a") as caught:
            trained(ModelSaver(), hooks(trigger_step=stop_server), log_dir=url, max_epoch=3)
    finally:
        storage.start()
    assert KEY not in "".join(traceback.format_exception(caught.value))
    monkeypatch.setattr(outage, "PATIENCE_SECONDS", 120)
    resumed = trainer(ModelSaver(), log_dir=url, max_epoch=3)
    assert resumed.global_step == 8
    resumed.train()
    assert_identical(resumed.params, trained(max_epoch=3).params)


@only_s3
def test_wrong_settings_fail_at_once_and_show_no_credential(storage, url):
    cases = [
        ("Access is denied", {"AWS_SECRET_ACCESS_KEY": f"{SECRET}x"}),
        ("Cannot use the bucket", {"AWS_ACCESS_KEY_ID": f"{KEY}\nx"}),
    ]
    for expected, settings in cases:
        done = python("-m", "flowtrain", "status", url, check=False, **settings)
        assert expected in done.stderr
        assert KEY not in done.stderr
        assert SECRET not in done.stderr


@pytest.mark.parametrize("storage", ["gs"], indirect=True)  # SeaweedFS would make the bucket
def test_a_bucket_that_does_not_exist_is_named(storage):
    with pytest.raises(OSError, match="Cannot write to log_dir gs://absent/run: No such bucket"):
        trained(log_dir="gs://absent/run")


@pytest.mark.parametrize(("storage", "fsdp"), [("s3", 4), ("gs", 1)], indirect=["storage"])
def test_two_processes_move_only_their_own_shards(storage, url, fsdp, capsys):
    statuses, outputs = launch(sharded_job, url=url, fsdp=fsdp)
    assert statuses == [0, 0], outputs
    assert "WARNING" not in "".join(outputs)
    state_bytes = 2 * 4 * 1024**2
    assert all(0.5 < seen(rank) / state_bytes < (0.8 if fsdp > 1 else 1.1) for rank in (0, 1))
    (whole := sharded_job.build("whole", 3, 2)).train()
    copy = storage.download(url, "copy")
    next(locate(url).glob("checkpoints/step-8/arrays/*/0.0")).unlink()
    for folder, step in ((copy, 8), (url, 4)):
        alone = sharded_job.build(folder, 3, 2)
        assert alone.global_step == step
        alone.train()
        assert_close(alone.state, whole.state)
    assert "0.0 is missing. Using step-4 instead" in capsys.readouterr().out


@only_s3
def test_a_step_is_replayed_from_a_buckets_checkpoint(storage, url):
    done = trained(ModelSaver(), log_dir=url)
    past = trainer(log_dir=url).replay(6)
    assert (past.matches_log, past.loss) == (True, done.monitors.get_history("loss")[5][1])
