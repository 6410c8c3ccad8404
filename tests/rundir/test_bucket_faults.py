"""Buckets that fail in part, and what a run asks of one that works."""

import json
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec.config
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from flowtrain.callbacks import ModelSaver
from flowtrain.rundir import lock
from flowtrain.rundir.storage import bucket, outage
from flowtrain.rundir.storage.locations import locate
from tests.helpers import hooks, trained, trainer, wait_until
from tests.rundir.servers import BUCKET, Proxy

pytestmark = pytest.mark.bucket


@pytest.fixture(autouse=True)
def _new_clients(monkeypatch):
    monkeypatch.setattr(lock, "_LEASE_SECONDS", 0.6)
    bucket._client.cache_clear()
    yield
    bucket._client.cache_clear()


@pytest.fixture
def proxy(s3, monkeypatch):
    with Proxy(s3) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.url)
        yield running


@pytest.fixture
def url():
    return f"s3://{BUCKET}/{uuid.uuid4().hex[:8]}"


def error(status, code):
    return status, f"<Error><Code>{code}</Code><Message>No.</Message></Error>".encode()


def test_a_bucket_that_reads_and_refuses_writes_ends_the_run_after_one_wait(
    proxy, url, monkeypatch, capsys
):
    def fill(self, metrics):
        if self.global_step == 6:
            self.trainer.checkpoints.best_value("none")  # which waits for the save under way
            proxy.instead = lambda method, path: method == "PUT" and error(507, "QuotaExceeded")

    monkeypatch.setattr(outage, "PATIENCE_SECONDS", 2)
    with pytest.raises(OSError, match=r"Could not save step 8.*QuotaExceeded.*quota"):
        trained(ModelSaver(), hooks(trigger_step=fill), log_dir=url)
    assert capsys.readouterr().out.count("Trying again") == 1
    assert trainer(log_dir=url).global_step == 4


@pytest.mark.parametrize("ask", ["exists", "read_bytes", "iterdir"])
def test_expired_credentials_are_named_at_once(proxy, url, ask):
    (file := locate(url) / "a").write_bytes(b"")
    proxy.instead = lambda method, path: error(400, "ExpiredToken")
    with pytest.raises(PermissionError, match="credentials have expired"):
        getattr(file, ask)()


def test_a_failure_to_refresh_googles_token_is_waited_out(gs, server, monkeypatch, capsys):
    from google.oauth2.credentials import Credentials

    granted = 200, {}, json.dumps({"access_token": "new", "expires_in": 1}).encode()
    server.respond = lambda request: granted
    names = {"refresh_token": "a", "client_id": "b", "client_secret": "c"}
    credentials = Credentials(None, token_uri=server.url, **names)
    monkeypatch.setitem(fsspec.config.conf, "gs", {"token": credentials, "project": "test"})
    monkeypatch.setattr("gcsfs.retry.is_retriable", lambda error: False)  # it would take 30 s
    (file := locate(f"gs://{BUCKET}/{uuid.uuid4().hex}")).write_text("kept")
    answers = iter([(400, {}, b"{}")] * 2)
    server.respond = lambda request: next(answers, granted)
    assert file.read_text() == "kept"
    assert next(answers, None) is None


def test_the_lease_is_renewed_while_uploads_hold_every_connection(proxy, url):
    def leases():
        return sum(method == "PUT" and ".lease" in path for method, path in proxy.requests)

    over, folder = threading.Event(), locate(url)
    proxy.instead = lambda method, path: "/large" in path and not over.wait(10) and None
    Path("large").touch()
    with lock.Lock(folder).held(), ThreadPoolExecutor(12) as threads:
        for number in range(12):
            threads.submit(bucket.Bucket().upload, Path("large"), folder / f"large{number}")
        try:
            wait_until(lambda: sum("/large" in path for _, path in proxy.requests) >= 10)
            before = leases()
            wait_until(lambda: leases() >= before + 2, seconds=5)
        finally:
            over.set()
    assert len(list(folder.glob("large*"))) == 12


def test_each_file_of_a_checkpoint_is_sent_once_and_never_copied(proxy, url):
    trained(ModelSaver(), log_dir=url)
    sent = [path for method, path in proxy.requests if method == "PUT" and "/step-8/" in path]
    assert len(sent) == len(bucket.Bucket().stamps(locate(url) / "checkpoints/step-8"))
    assert not [path for method, path in proxy.requests if method == "COPY" or "partial" in path]


class Hierarchical(DirFileSystem):
    """Like Google's hierarchical buckets, it makes folders as they are needed, and keeps them."""

    def __init__(self, **options):
        super().__init__(str(Path.cwd()), LocalFileSystem(auto_mkdir=True))

    def pipe_file(self, path, data, mode="overwrite"):
        super().pipe_file(path, data)

    def info(self, path):
        return super().info(path) | {"mtime": None}

    def ls(self, path, detail):
        return [entry | {"mtime": None} for entry in super().ls(path, detail=True)]

    def find(self, path, **options):
        found = super().find(path, **options)
        return {name: entry | {"name": name, "mtime": None} for name, entry in found.items()}


def test_a_hierarchical_bucket_is_left_with_no_empty_folder(monkeypatch):
    monkeypatch.setitem(bucket.CLIENTS, "gs", (__name__, "Hierarchical", "gcs"))
    trained(ModelSaver(1), log_dir="gs://folders/run", max_epoch=3)
    assert [path.name for path in Path("folders/run/checkpoints").iterdir()] == ["step-12"]
