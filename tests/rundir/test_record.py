"""run.json and the copies of a run's code, with real scripts and real git."""

import importlib.metadata
import json
import os
import platform
import random
import shutil
import string
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from flowtrain.callbacks import ModelSaver
from flowtrain.rundir.record import launch
from flowtrain.rundir.storage.locations import locate
from tests.helpers import ROOT, Crash, hooks, injected, linear, python, trained, write_script
from tests.test_docs import blocks

RUN, WITHHELD = Path("run"), "<withheld>"
PLAIN = """
    from flowtrain.callbacks import ModelSaver

    def get_config(epochs: int = 1):
        return trainer(ModelSaver(), max_epoch=epochs, record_source=True)
"""


def launches(folder=RUN):
    return json.loads(Path(folder, "run.json").read_bytes())["flowtrain_launches"]


def everything():
    return b"\n".join(path.read_bytes() for path in RUN.rglob("*") if path.is_file())


def copy(number=-1):
    return (RUN / launches()[number]["script"]["copy"]).read_bytes()


def git(*arguments):
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    return subprocess.check_output(["git", *author, *arguments], text=True).strip()


def commit():
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "Code")
    return git("rev-parse", "HEAD")


@pytest.mark.slow
def test_a_plain_scripts_launches_are_all_kept_and_a_change_is_reported():
    script = write_script("""
        from flowtrain.callbacks import ModelSaver
        Path("script.py").write_text(Path("script.py").read_text() + "# edited meanwhile")
        model = linear(optimizer=injected(0.3, momentum=0.9))
        options = {"max_epoch": int(sys.argv[2]), "seed": 5, "record_source": True}
        trained(ModelSaver(), model=model, devices=2, **options)
    """)
    Path("library.py").write_text("a = 1\n")
    first, head = Path(script).read_bytes(), commit()
    Path("library.py").write_text("a = 2\n")
    words = ["--epochs", "1", "--optimizer", "adam", "--lr=0.3", "--sizes", "8", "4", "--fast"]
    words += ["--note", "naïve run, 2nd try", "--id", "007"]
    python(
        script,
        *words,
        SLURM_JOB_ID="41",
        PATH=os.path.dirname(shutil.which("git")),
        X="not-for-the-run",
    )
    shown = [WITHHELD if word in ("adam", "naïve run, 2nd try", "007") else word for word in words]
    assert launch.read(RUN) == (["python", os.path.abspath(script), *shown], os.getcwd())
    assert launch.settings(RUN) == {
        "epochs": 1,
        "optimizer": WITHHELD,
        "lr": 0.3,
        "sizes": [8, 4],
        "fast": True,
        "note": WITHHELD,
        "id": WITHHELD,
        "seed": 5,
        "batch_size": 16,
        "precision": "fp32",
        "accumulate": 1,
        "momentum": 0.9,
    }
    assert launch.script_has_changed(RUN)
    (one,) = launches()
    assert (one["slurm_job"], one["devices"], one["git"]["commit"]) == ("41", "2 cpu devices", head)
    assert one["packages"]["python"] == platform.python_version()
    for name in ("jax", "orbax-checkpoint", "pyyaml"):
        assert one["packages"][name] == importlib.metadata.version(name)
    assert b"not-for-the-run" not in everything()
    git("checkout", "library.py")
    git("apply", "--include=library.py", RUN / one["git"]["diff"])
    assert Path("library.py").read_text() == "a = 2\n"

    Path("site/optax-99.0.dist-info").mkdir(parents=True)
    Path("site/optax-99.0.dist-info/METADATA").write_text("Name: optax\nVersion: 99.0\n")
    second, path = Path(script).read_bytes(), os.pathsep.join([os.path.abspath("site"), *sys.path])
    out = python(script, "--epochs", "2", PYTHONPATH=path).stdout
    assert "the script has changed" in out
    assert f"optax was {importlib.metadata.version('optax')} and is now 99.0" in out
    assert (launches()[0], launches()[1]["step"]) == (one, 4)
    assert (copy(0), copy(1)) == (first, second)


