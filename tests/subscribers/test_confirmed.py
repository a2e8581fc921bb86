"""Whatever a service has not confirmed reaches it at the next sync or resume."""

import json
import shutil
import ssl
import subprocess
import threading
import time
from contextlib import contextmanager
from glob import glob
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from shlex import quote

import numpy as np
import psutil
import pytest
from support import scripts
from support.scripts import command, log, points
from support.waiting import wait_until
from support.wandb_server import serving

from busylog import Alert, Bus, File, Image
from busylog.subscribers import MLflow, WandB, Webhook

QUICK = {"x_file_stream_transmit_interval": 1}


def losses(service):
    return [(row["step"], row["loss"]) for row in service.rows if "loss" in row]


def services_of(run_dir):
    def is_ours(process):
        return str(run_dir) in (process.info["environ"] or {}).get("WANDB_DIR", "")

    return list(filter(is_ours, psutil.process_iter(["environ"])))


@pytest.mark.parametrize(("status", "thin", "then"), [(429, None, "sync"), (403, 1e-9, "resume")])
def test_rows_and_files_that_wandb_turned_down_come_once(tmp_path, monkeypatch, status, thin, then):
    run_dir = tmp_path / ("run" if then == "sync" else "lr=[0.1] 50%?#*é")
    for name in ("early", "late"):
        (tmp_path / name).write_text(name)
    with serving(monkeypatch) as service:
        bus = Bus(run_dir, [WandB(settings=QUICK, thin=thin)])
        log(bus, range(23))
        bus.emit(File("early", tmp_path / "early"))
        bus.emit(Image("picture", np.zeros((8, 8))))
        wait_until(lambda: bus.flush() and len(service.rows) >= 23 and service.artifacts)
        refused = []

        def fault(path, request):
            if path.endswith("file_stream") or "createArtifact(" in request.get("query", ""):
                refused.append(request)
                return status

        service.fault = fault
        log(bus, range(23, 50))
        bus.emit(File("late", tmp_path / "late"))
        wait_until(lambda: bus.flush() and "createArtifact(" in str(refused) and "loss" in str(refused))
        assert f"busylog sync {quote(str(run_dir))}" in bus.close(2 if status == 429 else None).problems[0]
        wait_until(lambda: not services_of(run_dir))
        service.fault, service.uploads = lambda path, request: None, []
        if then == "sync":
            command("sync", run_dir)
        else:
            Bus(run_dir, [WandB(thin=thin)], strict=True).close(None)
        assert (losses(service), service.artifacts) == (points(range(50)), ["early", "late"])
        assert any(name.startswith("media/images/picture") for name in service.uploads)
        assert "up to date" in command("sync", run_dir).stdout


def test_a_flush_does_not_cancel_a_slow_artifact(run_dir, monkeypatch):
    asked, flushed = threading.Event(), threading.Event()
    with serving(monkeypatch) as service, Bus(run_dir, [WandB()], strict=True) as bus:
        service.fault = lambda path, request: (
            "createArtifact(" in str(request) and (asked.set() or not flushed.wait())
        )
        bus.emit(File("slow", __file__))
        wait_until(asked.is_set)
        bus.flush(None)
        flushed.set()
    assert service.artifacts == ["slow"]


def test_a_rewind_does_not_hide_rows_that_were_turned_down(run_dir, monkeypatch):
    with serving(monkeypatch) as service, Bus(run_dir, [WandB(settings=QUICK)], strict=True) as bus:
        log(bus, range(10))
        wait_until(lambda: len(service.rows) == 10)
        refused = []
        service.fault = lambda path, request: path.endswith("file_stream") and not refused.append(1) and 403
        log(bus, range(10, 30))
        wait_until(lambda: refused)
        service.fault = lambda path, request: None
        bus.rewind(25)
        log(bus, range(25, 27))
        bus.flush(None)
    assert losses(service) == points(range(27))


def test_the_wandb_child_outlives_a_schedulers_signals_even_after_a_login(run_dir, monkeypatch):
    source = """
        import contextlib, psutil, wandb
        signals = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
        before = [signal.getsignal(number) for number in signals]
        wandb.login()
        bus = Bus(run_dir, [WandB()], strict=True)
        assert [signal.getsignal(number) for number in signals] == before
        ours = lambda: [p for p in psutil.Process().children(True) if "BUSYLOG_CHILD" in p.environ()]
        for step in range(2):  # The first comes as the child starts.
            for process in wait_until(ours):
                with contextlib.suppress(psutil.NoSuchProcess):  # The SDK also runs brief commands.
                    for number in signals: process.send_signal(number)
            log(bus, [step])
            bus.flush(None)
        wandb.teardown()
        print(bus.close(None).subscribers["WandB"].errors)
    """
    with serving(monkeypatch) as service:
        assert scripts.run(source, run_dir).stdout == "0\n"
    assert (losses(service), services_of(run_dir)) == (points(range(2)), [])


