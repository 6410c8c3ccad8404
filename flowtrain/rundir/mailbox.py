"""Commands for a run, as files in its folder, so that they reach it from any host."""

import json
import time
import uuid

from .storage import files
from .storage.locations import Location

CONTROL = "control"
VERBS = ("stop", "save", "eval", "set")


class Mailbox:
    """A queue of commands.

    A command is `<id>.command`, a line of text. `<id>.answer` replaces it once it is done.
    """

    def __init__(self, run_folder: Location) -> None:
        self._path = run_folder / CONTROL

    def post(self, command: str) -> str:
        self._path.mkdir(exist_ok=True)
        name = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}"
        files.write(self._path / f"{name}.command", command.encode())
        return name

    def waiting(self) -> dict[str, str]:
        """The commands that have no answer, oldest first."""
        found = {}
        for path in files.matching(self._path, "*.command"):
            try:
                if not path.with_suffix(".answer").exists():
                    found[path.stem] = path.read_text(errors="replace").strip()[:300]
            except FileNotFoundError:
                continue  # answered just now
        return found

    def answer(self, name: str, command: str, text: str, done: bool = True) -> None:
        content = json.dumps({"command": command, "answer": text, "done": done})
        files.write(self._path / f"{name}.answer", content.encode())
        (self._path / f"{name}.command").unlink(missing_ok=True)

    def answer_to(self, name: str) -> dict[str, str] | None:
        path = self._path / f"{name}.answer"
        return files.read_json(path, "Delete it.") if path.exists() else None

    def last_answers(self, count: int) -> list[dict[str, str]]:
        paths = files.matching(self._path, "*.answer")[-count:]
        return [files.read_json(path, "Delete it.") for path in paths]
