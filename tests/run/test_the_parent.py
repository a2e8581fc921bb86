"""`busylog run` as a process: nobody notices it, and it tells how the job ended."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pexpect
import psutil
import pytest
from support.backends import board_scalars, wandb_run
from support.scripts import hear, is_gone
from support.waiting import wait_until

import busylog

RUN = [sys.executable, "-m", "busylog", "run"]
PRELUDE = """\
import os, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)
def say(word): print(word, flush=True)
"""
LOGS = """
import wandb
run = wandb.init(id="job")
for step in range(5):
    wandb.log({"loss": step})
run.bus.flush(subscribers=False)
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def script(*parts):
    with open("train.py", "w") as file:
        file.write(PRELUDE + "".join(map(textwrap.dedent, parts)))
    return "train.py"


def run(*arguments, **options):
    return subprocess.run([*RUN, *arguments], capture_output=True, **{"text": True} | options)


@contextmanager
def started(*arguments, **options):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(
        [*RUN, *arguments], text=True, start_new_session=True, **pipes, **options
    ) as process:
        try:
            yield process
        finally:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)


def test_a_script_that_logs_nothing_runs_as_usual(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.its_own = True")
    source = """
        print(sys.argv, __name__, sys.its_own, sys.path, "busylog" in sys.modules, input())
        sys.stdout.flush()
        os.write(1, bytes(range(256)) * 1000)
        os.write(2, b"\\rno end")
        sys.exit(7)
    """
    arguments = [script(source), "--local", "--", "-h", "a b"]
    options = {"input": b"typed\n", "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    plain = subprocess.run([sys.executable, *arguments], capture_output=True, **options)
    ours = run(*arguments, text=False, **options)
    assert (ours.returncode, ours.stdout, ours.stderr) == (7, plain.stdout, plain.stderr)
    assert not (tmp_path / "runs").exists()
    assert (run("--", "sh", "-c", "exit 3").returncode, run("--", "no-such-command").returncode) == (3, 127)


def test_importing_busylog_patches_nothing():
    source = """
        import busylog.integrations.wandb, busylog.integrations.summary_writer, wandb
        from torch.utils.tensorboard import writer
        print(wandb.init.__module__, hasattr(wandb.init, "_is_busylogs"), writer.EventFileWriter.__module__)
    """
    printed = subprocess.run([sys.executable, script(source)], capture_output=True, text=True).stdout
    assert printed.split() == [
        "wandb.sdk.wandb_init",
        "False",
        "tensorboard.summary.writer.event_file_writer",
    ]


def test_a_terminal_stays_a_terminal():
    source = """
        signal.signal(signal.SIGWINCH, lambda *_: say(f"now {os.get_terminal_size().columns}"))
        say(f"{[os.isatty(each) for each in range(3)]} {os.get_terminal_size().columns}")
        say("hello " + input("name? "))
        count = 0
        while True:
            try:
                say(f"waiting {count}")
                input()
                break
            except KeyboardInterrupt:
                count += 1
        say(f"interrupted {count}")
    """
    terminal = pexpect.spawn(
        RUN[0], [*RUN[1:], script(source)], dimensions=(24, 97), timeout=100, encoding="utf-8"
    )
    terminal.expect_exact("[True, True, True] 97\r\nname? ")
    terminal.sendline("you")
    terminal.expect_exact("hello you\r\nwaiting 0")
    terminal.setwinsize(24, 60)
    terminal.expect_exact("now 60")
    terminal.sendintr()
    terminal.expect_exact("waiting 1")
    terminal.setwinsize(24, 61)  # The parent has dealt with Ctrl-C by the time that it deals with this.
    terminal.expect_exact("now 61")
    terminal.sendline("")
    terminal.expect_exact("interrupted 1\r\n")
    terminal.close()


def test_a_rare_signal_reaches_a_script_that_has_left_the_group():
    source = """
        os.setpgid(0, 0)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN])
        say("ready")
        sys.exit(signal.sigtimedwait([signal.SIGRTMIN], 60) and 5)
    """
    with started(script(source)) as process:
        hear(process, "ready")
        os.killpg(process.pid, signal.SIGRTMIN)
        assert process.wait() == 5


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_comes_once_whether_it_is_sent_to_the_parent_or_to_the_job(send):
    source = """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2])
        say("ready")
        while (number := signal.sigwait([signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2])) != signal.SIGUSR2:
            say(number.name)
        say(signal.sigpending() or "no more")
    """
    with started(script(source)) as process:
        hear(process, "ready")
        for number in (signal.SIGTERM, signal.SIGUSR1):
            send(process.pid, number)
            assert process.stdout.readline() == f"{number.name}\n"
        process.send_signal(signal.SIGUSR2)
        assert (process.communicate()[0], process.returncode) == ("no more\n", 0)


def test_killing_the_parent_kills_the_script_and_a_reader_that_leaves_stops_it():
    with started(script("say(os.getpid()); time.sleep(1000)")) as process:
        pid = int(process.stdout.readline())
        process.kill()
        wait_until(lambda: is_gone(pid))
    with started("--", "yes") as process:
        process.stdout.close()
        assert process.wait() == -signal.SIGPIPE


def test_what_the_command_leaves_running_goes_on_printing():
    with started("--", "sh", "-c", "exec 3<&0; (read line <&3; echo $line) &") as process:
        assert process.wait() == 0
        assert process.communicate("late\n")[0] == "late\n"


@pytest.mark.parametrize(
    ("ending", "code", "status", "verdict"),
    [
        (
            "import ctypes; os.write(2, b'native words\\n'); ctypes.CDLL(None).exit(3)",
            3,
            "failed",
            "exit code 3",
        ),
        ("os.write(2, b'native words\\n'); os.abort()", -6, "crashed", "an abort at train.py"),
        (
            "os.write(2, b'native words\\n'); os.kill(os.getpid(), 9)",
            -9,
            "crashed",
            "killed with SIGKILL, near step 4",
        ),
        ("os.write(2, b'native words\\n'); raise KeyError(1)", 1, "failed", "raised KeyError"),
    ],
)
def test_the_exit_settles_the_status_and_feeds_why(ending, code, status, verdict):
    result = run("--local", script("say('first, with api_key=hunter2hunter2hunter2')", LOGS, ending))
    found = busylog.read("runs/job")
    assert (result.returncode, found.status, len(found.scalars("loss"))) == (code, status, 5)
    assert verdict in found.why()["verdict"]
    kept = (found.run_dir / "output.log").read_text()
    assert "native words" in kept and "first, with api_key=***" in kept
    assert "native words" in dict(found.why()["evidence"])["last words"] or "Key" in verdict
    assert board_scalars(found.run_dir)["loss"] == [(step, step) for step in range(5)]


def test_a_crash_at_the_exit_fails_a_run_unless_the_script_had_closed_it():
    source = """
        import atexit, ctypes
        atexit.register(ctypes.CDLL(None).exit, 4)
        import busylog
        busylog.Bus("runs/closed", []).close()
        busylog.Bus("runs/open", [])
    """
    assert run(script(source)).returncode == 4
    assert [each.status for each in busylog.read_all("runs")] == ["finished", "failed"]
    assert "exit code 4" in busylog.read("runs/open").why()["verdict"]


def test_after_a_kill_the_parent_finishes_the_files_and_sends_the_alert():
    posts = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(200)
            self.end_headers()

    source = """
        from torch.utils.tensorboard import SummaryWriter
        writer = SummaryWriter("board")
        for step in range(5):
            writer.add_scalar("reward", step, step)
        run.bus.flush(subscribers=False)
        say(os.getpid())
        time.sleep(1000)
    """
    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hook = {"BUSYLOG_WEBHOOK_URL": f"http://127.0.0.1:{server.server_port}/hook"}
        with started(script(LOGS, source), env=os.environ | hook) as process:
            child = psutil.Process(int(process.stdout.readline()))
            for each in [child, *child.children(recursive=True)]:
                each.kill()
            errors = process.communicate()[1]
        server.shutdown()
    assert process.returncode == -9 and "killed with SIGKILL" in errors
    assert len(posts) == 1 and "killed with SIGKILL" in posts[0]
    assert board_scalars("board") == {"reward": [(step, step) for step in range(5)]}
    assert {row["loss"] for row in wandb_run("runs/job").rows} == set(range(5))
