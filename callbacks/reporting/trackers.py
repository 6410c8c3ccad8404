"""Monitors for experiment trackers. A resumed run goes on in the tracker's same run."""

import contextlib
import html
import io
import itertools
import re
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

from flowtrain._util.checks import optional_import
from flowtrain._util.filenames import file_name
from flowtrain._util.log import logger

from ..base import Event, Monitor, Record

_LONGEST_METRIC, _LONGEST_FOLDER = 250, 240


class _Tracker(Monitor):
    state_per_run = True

    def __init__(self) -> None:
        self._id: str | None = None
        self._outcome: Literal["finished", "interrupted", "failed"] = "interrupted"
        self._is_open = self._warned = False

    def _open(self) -> None:
        """Begins the tracker's run, or goes on in the one named by `_id`."""
        raise NotImplementedError

    def _close(self) -> None:
        """Ends the tracker's run with `_outcome`."""
        raise NotImplementedError

    def before_train(self) -> None:
        self._ensure_open()

    def _ensure_open(self) -> bool:
        """Another callback may log before our `before_train`. False if nothing may be sent."""
        if self.trainer.may_send and not self._is_open:
            self._open()
            self._is_open, self._outcome = True, "interrupted"
        return self._is_open

    @contextlib.contextmanager
    def _tolerant(self) -> Iterator[None]:
        """Once training has begun, a tracker's failure is one warning."""
        try:
            yield
        except Exception as error:
            if not self._warned:
                logger.warning(
                    "%s is losing values: %s.", type(self).__name__, type(error).__name__
                )
            self._warned = True

    def after_train(self) -> None:
        self._outcome = "finished" if self.trainer.progress.finished else "interrupted"

    def on_error(self, error: BaseException) -> None:
        self._outcome = "failed" if isinstance(error, Exception) else "interrupted"

    def on_close(self) -> None:
        if self._is_open:
            self._is_open = False
            with self._tolerant():
                self._close()

    def on_event(self, event: Event) -> None:
        if event.kind == "branch":
            self._id = None

    def state_dict(self) -> Any:
        return {"id": self._id}

    def load_state_dict(self, state: Any) -> None:
        self._id = state["id"]


