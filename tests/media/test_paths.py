"""A path is resolved once, and may hold any character."""

from pathlib import Path

import pytest
from support.backends import csv_rows

import busylog
from busylog import Bus, Config, File, HParams, Log, Metrics, SubscriberError, load_config
from busylog.subscribers import Csv, Jsonl, TensorBoard, TextLog


@pytest.mark.parametrize(
    ("given", "found"),
    [
        ("~/out", "home/out"),
        ("~draft", "here/~draft"),
        *((name, f"here/{name}") for name in ("[实*] %d:\n", "\udcff")),
    ],
    ids=range(4),
)
def test_a_path_leads_where_it_did_when_it_was_given(tmp_path, run_dir, monkeypatch, warned, given, found):
    for folder in ("home", "here", "elsewhere"):
        (tmp_path / folder).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (source := tmp_path / f"{found}.yaml").write_text("a: 1")
    for step in range(2):
        monkeypatch.chdir(tmp_path / "here")
        assert load_config(f"{given}.yaml") == {"a": 1}
        subscribers = [
            TensorBoard(given, suffix="\n["),
            Csv(dir=given),
            Jsonl(dir=Path(given)),
            TextLog(dir=given),
        ]
        with Bus(run_dir, subscribers, strict=True) as bus:
            bus.emit(File("source", f"{given}.yaml"))
            monkeypatch.chdir(tmp_path / "elsewhere")
            for event in (Metrics({"a": 1}, step), Log("a line"), HParams(Config(out=Path(given)))):
                bus.emit(event)
    folder = tmp_path / found
    assert csv_rows(folder / "metrics.csv") == [["step", "a"], ["0", "1"], ["1", "1"]]
    assert (folder / "log.txt").read_text().count("a line") == 2
    assert (len(list(folder.glob("*.jsonl"))), len(list(folder.glob("*tfevents*")))) == (1, 1)
    assert [event.data for event in busylog.read(run_dir).events() if isinstance(event, File)] == [source] * 2
    assert (list(load_config(run_dir / "config.yaml")), list(Path().iterdir()), warned()) == (["out"], [], [])


@pytest.mark.parametrize("name", ["a\0.csv", "a\udcff.csv"], ids=range(2))
def test_a_name_that_is_not_text_is_refused_at_once(name):
    with pytest.raises(SubscriberError, match="name"):
        Csv(name)