def test_get_configs_settings_come_with_their_defaults(cli):
    script = write_script("""
        import dataclasses, enum
        from flowtrain.callbacks import ModelSaver

        @dataclasses.dataclass
        class Net:
            depth: int = 2
            sizes: tuple[int, int] = (4, 8)

        Loss = enum.Enum("Loss", ["l1", "l2"])

        def get_config(
            net: Net, name: str = "1e3", loss: Loss = Loss.l1, data: Path = Path("a/b"),
            clip: float = float("inf"), seed: int = 3, steps: int = 2, eos_token: str = "</s>",
        ):
            return trainer(ModelSaver(), seed=np.int64(seed), max_steps=steps)
    """)
    Path("big.yaml").write_text("loss: l2")
    assert cli("run", script, "--config", "big.yaml", "--net.depth", 5)[0] == 0
    assert launch.settings(RUN) == {
        "net.depth": 5,
        "net.sizes": [4, 8],
        "name": "1e3",
        "loss": "l2",
        "data": "a/b",
        "clip": "Infinity",
        "seed": 3,
        "steps": 2,
        "eos_token": "</s>",
        "max_epoch": 2,
        "precision": "fp32",
        "accumulate": 1,
        "batch_size": 16,
    }
    assert not launch.script_has_changed(RUN)
    assert "last launch" not in cli("run", script, "--steps", 3, "--net.depth", 5)[1]
    assert not (RUN / "source").exists()
    os.remove(script)
    assert launch.script_has_changed(RUN)
    assert (launch.settings(Path("none")), launch.script_has_changed(Path("none"))) == ({}, False)


def test_starting_over_moves_the_record_aside_and_leaves_the_users_files(cli):
    cli("run", write_script(PLAIN))
    before = launches()
    Path("run/source/notes.py").touch()
    trained(resume=False, model=linear(optimizer=injected(0.25)))
    (aside,) = Path("run/previous").iterdir()
    assert launches(aside) == before
    assert (aside / before[0]["script"]["copy"]).read_bytes() == Path("script.py").read_bytes()
    assert (len(launches()), launches()[0]["config"]["learning_rate"]) == (1, 0.25)
    assert Path("run/source/notes.py").exists()


# Each is spelled in another way, and none looks like a secret.
SECRETS = """
    import dataclasses
    from jsonargparse.typing import SecretStr
    from flowtrain.callbacks import ModelSaver, SendStat

    # SendStat("ntfy://hidden01", "loss"), or: curl -u me:hidden02
    LOGIN, DATABASE, LAB = ("me", "hidden03"), "postgres://me:hidden04@db/x", "hidden05"

    @dataclasses.dataclass
    class Store:
        password: str = "hidden06"
        apiKey: str = "hidden07"
        region: str = "north"

    def fail(self):
        try:
            {"hidden08": 1}["absent"]
        except KeyError as error:
            raise Crash(len("hidden09")) from error

    def get_config(
        store: Store, hub: SecretStr, to: str = "", suffix: str = "", pw: str = "", pin: int = 0,
        headers: dict = {"Authorization": "hidden10"}, hosts: list[dict] = [{"token": "hidden11"}],
        credentials: dict = {"a": "hidden12"}, webhook_url: str = "hidden13", chat: int = 0,
        optimizer: str = "sgd", lr: float = 0.1, db: str = DATABASE,
    ):
        callbacks = [
            SendStat(f"http://HOST/{LAB}-{suffix}/{chat}", "loss", secret="aGlkZGVuMTEx"),
            SendStat("true -u hidden14 {loss}", "loss"),
            SendStat(to, "loss"),
        ]
        return trainer(ModelSaver(), validation(), *callbacks, hooks(after_train=fail), max_epoch=1)
"""


def secrets_in(folder):
    words = b"hidden", b"aGlkZGVu", b"918273"
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    lines = [(path.name, line) for path in files for line in path.read_bytes().splitlines()]
    return [(name, line[:200]) for name, line in lines if any(word in line for word in words)]


