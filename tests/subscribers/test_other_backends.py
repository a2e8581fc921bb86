"""MLflow, remote folders, plugins and plain functions."""

import json
import math
import subprocess
import sys
import time
from contextlib import contextmanager

import fsspec
import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem
from moto.server import ThreadedMotoServer
from support.backends import LOADERS, board_scalars, csv_scalars
from support.jobs import free_port
from support.scripts import command, log, points
from support.waiting import wait_until

from busylog import Bus, ConfigError, DeliveryError, HParams, Image, Log, Metrics, Subscriber, Text
from busylog.subscribers import Console, Csv, Jsonl, MLflow, TensorBoard, TextLog, WandB
from busylog.testing import check_subscriber

READ_MLFLOW = """
import json, sys, mlflow
client = mlflow.MlflowClient("sqlite:///" + sys.argv[1])
[run] = client.search_runs([client.get_experiment_by_name("busylog").experiment_id])
def history(key): return sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, key))
series = {key: history(key) for key in run.data.metrics}
print(json.dumps([run.info.status, series, run.data.params, run.data.tags]))
"""


@pytest.mark.slow
def test_mlflow_on_sqlite(run_dir):
    with Bus(run_dir, [MLflow()], strict=True) as bus:
        bus.emit(HParams({"lr": 0.1, "many": dict.fromkeys(map(str, range(150)), 1)}))
        log(bus, range(2500))
        bus.emit(Metrics({"acc@1": 1, "acc_1": 2, "nan": math.nan}, 0))
        bus.emit(Text("../note", "hi"))
        bus.emit(Image("picture", np.ones((8, 8))))
        bus.flush(None)
    with pytest.raises(KeyError), Bus(run_dir, [MLflow()]) as bus:
        bus.emit(HParams({"lr": 0.2}))
        log(bus, [2500])
        assert bus.flush(None).ok
        raise KeyError
    output = subprocess.check_output([sys.executable, "-c", READ_MLFLOW, run_dir / "mlflow.db"])
    status, series, params, tags = json.loads(output.splitlines()[-1])
    assert (status, list(map(tuple, series["loss"]))) == ("FAILED", points(range(2501)))
    assert (series["acc_1"], series["acc_1_step"], math.isnan(series["nan"][0][1])) == (
        [[0, 1]],
        [[0, 2]],
        True,
    )
    assert (len(params), params["lr"], tags["changed.lr"]) == (151, "0.1", "0.2")
    artifacts = {
        path.relative_to(path.parent.parent).as_posix(): path for path in run_dir.glob("mlflow/**/*.*")
    }
    assert (sorted(artifacts), artifacts["note/step-0.txt"].read_text()) == (
        ["note/step-0.txt", "picture/step-0.png"],
        "hi",
    )


@pytest.mark.parametrize("kind", [TensorBoard, WandB, Csv, Jsonl, Console, TextLog, MLflow])
def test_the_built_in_subscribers_conform(kind):
    check_subscriber(kind)


def test_one_that_trips_on_nan_does_not(impatient):
    class Rounding(Subscriber):
        accepts = (Metrics,)

        def write(self, events):
            [round(value) for event in events for value in event.values.values()]

    with pytest.raises(AssertionError, match="Rounding does not conform"):
        check_subscriber(Rounding)


@contextmanager
def s3_server(port):
    """What it stores outlives it, so a second one takes up where the first stopped."""
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    try:
        yield
    finally:
        server.stop()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_s3_through_outages_and_a_rewind(run_dir, tmp_path, patient, monkeypatch):
    port = free_port()
    options = {"key": "a", "secret": "hush-hush", "endpoint_url": f"http://127.0.0.1:{port}"}
    options["config_kwargs"] = {"retries": {"max_attempts": 0}}
    remote = fsspec.filesystem("s3", **options, use_listings_cache=False)
    subscribers = [kind(dir="s3://bucket/run", storage_options=options) for kind in (TensorBoard, TextLog)]
    with s3_server(port):
        remote.mkdir("bucket")
        bus = Bus(run_dir, subscribers, strict=True)
        log(bus, range(10))
        bus.emit(Log("before"))
        bus.flush(None)
    log(bus, range(10, 30))
    bus.emit(Log("during"))
    with pytest.raises(DeliveryError):
        bus.flush(0)  # It goes on in the background.
    wait_until(lambda: all(each.errors for each in bus.stats().subscribers.values()))
    with s3_server(port):
        bus.flush(None)
        bus.rewind(20)
        log(bus, [20])
        bus.flush(None)
    log(bus, [21])
    bus.emit(Log("at the end"))
    with pytest.raises(DeliveryError):
        bus.close(1)
    assert "TensorBoard was skipped" in command("sync", run_dir, code=1).stderr
    for name, option in (
        ("ACCESS_KEY_ID", "key"),
        ("SECRET_ACCESS_KEY", "secret"),
        ("ENDPOINT_URL", "endpoint_url"),
    ):
        monkeypatch.setenv(f"AWS_{name}", options[option])
    with s3_server(port):
        for backend in ("tensorboard", "text_log"):
            command("sync", run_dir, "--to", backend, "-o", "dir=s3://bucket/run")
        command("sync", run_dir)
        remote.get("bucket/run/", str(tmp_path / "fetched"), recursive=True)
    for loader in LOADERS:
        assert board_scalars(tmp_path / "fetched", loader) == {"loss": points(range(22))}
    text = "".join(path.read_text() for path in sorted((tmp_path / "fetched").glob("log.txt.*")))
    assert [line.split()[-1] for line in text.splitlines()] == ["before", "during", "end"]
    assert b"hush" not in (run_dir / "journal.busylog").read_bytes()


