"""`Bus.capture_output`"""

import os
import pty
import subprocess
import sys

import pytest
from support import faults, scripts
from support.waiting import wait_until

import busylog
from busylog import Bus, Log
from busylog.output import transcript


def kept(run_dir):
    logs = (event for event in busylog.read(run_dir).events() if isinstance(event, Log))
    return [(event.logger, line) for event in logs for line in event.message.split("\n")]


def test_prints_are_kept_masked_and_folded_and_shown_once(run_dir):
    source = """
        from tqdm import tqdm
        out = sys.stdout
        with Bus(run_dir) as bus:
            bus.capture_output(), bus.capture_output()
            print("\\x1b[1mone\\x1b[0m", "api_key=", end="")
            print("abcd1234efgh5678")
            for _ in tqdm(range(3), "outer", mininterval=0, bar_format="{desc} {n}"):
                for _ in tqdm(range(50), "inner", mininterval=0, leave=False): pass
            if not (child := os.fork()):
                print("in a child", "write" in vars(out), flush=True)
                os._exit(0)
            os.waitpid(child, 0)
            print("unfinished", end="")
        print(" after", sys.stdout is out, "write" in vars(out))
    """
    printed = scripts.run(source, run_dir, env={"PYTHONUNBUFFERED": "1"}).stdout
    assert (
        printed
        == "\x1b[1mone\x1b[0m api_key=abcd1234efgh5678\nin a child False\nunfinished after True False\n"
    )
    lines = [pair for pair in kept(run_dir) if pair[1].strip()]
    assert lines == [("stdout", "one api_key=***"), ("stderr", "outer 3"), ("stdout", "unfinished")]
    assert [line for line in (run_dir / "log.txt").read_text().split("\n") if line.strip()] == [
        line for _, line in lines
    ]


def test_a_terminal_and_pdb_are_as_without_it(run_dir):
    source = f"""
import sys, busylog
busylog.Bus({str(run_dir)!r}, []).capture_output()
answer = 42
breakpoint()
print("terminal", sys.stdout.isatty(), sys.stdout is sys.__stdout__, input("name? "))
"""
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with subprocess.Popen([sys.executable, "-c", source], **streams) as process:
        shown = b""
        for prompt, typed in (
            (b"(Pdb) ", b"p answer + 1\n"),
            (b"43", b"c\n"),
            (b"name? ", b"x\n"),
            (b"True x", b""),
        ):
            while prompt not in shown:
                shown += os.read(ours, 4096)
            os.write(ours, typed)
    os.close(ours), os.close(theirs)
    assert process.returncode == 0 and kept(run_dir)[-1] == ("stdout", "terminal True True x")


@pytest.mark.parametrize("length", [10, 100_000])
def test_a_flood_is_bounded_and_its_end_is_kept(run_dir, monkeypatch, capsys, length):
    monkeypatch.setattr(transcript, "MOST_AT_ONCE", 20_000)
    with Bus(run_dir, []) as bus:
        bus.capture_output()
        for number in range(2_000_000 // length):
            print(f"{number}".ljust(length, "."))
        print("the end")
    lines = [line for _, line in kept(run_dir)]
    assert lines[-1] == "the end" and any("skipped" in line for line in lines)
    assert sum(map(len, lines)) < 500_000


def test_another_ranks_last_words_come_with_its_death(run_dir):
    body = """
        if step == 0: bus.capture_output()
        if rank == 1 and step == 30:
            print("reading shard 7")
            wait_until(lambda: busylog.read(run_dir).why()["ranks"][1]["last_words"])
            os.abort()
    """
    with faults.job(run_dir, body) as job:
        assert dict(job.ended()["evidence"])["last words"] == "reading shard 7"


@pytest.mark.parametrize("console", ["auto", "off"])
def test_the_drop_in_sends_them_to_wandbs_logs(run_dir, console):
    source = f"""
        from busylog.integrations import wandb
        with wandb.init(dir=run_dir, settings={{"console": "{console}"}}) as run:
            print("epoch one is done")
            run.log({{"loss": 1.0}})
    """
    scripts.run(source, run_dir)
    [file] = wait_until(lambda: list(run_dir.glob("*/wandb/offline-run-*/*.wandb")))
    assert file.read_bytes().count(b"epoch one is done") == (console == "auto")


def test_a_proxy_of_tqdms_and_a_key_that_is_printed_slowly(run_dir, monkeypatch, capsys):
    from tqdm.contrib import DummyTqdmFile

    monkeypatch.setattr(sys, "stdout", DummyTqdmFile(sys.stdout))
    with Bus(run_dir, []) as bus:
        bus.capture_output()
        for line in (
            "-----BEGIN RSA PRIVATE KEY-----",
            "MIIEowIBAAKCAQEA7",
            "-----END RSA PRIVATE KEY-----",
            "done",
        ):
            print(line)
            bus.flush()
    assert [line for _, line in kept(run_dir)][1::2] == ["***", "done"]
