"""Logged pictures and texts, as files and in messages."""

import base64
import io
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from flowtrain._util import samples
from flowtrain.callbacks import (
    ConfusionMatrix,
    InferenceRunner,
    ModelSaver,
    SampleWriter,
    SendStat,
)
from tests.helpers import Crash, crash_at, flow, hooks, scripted, trained

PICTURE = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)


def logging(log, hook="trigger", **options):
    """It calls `log(monitors, step)`."""
    return hooks(**{hook: lambda self, *_: log(self.trainer.monitors, self.global_step)}, **options)


def steps_as_text(monitors, step):
    monitors.put_text("step", str(step))


def texts(pattern="*.txt"):
    return [path.read_text() for path in sorted(Path("run/samples").glob(pattern))]


def decoded(data):
    return np.array(Image.open(io.BytesIO(data)))


def test_any_name_gets_a_file_of_its_own_inside_the_folder():
    names = ["a/b", "a_b", "a%2Fb", "A/b", "..", "../../up", "/", "", "語 é", "\0\n", "\udc80"]
    names += ["語" * 300, "語" * 301]

    def log(monitors, step):
        for number, name in enumerate(names):
            monitors.put_text(name, f"{number}\r\n語")
        monitors.put_image("a/b", PICTURE)

    trained(
        logging(log, "before_train", phase="evaluate"),
        max_epoch=1,
        default_callbacks=[SampleWriter()],
    )
    files = list(Path("run/samples").iterdir())
    assert len({file.name.lower() for file in files}) == len(names) + 1
    assert {file.read_bytes() for file in files if file.suffix == ".txt"} == {
        f"{number}\r\n語".encode() for number in range(len(names))
    }
    (picture,) = Path("run/samples").glob("a%2Fb-step-000000-*.png")
    np.testing.assert_array_equal(Image.open(picture), PICTURE)
    assert os.listdir() == ["run"]
    trained(max_epoch=1, resume=False)
    assert not os.listdir("run/samples")


def test_the_files_are_bounded_and_span_the_run_across_a_resume(monkeypatch):
    def log(monitors, step):
        steps_as_text(monitors, step)
        monitors.put_text(f"new-{step:03}", str(step))

    monkeypatch.setattr(samples, "MOST_FILES", 120)
    for epochs in (1, 2):
        trained(ModelSaver(), logging(log, "trigger_step"), steps_per_epoch=150, max_epoch=epochs)
    for pattern, count in (("step-*", 50), ("new-*", 70)):
        steps = list(map(int, texts(pattern)))
        assert (len(steps), steps[0], steps[-1]) == (count, 1, 300)
        assert max(np.diff(steps)) <= 2 * 300 / count


def test_undone_steps_lose_their_samples_and_a_users_files_are_never_touched():
    with pytest.raises(Crash):
        trained(ModelSaver(), logging(steps_as_text, "trigger_step"), crash_at(7))
    assert texts() == list("1234567")
    mine = ["step-100.png", "step-step-000009-00000000.png"]
    for name in (*mine, ".partial-of-a-kill"):
        Path("run/samples", name).touch()

    def log_once(self, metrics):
        if not self.trainer.progress.rollbacks:
            self.trainer.monitors.put_text("abandoned", "x")
            if self.global_step == 6:
                self.trainer.request_rollback(6)

    trained(ModelSaver(), hooks(trigger_step=log_once))
    assert texts() == list("1234")
    trained(resume=False)
    assert sorted(os.listdir("run/samples")) == mine
    assert len(list(Path("run/previous").glob("*/samples/*"))) == 4


def test_a_failed_write_is_not_hidden():
    Path("run").mkdir()
    Path("run/samples").touch()
    with pytest.raises(FileExistsError, match="samples"):
        trained(logging(steps_as_text))


