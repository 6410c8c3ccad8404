from pathlib import Path

import pytest

from flowtrain.cli.main import main
from tests.helpers import ROOT, stats_rows

COMMAND = ["run", str(ROOT / "examples/haiku_mlp.py")]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:haiku")
@pytest.mark.slow
def test_a_haiku_model_trains_from_yaml_and_resumes(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["flowtrain"])
    monkeypatch.syspath_prepend(".")  # so that the command's change to the path is undone
    with pytest.raises(SystemExit, match="0"):
        main([*COMMAND, "--help"])
    assert "--dropout" in capsys.readouterr().out
    options = ["--config", str(ROOT / "examples/haiku_mlp.yaml"), "--log_dir", "run"]
    for epochs in ("1", "4"):
        assert main([*COMMAND, *options, "--epochs", epochs]) == 0
    log = Path("run/log.log").read_text()
    assert "[128, 64]" in log
    assert "Restored step 29" in log
    assert stats_rows()[-1]["val-error"] < 0.1