@pytest.fixture
def with_secrets(server, monkeypatch):
    """A script and its flags, in a repository whose changes have secrets too."""
    script = write_script(SECRETS.replace("HOST", server.host).replace("hidden03", "hidden15"))
    Path("job.sh").write_text("export SERVICE=hidden16\n")
    Path("lab.yaml").write_text("suffix: hidden17\n")
    commit()
    write_script(SECRETS.replace("HOST", server.host))
    Path("job.sh").write_text("export SERVICE=hidden18\n")
    Path("lab.yaml").write_text("suffix: hidden19\n")
    monkeypatch.setenv("SERVICE", "hidden20")
    flags = ["--hub=hidden21", "--pw", "hidden22", "--store.apiKey", "hidden23", "--pin", "9182731"]
    flags += ["--chat", "9182732000", "--store.password", "hidden24", "--optimizer", "adam"]
    return script, "--config", "lab.yaml", *flags, f"--to={server.url}/hidden25"


def test_no_secret_reaches_a_file_of_a_run(cli, server, with_secrets):
    with pytest.raises(Crash):
        cli("run", *with_secrets, "--headers", '{"Cookie": "hidden26"}', "--webhook_url=hidden27")
    assert any("hidden05-hidden19" in request.path for request in server.requests)
    assert secrets_in(RUN) == []
    assert 'script.py", line 20, in fail' in (RUN / "log.log").read_text()
    kept = {"optimizer": "adam", "lr": 0.1, "store.region": "north", "hub": WITHHELD}
    assert launch.settings(RUN).items() >= kept.items()
    assert " M job.sh" in launches()[0]["git"]["status"]
    status, out = cli("eval", RUN)
    assert status == 1
    assert "--store.password '<withheld>' --optimizer adam '--to=<withheld>'" in out
    assert cli("eval", RUN, "--", "flowtrain", "run", *with_secrets)[0] == 0
    assert secrets_in(RUN) == []


