"""System metrics, alerts and the webhook."""

import io
import json
import math
import random
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pynvml
import pytest
import torch
from support.backends import records
from support.device import on_device
from support.waiting import wait_until

from busylog import Alert, Bus, Config, HParams, Log, Metrics, Text
from busylog.events import Span
from busylog.subscribers import Console, SystemMetrics, WandB, Watch, Webhook
from busylog.testing import Recorder, check_subscriber


def alerts_for(events, **options):
    with Bus(None, [Watch(**options), recorder := Recorder()], strict=True) as bus:
        for event in events:
            bus.emit(event)
    return [(alert.level, alert.title, alert.text) for alert in recorder.of(Alert)]


def test_nan_is_one_alert_and_repeats_are_held_back():
    events = [Metrics({"a": math.nan, "b": math.inf}, step, wall_time=1 + 60 * step) for step in range(12)]
    assert alerts_for(events) == [
        ("error", "a and 1 more is not finite", "At step 0, it is nan."),
        (
            "error",
            "a and 1 more is not finite",
            "At step 10, it is nan. It happened 9 more times since the last alert.",
        ),
    ]


def test_a_spike_and_limits_but_not_a_noisy_curve():
    chance = random.Random(0)
    events = [
        Metrics({"train/loss": 1 + 4 * 0.99**step + chance.gauss(0, 0.1), "norm": 1}, step)
        for step in range(2000)
    ]
    assert alerts_for(events) == []
    events += [Metrics({"train/loss": 5, "norm": 500, "lr": 0}, 2000)]
    found = alerts_for(events, above={"no*": 100}, below={"lr": 1e-9})
    assert [title for _, title, _ in found] == ["train/loss has spiked", "norm and 1 more is past its limit"]


def timer_alerts(seconds, **options):
    watch, alerts = Watch(**options), []
    watch.open(SimpleNamespace(emit=alerts.append))
    timed = ({"time/step": each, "rate": 1 / each} for each in seconds)
    watch.write([Metrics(each, at, wall_time=60 * at, span=Span(0, 0)) for at, each in enumerate(timed)])
    return [(alert.title, alert.step) for alert in alerts]


def test_a_timer_that_becomes_twice_as_slow_is_one_alert():
    assert timer_alerts([5] + [0.1] * 99 + [0.21] * 500) == [("time/step has slowed", 129)]
    assert timer_alerts([0.2] * 100 + [0.09] * 100 + [0.2] * 100) == [("time/step has slowed", 229)]
    assert len(timer_alerts([0.1 + step / 10_000 for step in range(2000)])) == 1
    assert timer_alerts([0.1] * 100 + [0.21] * 100, slowdown=None) == []
    assert alerts_for([Metrics({"not a timer": 1 + 9 * (step > 99)}, step) for step in range(200)]) == []


def test_noise_pauses_and_microseconds_are_no_slowdown():
    chance = random.Random(0)
    assert timer_alerts([chance.lognormvariate(-2, 0.4) for _ in range(20_000)]) == []
    assert timer_alerts(([0.1] * 85 + [30] * 15) * 5) == []
    assert timer_alerts([1e-5] * 100 + [1e-4] * 100) == []


def test_silence_behind_a_hung_device_gives_the_main_threads_stack(run_dir, device):
    device.paused = True
    with Bus(run_dir, [Watch(silent_minutes=0.002), recorder := Recorder()]) as bus:
        bus.emit(Metrics({"loss": on_device(1.0)}))
        [alert] = wait_until(lambda: recorder.of(Alert))
        device.resume()
    assert alert.title.startswith("No event for")
    assert "test_silence_behind_a_hung_device" in alert.text


@contextmanager
def hook(*answers):
    """None stands for no answer at all."""
    posts, answers, over = [], list(answers), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if (code := answers.pop(0) if answers else 200) is None:
                over.wait()
                return
            posts.extend([body] * (code == 200))
            self.send_response(code)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/services/hush-hush", posts
        finally:
            over.set()
            server.shutdown()