class WandbMonitor(_Tracker):
    """Logs scalars, images, histograms and texts to Weights & Biases. It needs the "wandb" extra.

    A run that is paused, or stopped by a signal, is marked as preempted.

    Steps that are done again after a resume appear twice. If W&B's run has been deleted, a new one
    begins. W&B's record of the command line and the code is off, unless `settings=` turns it on.

    Args:
        **options: Passed to `wandb.init`, such as `project=`.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._wandb, self._options = optional_import("wandb", "wandb"), options
        self._session: Any = None

    def _open(self) -> None:
        name, folder = self.trainer.log_dir.name, self.trainer.local_path("wandb").parent
        settings = self._wandb.Settings(x_disable_meta=True, save_code=False)
        given = self._options.get("settings") or {}
        settings.update_from_settings(
            self._wandb.Settings(**given) if isinstance(given, dict) else given
        )
        options = {"name": name, "dir": folder, **self._options, "settings": settings}
        self._session = self._resumed(options) if self._id else self._wandb.init(**options)
        self._id = self._session.id
        # W&B's own step cannot go back, as a resume may.
        self._session.define_metric("*", step_metric="global_step")

    def _resumed(self, options: dict[str, Any]) -> Any:
        """With "allow", W&B would try to create a deleted run again, which its server refuses."""
        try:
            return self._wandb.init(**options | {"id": self._id, "resume": "must"})
        except self._wandb.errors.UsageError:
            logger.warning("W&B cannot resume its run %s, so a new one begins.", self._id)
        return self._wandb.init(**options | {"id": uuid.uuid4().hex[:8], "resume": "never"})

    def process_scalars(self, records: Sequence[Record]) -> None:
        for step, _, scalars in records:
            self._log(step, scalars.copy)

    def process_image(self, name: str, step: int, image: Any) -> None:
        self._log(step, lambda: {name: self._wandb.Image(image)})

    def process_histogram(self, name: str, step: int, counts: Any, edges: Any) -> None:
        self._log(step, lambda: {name: self._wandb.Histogram(np_histogram=(counts, edges))})

    def process_text(self, name: str, step: int, text: str) -> None:
        self._log(step, lambda: {name: self._wandb.Html(f"<pre>{html.escape(text)}</pre>")})

    def _log(self, step: int, values: Callable[[], dict[str, Any]]) -> None:
        if self._ensure_open():
            with self._tolerant():
                self._session.log({**values(), "global_step": step})

    def _close(self) -> None:
        session, self._session = self._session, None
        if self._outcome == "interrupted":
            session.mark_preempting()  # with an exit code of 0, it would still count as finished
        session.finish(exit_code=int(self._outcome != "finished"))


class MLflowMonitor(_Tracker):
    """Logs to MLflow. It needs the "mlflow" extra.

    Scalars are metrics. Images, histograms and texts are artifacts, named `<name>/step-<step>`.
    A name that MLflow would refuse is changed, and the log says to what. A run that is paused, or
    stopped by a signal, has the status KILLED until it is resumed.

    Steps that are done again after a resume appear twice.

    Args:
        experiment: The experiment's name. It is created if need be.
        tracking_uri: The server or store. By default, what MLflow's own settings say: the variable
            `MLFLOW_TRACKING_URI`, or else the file mlflow.db in the working directory.
    """

    state_per_run = True  # a class with its own `state_dict` must say so again

    def __init__(self, experiment: str = "Default", tracking_uri: str | None = None) -> None:
        super().__init__()
        self._mlflow = optional_import("mlflow", "mlflow")
        self._experiment, self._uri = experiment, tracking_uri
        self._client: Any = None
        self._metrics: dict[str, str] = {}  # from our names to MLflow's
        self._folders: dict[str, str] = {}

    def secrets_to_withhold(self) -> Sequence[str]:
        return re.findall(r"://[^/\s:]*:([^/\s]*)@", str(self._uri))

    def _open(self) -> None:
        uri = str(self._uri or self._mlflow.get_tracking_uri())
        try:
            self._client = self._mlflow.MlflowClient(uri)
            self._id = self._resumed_run() or self._new_run()
        except self._mlflow.MlflowException as error:
            problem = _without_login(f"Could not start a run in MLflow at {uri}: {error}")
            raise RuntimeError(
                f"{problem}\nCheck MLflowMonitor's experiment and tracking_uri."
            ) from None
        self._uploads = ThreadPoolExecutor(1, thread_name_prefix="flowtrain-mlflow")

    def _resumed_run(self) -> str | None:
        if self._id is None:
            return None
        try:
            if self._client.get_run(self._id).info.lifecycle_stage != "deleted":
                self._client.update_run(self._id, status="RUNNING")
                return self._id
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        logger.warning(
            "MLflow's run %s was deleted or is in another store, so a new one begins.", self._id
        )
        return None

    def _new_run(self) -> str:
        client, name = self._client, self._experiment
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        return str(client.create_run(experiment, run_name=self.trainer.log_dir.name).info.run_id)

    def process_scalars(self, records: Sequence[Record]) -> None:
        if not self._ensure_open():
            return
        new = {name for record in records for name in record.scalars} - self._metrics.keys()
        # A name that MLflow takes as it is has the first claim to itself.
        for name in sorted(new, key=lambda name: (_metric_name(name) != name, name)):
            self._metrics[name] = _unused(_metric_name(name), self._metrics.values())
            if self._metrics[name] != name:
                logger.info("In MLflow, the stat %r is named %r.", name, self._metrics[name])
        now, metric = int(time.time() * 1000), self._mlflow.entities.Metric
        metrics = [
            metric(self._metrics[name], value, now, step)
            for step, _, scalars in records
            for name, value in scalars.items()
        ]
        with self._tolerant():
            self._client.log_batch(self._id, metrics, synchronous=False)

    def process_image(self, name: str, step: int, image: Any) -> None:
        self._upload("log_image", image, name, step, "png")

    def process_histogram(self, name: str, step: int, counts: Any, edges: Any) -> None:
        content = {"counts": counts.tolist(), "edges": edges.tolist()}
        self._upload("log_dict", content, name, step, "json")

    def process_text(self, name: str, step: int, text: str) -> None:
        self._upload("log_text", text, name, step, "txt")

    def _upload(self, method: str, content: Any, name: str, step: int, suffix: str) -> None:
        """On a thread, since MLflow's client would hold training up until the upload is done."""
        if not self._ensure_open():
            return
        if name not in self._folders:
            self._folders[name] = _unused(_folder_name(name), self._folders.values())
        log, path = getattr(self._client, method), f"{self._folders[name]}/step-{step}.{suffix}"

        def upload() -> None:
            with self._tolerant():
                log(self._id, content, path)

        with self._tolerant():
            self._uploads.submit(upload)

    def _close(self) -> None:
        self._uploads.shutdown()
        status = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
        with contextlib.redirect_stdout(io.StringIO()) as links:  # they may hold a password
            self._client.set_terminated(self._id, status[self._outcome])
        print(_without_login(links.getvalue()), end="")

    def state_dict(self) -> Any:
        return {**super().state_dict(), "metrics": self._metrics, "folders": self._folders}

    def load_state_dict(self, state: Any) -> None:
        super().load_state_dict(state)
        self._metrics, self._folders = (dict(state.get(key, {})) for key in ("metrics", "folders"))


def _metric_name(name: str) -> str:
    """MLflow takes few characters, and only a name that is a relative path in its normal form."""
    parts = re.sub(r"[^\w./ -]", "_", name).split("/")
    path = "/".join("_" if part in ("", ".", "..") else part for part in parts)
    path = re.sub(r"^\.\.", "__", path)
    return path if len(path) <= _LONGEST_METRIC else f"{path[: _LONGEST_METRIC - 1]}_"


def _folder_name(name: str) -> str:
    return file_name(name).lstrip(".").encode()[:_LONGEST_FOLDER].decode(errors="ignore") or "_"


def _unused(name: str, taken: Collection[str]) -> str:
    """The name, numbered if another stat has it already."""
    numbered = (f"{name[:_LONGEST_FOLDER]}_{number}" for number in itertools.count(2))
    return next(option for option in itertools.chain([name], numbered) if option not in taken)


def _without_login(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)