@pytest.mark.slow
def test_no_secret_reaches_a_file_of_a_sweep(cli, with_secrets, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    goal = "--minimize", "validation_loss", "--dir", "sweep"
    assert cli("sweep", with_secrets[0], "--hub", "a,b", *goal)[0] == 1
    assert not list(Path("sweep").glob("hub=*"))
    cli("sweep", *with_secrets, "--lr", "0.1,0.2", *goal)
    assert "in fail" in Path("sweep/lr=0.1/output.log").read_text()
    assert secrets_in("sweep") == []


def test_a_urls_password_is_neither_recorded_nor_read_from_an_older_record(cli):
    script = write_script("""
        def get_config(db: str = "", more: list[str] = [], weights: dict = {}):
            return trainer(max_steps=1, default_callbacks=[])
    """)
    kept = ["https://me@host/a", "http://host:80/a@b", "hf://datasets/a@main"]
    urls = ["redis://:hidden@h", "s3://me:a/hidden@b", "jdbc:mysql://h/a?user=me&password=hidden"]
    flags = ["--db=pg://me:hidden1@h", "--db", "pg://me:p@hidden2@h/a"]
    flags += ["--more", json.dumps(kept + urls), "--weights", '{"ftp://me:hidden@h": 1}']
    assert cli("run", script, *flags)[0] == 0
    assert secrets_in(RUN) == []
    assert launch.settings(RUN).items() >= {"db": WITHHELD, "more": kept + [WITHHELD] * 3}.items()

    shutil.copytree(RUN, "old")
    older = launches()[0] | {"command": ["flowtrain", "run", "a.py", *flags]}
    older["settings"] |= {"db": flags[2], "more": urls}
    Path("old/run.json").write_text(json.dumps({"flowtrain_launches": [older]}, indent=1))
    shown = cli("diff", RUN, "old")[1] + cli("eval", "old")[1] + str(launch.settings(Path("old")))
    assert "the setting db cannot be compared" in shown
    assert "hidden" not in shown


def test_of_a_plain_scripts_flags_only_the_numbers_are_kept(monkeypatch):
    kept = ["--lr", "-1e-3", "-v", "--max-tokens", "64", "depth=3", "--fast=true"]
    texts = ["hidden1", "-phidden", "hidden=", "a=hidden", "--api-key", "9182731", "--to=hidden"]
    monkeypatch.setattr(sys, "argv", ["train.py", "9182732", "--a", "hidden=1", *kept, *texts])
    monkeypatch.setattr(sys, "orig_argv", [])
    monkeypatch.setattr(sys.modules["__main__"], "__file__", __file__, raising=False)
    trained(max_epoch=1)
    assert secrets_in(RUN) == []
    hidden = [*[WITHHELD] * 4, "--api-key", WITHHELD, f"--to={WITHHELD}"]
    assert launches()[0]["command"][-14:] == [*kept, *hidden]
    assert launch.settings(RUN).items() >= {"lr": -1e-3, "depth": 3, "to": WITHHELD}.items()


def test_eval_refuses_settings_that_are_not_the_runs(cli):
    script = write_script("""
        from flowtrain.callbacks import ModelSaver

        def get_config(fold: int = 0):
            return trainer(ModelSaver(), validation(8 + fold), max_epoch=1, log_dir=f"fold{fold}")
    """)
    Path("a.yaml").write_text("fold: 1")
    assert cli("run", script)[0] == cli("run", script, "--config", "a.yaml")[0] == 0
    Path("a.yaml").write_text("fold: 2")
    assert "fold was 1 and is now 2" in cli("eval", "fold1")[1]
    assert "fold was 1 and is now 0" in cli("eval", "fold1", "--", "flowtrain", "run", script)[1]
    assert not Path("fold1/eval").exists()
    assert cli("eval", "fold1", "--", "flowtrain", "run", script, "--fold=1")[0] == 0


@pytest.mark.parametrize("seed", range(3))
def test_a_secret_that_is_put_together_leaves_no_piece(cli, seed):
    rng = random.Random(seed)
    letters = rng.choice([string.ascii_lowercase, string.ascii_letters + string.digits + "_"])
    a, b, c = ("".join(rng.choices(letters, k=rng.randint(5, 9))) for _ in range(3))
    glue, quote = rng.choice(["", "-", "/", "."]), rng.choice("\"'")
    joined = rng.choice(
        [
            f'f"{{A}}{glue}{b}{glue}{{c}}"',
            f'A + "{glue}{b}{glue}" + c',
            f'"%s{glue}{b}{glue}%s" % (A, c)',
            f'"{glue}".join([A, "{b}", c])',
            f'"{{}}{glue}{b}{glue}{{}}".format(A, c)',
        ]
    )
    text = f"""
        A = "{a}"

        def get_config(c: str = "", arch: str = "resnet50"):
            held = hooks(secrets_to_withhold=lambda self: "chat://" + {joined})
            return trainer(held, max_steps=1, default_callbacks=[])
    """
    assert cli("run", write_script(text.replace('"', quote)), "--c", c)[0] == 0
    assert not [piece for piece in (a, b, c) if piece.encode() in everything()]
    assert launch.settings(RUN)["arch"] == "resnet50"


@pytest.mark.parametrize(
    ("first_line", "encoding", "newline"),
    [("# coding: latin-1", "latin-1", "\n"), ("", "utf-8-sig", "\r\n"), ("", "utf-8", "\r")],
)
def test_a_copy_keeps_the_scripts_bytes(cli, first_line, encoding, newline):
    text = f"{first_line}\nfrom tests.helpers import *\npassword = 'café-1'  # é\n"
    text = (text + textwrap.dedent(PLAIN)).replace("\n", newline)
    Path("ünï code.py").write_bytes(text.encode(encoding))
    assert cli("run", "ünï code.py")[0] == 0
    assert copy() == text.encode(encoding)


def test_without_git_only_that_part_is_missing(cli, monkeypatch):
    script = write_script(PLAIN)
    Path("table.txt").touch()
    head = commit()
    Path("table.txt").write_text("a row\n")
    assert cli("run", script)[0] == 0
    assert b"+a row" in (RUN / launches()[0]["git"]["diff"]).read_bytes()
    assert " M table.txt" in launches()[0]["git"]["status"]
    assert (
        f"commit was {head[:10]} and is now {commit()[:10]}" in cli("run", script, "--epochs=2")[1]
    )
    monkeypatch.setenv("PATH", "")
    assert cli("run", script, "--epochs=3")[0] == 0
    assert [one["git"] is None for one in launches()] == [False, False, True]


def test_a_notebook_has_a_record_but_no_command(monkeypatch):
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)
    Path("notes.ipynb").touch()
    head = commit()
    trained(seed=4)
    assert (launch.read(RUN), launches()[0]["script"]) == (None, None)
    assert (launch.settings(RUN)["seed"], launches()[0]["git"]["commit"]) == (4, head)