def test_a_slow_store_gets_batches_and_each_byte_once(run_dir, tmp_path):
    opened = []

    class Slow(LocalFileSystem):
        protocol = "slow"

        @classmethod
        def _strip_protocol(cls, path):
            return str(path).removeprefix("slow://")

        def _open(self, path, *arguments, **options):
            time.sleep(0.05)
            opened.append(path)
            return super()._open(path, *arguments, **options)

    fsspec.register_implementation("slow", Slow, clobber=True)
    subscriber = TensorBoard(f"slow://{tmp_path}/remote")
    subscriber.process = False
    with Bus(run_dir, [subscriber], strict=True) as bus:
        for first in range(0, 10_000, 2500):
            log(bus, range(first, first + 2500))
            bus.flush()
    [local] = run_dir.rglob("*tfevents*")
    assert len(opened) == len(set(opened)) == 4
    assert (
        b"".join(path.read_bytes() for path in sorted((tmp_path / "remote").iterdir())) == local.read_bytes()
    )
    assert board_scalars(tmp_path / "remote") == {"loss": points(range(10_000))}


def test_plugins_are_found_by_name_and_a_broken_one_troubles_only_who_names_it(
    run_dir, tmp_path, monkeypatch
):
    (site := tmp_path / "site" / "plug-1.0.dist-info").mkdir(parents=True)
    (site / "METADATA").write_text("Name: plug\nVersion: 1.0\n")
    (site / "entry_points.txt").write_text(
        "[busylog.subscribers]\ncount = plug:Count\nbroken = nowhere:Thing\n"
    )
    (site.parent / "plug.py").write_text(
        "import busylog\nclass Count(busylog.Subscriber):\n def __init__(self, times): self.times = times\n"
        " def write(self, events): print(len(events) * self.times)"
    )
    monkeypatch.syspath_prepend(site.parent)
    monkeypatch.setenv("PYTHONPATH", str(site.parent))
    with Bus.from_config(
        {"run_dir": run_dir, "subscribers": {"count": {"times": 1}, "broken": False}}
    ) as bus:
        log(bus, range(3))
    assert bus.stats().subscribers["Count"].delivered == 3
    replay = ("sync", run_dir, "--to", "count", "-o", "times=2")
    assert (command(*replay).stdout.split()[0], "up to date" in command(*replay).stdout) == ("6", True)
    with pytest.raises(ConfigError, match=r"'broken'.*nowhere"):
        Bus.from_config({"run_dir": None, "subscribers": ["broken"]})
    assert "broken, count" in command("sync", run_dir, "--to", "other", code=1).stderr.replace(
        "count, broken", "broken, count"
    )


def test_functions_and_patterns(run_dir):
    seen, awaited = [], []

    async def keep(event):
        awaited.append(event)

    with Bus.from_config({"run_dir": run_dir, "subscribers": {"csv": {"only": "val/*"}}}) as bus:
        bus.emit(Metrics({"val/early": 1}))
        bus.subscribe(seen.append, only=["val/*", "lr"])
        bus.subscribe(keep)
        for event in (
            Metrics({"loss": 1, "val/loss": 2}),
            Metrics({"x": 1}),
            Text("note", ""),
            HParams({}, name="x"),
        ):
            bus.emit(event)
    assert ([event.values for event in seen], len(awaited)) == ([{"val/loss": 2}, {}], 4)
    assert list(bus.stats().subscribers) == ["Csv", "append", "keep"]
    (run_dir / "metrics.csv").unlink()
    command("sync", run_dir)
    assert list(csv_scalars(run_dir / "metrics.csv")) == ["val/early", "val/loss"]
