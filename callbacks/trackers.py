"""Monitors for experiment trackers. A resumed run goes on in the tracker's same run."""

import contextlib
import html
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from flowtrain._util.checks import optional_import
from flowtrain._util.filenames import file_name
from flowtrain._util.log import logger

from .base import Event, Monitor, Record


class _Tracker(Monitor):
    state_per_run = True
    _id: str | None = None
    _failed = _warned = False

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

    def on_error(self, error: BaseException) -> None:
        self._failed = isinstance(error, Exception)

    def on_event(self, event: Event) -> None:
        if event.kind == "branch":
            self._id = None

    def state_dict(self) -> Any:
        return {"id": self._id}

    def load_state_dict(self, state: Any) -> None:
        self._id = state["id"]


class WandbMonitor(_Tracker):
    """Logs scalars, images, histograms and texts to Weights & Biases. It needs the "wandb" extra.

    Args:
        **options: Passed to `wandb.init`, such as `project=`.
    """

    def __init__(self, **options: Any) -> None:
        self._wandb, self._options = optional_import("wandb", "wandb"), options
        self._session: Any = None

    def before_train(self) -> None:
        if self.trainer.is_chief:
            folder = self.trainer.log_dir
            resume = {"id": self._id, "resume": "allow"} if self._id else {}
            self._session = self._wandb.init(
                **{"name": folder.name, "dir": folder, **self._options, **resume}
            )
            self._id = self._session.id
            # W&B's own step cannot go back, as a resume may.
            self._session.define_metric("*", step_metric="global_step")

    def process_scalars(self, records: Sequence[Record]) -> None:
        with self._tolerant():
            for step, _, scalars in records:
                self._session.log({**scalars, "global_step": step})

    def process_image(self, name: str, step: int, image: Any) -> None:
        with self._tolerant():
            self._session.log({name: self._wandb.Image(image), "global_step": step})

    def process_histogram(self, name: str, step: int, counts: Any, edges: Any) -> None:
        with self._tolerant():
            histogram = self._wandb.Histogram(np_histogram=(counts, edges))
            self._session.log({name: histogram, "global_step": step})

    def process_text(self, name: str, step: int, text: str) -> None:
        with self._tolerant():
            page = self._wandb.Html(f"<pre>{html.escape(text)}</pre>")
            self._session.log({name: page, "global_step": step})

    def on_close(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            with self._tolerant():
                session.finish(exit_code=int(self._failed))


class MLflowMonitor(_Tracker):
    """Logs to MLflow. It needs the "mlflow" extra.

    Scalars are metrics. Images, histograms and texts are artifacts, named `<name>/step-<step>`.

    Args:
        experiment: The experiment's name. It is created if need be.
        tracking_uri: The server or store. By default, what MLflow's own settings say.
    """

    def __init__(self, experiment: str = "Default", tracking_uri: str | None = None) -> None:
        self._mlflow = optional_import("mlflow", "mlflow")
        self._experiment, self._uri = experiment, tracking_uri
        self._client: Any = None

    def before_train(self) -> None:
        if not self.trainer.is_chief:
            return
        self._client = client = self._mlflow.MlflowClient(self._uri)
        self._uploads = ThreadPoolExecutor(1, thread_name_prefix="flowtrain-mlflow")
        if self._id is None:
            found = client.get_experiment_by_name(self._experiment)
            experiment = (
                found.experiment_id if found else client.create_experiment(self._experiment)
            )
            self._id = client.create_run(experiment, run_name=self.trainer.log_dir.name).info.run_id
        else:
            client.update_run(self._id, status="RUNNING")

    def process_scalars(self, records: Sequence[Record]) -> None:
        now, metric = int(time.time() * 1000), self._mlflow.entities.Metric
        metrics = [
            metric(re.sub(r"[^\w./ -]", "_", name), value, now, step)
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
        client, path = self._client, f"{file_name(name).lstrip('.') or '_'}/step-{step}.{suffix}"

        def upload() -> None:
            with self._tolerant():
                getattr(client, method)(self._id, content, path)

        with self._tolerant():
            self._uploads.submit(upload)

    def on_close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            self._uploads.shutdown()
            with self._tolerant():
                client.set_terminated(self._id, "FAILED" if self._failed else "FINISHED")