@pytest.mark.parametrize("damage", [lambda x: x[:200], lambda x: x.replace(b'"cwd"', b'"cd"')])
def test_a_damaged_record_is_kept_and_the_run_goes_on(damage, capsys):
    trained(ModelSaver(), max_epoch=1)
    (RUN / "run.json").write_bytes(damaged := damage((RUN / "run.json").read_bytes()))
    assert (launch.read(RUN), launch.settings(RUN)) == (None, {})
    assert trained(ModelSaver()).global_step == 8
    assert "run.json was damaged" in capsys.readouterr().out
    assert [path.read_bytes() for path in RUN.glob("*.damaged.json")] == [damaged]
    assert [one["step"] for one in launches()] == [4]


def test_a_failure_to_record_is_a_warning(capsys):
    assert trained(hooks(secrets_to_withhold=lambda self: {}["hidden"])).global_step == 8
    assert "not recorded in run.json: KeyError" in capsys.readouterr().out
    assert b"hidden" not in everything()
    (RUN / "run.json").write_text('{"mine": 1}')
    assert trained(resume=False).global_step == 8
    assert "is not flowtrain's" in capsys.readouterr().out
    assert (RUN / "run.json").read_text() == '{"mine": 1}'
    assert not (RUN / "source").exists()


@pytest.mark.bucket
@pytest.mark.filterwarnings("ignore:Sending a large body")
def test_in_a_bucket_it_is_kept_extended_and_moved_aside(cli, url):
    text = """
        from flowtrain.callbacks import ModelSaver

        def get_config(url: str, epochs: int = 1, resume: bool = True):
            options = {"log_dir": url, "resume": resume, "record_source": True}
            return trainer(ModelSaver(), max_epoch=epochs, **options)
    """
    assert cli("run", write_script(text), "--url", url)[0] == 0
    first, folder = Path("script.py").read_bytes(), locate(url)
    write_script(text + "    edited = True")
    assert launch.script_has_changed(folder)
    assert "the script has changed" in cli("run", "script.py", "--url", url, "--epochs=2")[1]
    assert launch.settings(folder).items() >= {"url": url, "epochs": 2}.items()
    assert cli("run", "script.py", "--url", url, "--resume=false")[0] == 0
    (aside,) = folder.glob("previous/*")
    old, new = (json.loads((one / "run.json").read_bytes()) for one in (aside, folder))
    assert [len(one["flowtrain_launches"]) for one in (old, new)] == [2, 1]
    assert (aside / old["flowtrain_launches"][0]["script"]["copy"]).read_bytes() == first
    assert len(list(folder.glob("source/*"))) == 1


@pytest.mark.bucket
@pytest.mark.filterwarnings("ignore:Sending a large body")
def test_the_how_to_for_buckets_runs_on_one(url, monkeypatch):
    monkeypatch.setenv("LOG_DIR", url)
    exec("\n".join(blocks(ROOT / "docs/how-to/bucket.md")), {"__name__": "example"})
    assert (locate(url) / "largest.csv").read_text().startswith("30,")
    assert not Path("train_log").exists()


@pytest.mark.bucket
@pytest.mark.filterwarnings("ignore:Sending a large body")
def test_a_run_in_a_bucket_is_compared_as_one_on_a_disk(cli, url):
    for folder, rate in ((url, 0.1), ("same", 0.1), ("other", 0.2)):
        trained(ModelSaver(), model=linear(optimizer=injected(rate)), log_dir=folder, max_epoch=1)
    text = cli("diff", url, "other")[1]
    assert text.replace(url, "same") == cli("diff", "same", "other")[1]
    assert "learning_rate was 0.1 and is now 0.2" in text
    assert "at step 4, 1 of 1 layers differ" in text