def test_a_webhook_gets_each_named_sample_once_and_whole(server):
    def log(monitors, step):
        monitors.put_text("unnamed", "x")
        if step == 4:
            monitors.put_text("poem", "語" * 5000)
            monitors.put_image("grid", PICTURE)

    for epochs in (2, 3):  # a resume still knows that they are not stats
        sender = SendStat(server.url, ["poem", "grid", "v"])
        trained(sender, logging(log), scripted("v", [1, 2, 3]), ModelSaver(), max_epoch=epochs)
    first, *later = server.posted()
    assert first["texts"] == {"poem": "語" * 5000}
    np.testing.assert_array_equal(decoded(base64.b64decode(first["pictures"]["grid"])), PICTURE)
    assert first["text"].startswith("v 1\n")
    assert "grid (picture)\npoem:\n語語" in first["text"]
    assert len(first["text"].encode()) < 2000
    assert [message["latest"] for message in server.posted()] == [{"v": 1}, {"v": 2}, {"v": 3}]
    assert not any({"texts", "pictures"} & one.keys() for one in later + server.posted("finished"))


def test_pictures_are_stacked_and_one_that_is_too_large_stops_no_other(server):
    def log(monitors, step):
        monitors.put_image("colour", PICTURE)
        monitors.put_image("grey", [[step, 9]])

    server.respond = lambda request: (413 if len(server.requests) == 1 else 200, {}, b"")
    names = ["colour", "grey"]
    trained(SendStat(f"ntfy://{server.host}/t", names, alerts=False), logging(log, provides=names))
    assert [request.method for request in server.requests] == ["PUT", "POST", "PUT"]
    sheet = decoded(server.requests[2].body)[..., :3]
    np.testing.assert_array_equal(sheet[:5], PICTURE)
    assert sheet[-1, :3].tolist() == [[8] * 3, [9] * 3, [255] * 3]


def test_samples_go_with_an_improvement_or_the_end(server):
    sender = SendStat(server.url, ["error", "step"], only_improved=True)
    trained(sender, scripted("error", [2, 3, 1, 4]), logging(steps_as_text), max_epoch=4)
    sent = server.posted() + server.posted("finished")
    assert [message["texts"]["step"] for message in sent] == ["4", "12", "16"]
    assert "MinSaver" not in Path("run/log.log").read_text()


def test_a_backslash_goes_before_its_picture_and_a_retry_does_not_repeat_it(server):
    def log(monitors, step):
        monitors.put_text("code", r"\newline")
        monitors.put_image("grid", PICTURE)

    server.respond = lambda request: (503 if len(server.requests) == 2 else 200, {}, b"")
    sender = SendStat(f"ntfy://{server.host}/t", ["code", "grid"], alerts=False)
    trained(sender, logging(log), max_epoch=1)
    assert [request.method for request in server.requests] == ["POST", "PUT", "PUT"]
    assert server.requests[0].json["message"].endswith("code:\n\\newline")


def test_a_stock_inferencers_samples_can_be_named_and_a_misspelling_is_refused(server):
    def train(name):
        runner = InferenceRunner(flow(), ConfusionMatrix(["a", "b", "<c>"]))
        trained(runner, SendStat(server.url, name), max_epoch=1)

    with pytest.raises(KeyError, match="Did you mean 'validation_confusion_picture'"):
        train("validation_confusion_pictur")
    train("validation_confusion")
    assert "<c>" in server.posted()[0]["texts"]["validation_confusion"]


def test_a_command_gets_a_text_only_in_its_environment():
    poem = logging(lambda monitors, step: monitors.put_text("poem", "$(touch pwned)"))
    commands = 'printf %s "$FLOWTRAIN_MESSAGE" > got', "echo {poem} > pasted"
    trained(*(SendStat(x, "poem", alerts=False) for x in commands), poem, max_epoch=1)
    assert Path("got").read_text() == "poem:\n$(touch pwned)"
    assert sorted(os.listdir()) == ["got", "run"]
    assert "{poem} is not a number" in Path("run/log.log").read_text()