def test_alerts_reach_everyone_once_and_the_url_is_written_nowhere(run_dir, warned, patient):
    file = io.StringIO()
    with (
        hook(200, None, 503, 429) as (url, posts),
        Bus(run_dir, [Webhook(url, timeout=2), Console(file=file), WandB()], strict=True) as bus,
    ):
        bus.emit(HParams(Config(hook=url, webhook={"url": "hush-hush"}, wandb={"api_key": "hush-hush"})))
        bus.emit(
            HParams({"a.apiKey": "hush", "uri": "db://me:hush@host", "storage_options": {"key": "hush"}})
        )
        bus.emit(Text("command", f"train.py {url}"))
        bus.emit(Log(f"posting to {url}"))
        bus.emit(Alert("first", "<!channel> & co", level="error"))
        bus.emit(Alert("second"))
        bus.flush()
    assert [post["text"] for post in posts] == [
        "[ERROR] run: first\n&lt;!channel&gt; &amp; co",
        "[WARNING] run: second",
    ]
    assert "ERROR Alert: first. <!channel> & co" in file.getvalue()
    assert [(r.alert.title, r.alert.level) for r in records(run_dir) if r.HasField("alert")] == [
        ("first", "ERROR"),
        ("second", "WARN"),
    ]
    written = b"".join(path.read_bytes() for path in run_dir.rglob("*") if path.is_file())
    assert (b"hush" in written, "hush" in file.getvalue() + "".join(warned()), bool(warned())) == (
        False,
        False,
        True,
    )


def test_the_watchers_conform():
    with hook() as (url, posts):
        for make in (Watch, SystemMetrics, lambda: Webhook(url)):
            check_subscriber(make)
    assert sum("loss is not finite" not in post["text"] for post in posts) == 2


@pytest.fixture
def six_gpus(monkeypatch):
    """Each is as many tens of percent busy as its index."""
    uuids = [f"GPU-{index}f{index}f-0000" for index in range(6)]

    def no_sensor(gpu):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    stand_ins = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: len(uuids),
        "nvmlDeviceGetUUID": uuids.__getitem__,
        "nvmlDeviceGetHandleByUUID": uuids.index,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUtilizationRates": lambda gpu: SimpleNamespace(gpu=10 * gpu),
        "nvmlDeviceGetMemoryInfo": lambda gpu: SimpleNamespace(used=3 << 30),
        "nvmlDeviceGetPowerUsage": lambda gpu: 250_000,
        "nvmlDeviceGetTemperature": lambda gpu, sensor: no_sensor(gpu),
    }
    for name, function in stand_ins.items():
        monkeypatch.setattr(pynvml, name, function)


def gpus_sampled():
    system = SystemMetrics()
    system.tick_interval = 0.01
    with Bus(None, [system, recorder := Recorder()], strict=True):
        wait_until(lambda: recorder.events)
    return [value // 10 for name, value in recorder.events[0].values.items() if name.endswith("/percent")]


@pytest.mark.parametrize(
    ("visible", "expected", "complaints"),
    [
        (None, [0, 1, 2, 3, 4, 5], 0),
        ("", [], 0),
        ("0,-1", [0], 0),
        ("2, 1,-1,3", [2, 1], 0),
        ("GPU-4f,GPU-1f1f-0000", [4, 1], 0),
        ("3,9,1", [3], 1),
        ("GPU-", [], 1),
    ],
)
def test_the_visible_gpus_are_those_that_cuda_sees(
    six_gpus, monkeypatch, warned, visible, expected, complaints
):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert (gpus_sampled(), len(warned())) == (expected, complaints)


def test_once_torch_has_started_cuda_its_order_is_matched_by_uuid(six_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: 0)
    cards = [SimpleNamespace(uuid="5f5f-0000"), SimpleNamespace(uuid="2f2f-0000")]
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    assert gpus_sampled() == [5, 2]


def test_system_metrics_come_on_a_time_axis_with_no_events(run_dir, monkeypatch, six_gpus):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    with Bus(run_dir, [SystemMetrics(every=1), recorder := Recorder()], strict=True):
        wait_until(lambda: len(recorder.events) >= 2)
    first, second, *_ = recorder.events
    assert (first.axis, first.step < second.step) == ("seconds", True)
    assert (
        first.values.items()
        >= {"system/gpu0/percent": 50, "system/gpu0/memory_gib": 3, "system/gpu0/watts": 250}.items()
    )
    assert all(
        first.values[f"system/{name}"] > 0
        for name in ("process_memory_gib", "memory_percent", "disk_free_gib")
    )
    assert ("system/bus_lag" in first.values, "system/gpu0/celsius" in first.values) == (True, False)


def test_an_alert_about_the_last_step_reaches_the_log(run_dir):
    with Bus(run_dir, [Watch(), Console(file=io.StringIO())], strict=True) as bus:
        bus.emit(Metrics({"loss": math.nan}))
    assert "Alert: loss is not finite" in (run_dir / "log.txt").read_text()
