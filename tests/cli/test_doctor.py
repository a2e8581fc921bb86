import errno
import fcntl
import json
import threading

import pytest
import torch
from click.testing import CliRunner
from support.gpu import simulated_only
from support.scripts import command
from support.simulated_gpu import driver

from busylog.cli import main
from busylog.devices import cuda, finding, slots
from busylog.tools import doctor as checks
from busylog.tools import gpu_checks


@pytest.fixture(autouse=True)
def empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("NETRC", raising=False)
    monkeypatch.setattr(finding, "known", {})


def doctor(*arguments, code=0):
    result = CliRunner().invoke(main, ["doctor", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def test_no_gpu_is_no_failure_and_nothing_is_left(tmp_path, monkeypatch):
    for name, value in {"CUDA_VISIBLE_DEVICES": "", "RANK": "3", "WORLD_SIZE": "8"}.items():
        monkeypatch.setenv(name, value)
    output = command("doctor", tmp_path / "runs" / "[red]a\x1b").stdout
    assert all(words in output for words in ("torch 2.", "rank 3 of 8", "none that torch can use", "passed"))
    assert ("\x1b" in output, len(output.splitlines()) <= 24, list(tmp_path.iterdir())) == (False, True, [])


def test_a_folder_whose_locks_are_missing_or_do_nothing_has_a_lease(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    assert "lease" in doctor(tmp_path, "--json")["checks"]["lock"]["text"]
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    report = doctor(tmp_path, "--json")
    assert "lease" in report["checks"]["lock"]["text"]
    assert report["checks"]["sync"]["figures"]["seconds"] > 0


def test_a_folder_that_cannot_be_written_fails(tmp_path):
    (tmp_path / "file").touch()
    report = doctor(tmp_path / "file" / "run", "--json", code=1)
    assert report["checks"]["lock"]["text"].endswith(f"can't write in {tmp_path / 'file'}: Not a directory")


def test_it_finds_a_key_and_never_shows_it(tmp_path, monkeypatch):
    def has_key():
        report = doctor(tmp_path, "--json")
        assert "s3cret" not in json.dumps(report)
        return report["checks"]["wandb"]["figures"]["has_key"]

    (tmp_path / ".netrc").write_text("machine wandb.example login user password s3cret\n")
    assert not has_key()
    (tmp_path / ".config/wandb").mkdir(parents=True)
    (tmp_path / ".config/wandb/settings").write_text("[default]\nbase_url = https://wandb.example\n")
    assert has_key()
    (tmp_path / ".netrc").write_text("s3cret")
    assert not has_key()
    monkeypatch.setenv("WANDB_API_KEY", "s3cret")
    assert has_key()


def test_a_check_that_hangs_fails(monkeypatch):
    monkeypatch.setattr(checks, "PATIENCE_SECONDS", 0.01)
    finding = checks.attempt((released := threading.Event()).wait)
    released.set()
    assert (finding.ok, finding.has_hung) == (False, True)


@pytest.mark.cuda
def test_each_gpu_passes(tmp_path, monkeypatch, warned):
    if "Simulated" in torch.cuda.get_device_name():  # Its clock is the host's, which may be busy.
        monkeypatch.setattr(gpu_checks, "_TIMER_TOLERANCE", 0.9)
    monkeypatch.setenv("BUSYLOG_DISABLED", "1")
    lines = doctor(tmp_path).splitlines()
    rows = [line for line in lines if line.startswith("cuda:")]
    assert len(rows) == torch.cuda.device_count() and len(lines) <= 24 and warned() == []
    assert all(words in row for row in rows for words in ("one launch", "exact", "yes", "survives", "µs"))


def blocking(patch):
    patch.setattr(
        driver.Event, "record", lambda self, record=driver.Event.record: (record(self), driver.synchronize())
    )


FAULTS = {
    "values": lambda patch: patch.setattr(slots, "_copy_array", lambda slot, tensor: None),
    "no wait": blocking,
    "timer": lambda patch: patch.setattr(driver.Event, "elapsed_time", lambda self, end: 1.0),
    "graph": lambda patch: patch.setattr(cuda, "_RELAXED_CAPTURE_MODE", 0),
}


@pytest.mark.cuda
@simulated_only
@pytest.mark.parametrize("check", FAULTS)
def test_each_check_of_a_gpu_can_fail(check, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(gpu_checks, "_CYCLES", gpu_checks._CYCLES[:1])
    FAULTS[check](monkeypatch)
    assert not doctor(tmp_path, "--json", code=1)["gpus"]["cuda:0"][check]["ok"]


@pytest.mark.cuda
def test_the_public_copy_is_no_failure_but_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.delattr(torch, "_foreach_copy_")
    assert "cuda:0 copy: the one-launch copy is off (AttributeError" in doctor(tmp_path)