@contextmanager
def service_that(answer, tls=None):
    """`answer` gets the path and the request, and gives a status, headers and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            status, headers, body = answer(self.path, request)
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        do_GET = do_POST

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_mlflow_gets_the_rest_at_a_sync_which_says_so_until_then(run_dir, monkeypatch, impatient, capfd):
    metrics, status = [], [200]

    def answer(path, request):
        if path.endswith("log-batch"):
            metrics.extend((each["step"], each["value"]) for each in request["metrics"] if status[0] == 200)
            return status[0], {}, {}
        experiment = {"experiment_id": "1"}
        return 200, {}, {"experiment": experiment, "run": {"info": experiment | {"run_id": "a"}}}

    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with service_that(answer) as url:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url.replace("//", "//me:hush-hush@"))
        bus = Bus(run_dir, [MLflow()])
        log(bus, range(5))
        page = f"{url.rstrip('/')}/#/experiments/1/runs/a"
        assert bus.flush(None).subscribers["MLflow"].url == page
        assert f"View run at {page}" in capfd.readouterr().err
        status[0] = 429
        log(bus, [5])
        assert bus.close().problems[0].endswith(f"busylog sync {run_dir} --to mlflow")
        status[0] = 200
        assert "MLflow was skipped" in command("sync", run_dir, code=1).stderr
        synced = command("sync", run_dir, "--to", "mlflow")
        assert page in synced.stdout and "hush-hush" not in synced.stdout + synced.stderr
        command("sync", run_dir)
    assert metrics == points(range(6))


def test_a_webhook_waits_as_long_as_it_is_asked_to(run_dir):
    times = []

    def answer(path, request):
        times.append(time.monotonic())
        return (429, {"Retry-After": "1"}, {}) if len(times) == 1 else (200, {}, {})

    with service_that(answer) as url, Bus(run_dir, [Webhook(url)], strict=True) as bus:
        bus.emit(Alert("one"))
    assert (len(times), times[1] - times[0] >= 1) == (2, True)


def test_a_refused_alert_is_not_tried_again_until_a_sync(run_dir):
    posts, refused = [], ["two"]

    def answer(path, request):
        posts.append(title := request["text"].split()[-1])
        return 400 if title in refused else 200, {}, {}

    with service_that(answer) as url:
        bus = Bus(run_dir, [Webhook(url)])
        for title in ("one", "two", "three"):
            bus.emit(Alert(title))
        assert bus.close().problems == (
            "Webhook set aside 1 event that it always fails on. "
            f"To send them again, run: busylog sync {run_dir} --to webhook",
        )
        assert posts == ["one", "two", "three"]
        Bus(run_dir, [Webhook(url)], strict=True).close()
        sync = ("sync", run_dir, "--to", "webhook", "-o", f"url={url}")
        assert "set aside 1 event" in command(*sync, code=1).stderr
        refused.clear()
        assert "delivered 1 event" in command(*sync).stdout
        assert "up to date" in command(*sync).stdout
    assert posts == ["one", "two", "three", "two", "two"]


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """A server's context, whose certificate clients trust."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -keyout key -out cert"
    names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), *names.split()], cwd=tmp_path, check=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    return context


def redirects(status, place):
    return lambda path, request: (status, {"Location": place} if place else {}, {})


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_an_alert_is_posted_to_where_the_webhook_has_moved(run_dir, status):
    posts = []

    def answer(path, request):
        posts.append((path, request.get("text")))
        return (status, {"Location": "newest"}, {}) if path == "/new" else (200, {}, {})

    with (
        service_that(answer) as new,
        service_that(redirects(status, f"{new}/new")) as old,
        Bus(run_dir, [Webhook(old)], strict=True) as bus,
    ):
        bus.emit(Alert("one"))
    assert posts == [("/new", "[WARNING] run: one"), ("/newest", "[WARNING] run: one")]


@pytest.mark.parametrize("status", [302, 307])
def test_a_redirect_goes_to_https_and_never_back(run_dir, tls, status, impatient, warned):
    posts = []
    with (
        service_that(lambda path, request: posts.append(request) or (200, {}, {})) as insecure,
        service_that(redirects(status, f"{insecure}/hush"), tls) as secure,
        service_that(redirects(status, f"{secure}/hush")) as first,
    ):
        bus = Bus(run_dir, [Webhook(first)])
        bus.emit(Alert("one"))
        [problem] = bus.close().problems
    said = " ".join([problem, *warned()])
    assert (posts, "redirects to an insecure place" in said, "hush" in said) == ([], True, False)


@pytest.mark.parametrize("place", [None, "/hush", "file:///hush", "http://[hush"])
def test_a_redirect_that_leads_nowhere_is_a_problem(run_dir, place, impatient, warned):
    with service_that(redirects(301, place)) as url:
        bus = Bus(run_dir, [Webhook(url)])
        bus.emit(Alert("one"))
        [problem] = bus.close().problems
    assert "--to webhook" in problem and "hush" not in " ".join([problem, *warned()])


def test_discord_gets_its_own_format_and_the_text_stays_text(run_dir):
    posts = []
    with (
        service_that(lambda path, request: posts.append(request) or (200, {}, {})) as url,
        Bus(run_dir, [Webhook(f"{url}/api/webhooks/1/token")], strict=True) as bus,
    ):
        bus.emit(Alert("@everyone ```", "x" * 5000 + "end"))
    [post] = posts
    assert post["content"].startswith("```\n[WARNING] run: @everyone") and post["content"].endswith(
        "end\n```"
    )
    assert (post["content"].count("```"), len(post["content"]) <= 2000) == (2, True)
    assert post["allowed_mentions"] == {"parse": []}


def test_a_large_file_is_kept_until_wandb_has_confirmed_it(run_dir, monkeypatch):
    monkeypatch.setattr("busylog.capture.file_snapshot.SMALL_BYTES", 10)
    (checkpoint := run_dir.parent / "last.pt").write_bytes(bytes(100))
    with serving(monkeypatch) as service:
        service.fault = lambda path, request: "createArtifact(" in request.get("query", "") and 400
        bus = Bus(run_dir, [WandB(settings=QUICK)])
        bus.emit(File("last", checkpoint))
        checkpoint.unlink()
        # Path.glob raises if a folder goes while it looks.
        wait_until(lambda: bus.flush() and not glob("media/*/*", root_dir=run_dir))
        assert not bus.close().ok
        service.fault = lambda path, request: None
        Bus(run_dir, [WandB()], strict=True).close(None)
    assert (service.artifacts, list(run_dir.glob("artifacts/*"))) == (["last"], [])
