"""A run, or a comparison of several, as one web page that needs no network."""

import base64
import hashlib
import importlib.util
import math
import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from glob import escape
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from busylog._base.text import counted, matches
from busylog.errors import BusylogError, needs_extra
from busylog.reading.things import ALBUM
from busylog.tools import catalog, comparing, layout, lookup
from busylog.tools.charts import figure
from busylog.tools.charts.lines import Chart
from busylog.tools.charts.request import Request
from busylog.tools.page import samples
from busylog.tools.page.elements import Element, as_text, as_url, cut, table, tag
from busylog.tools.printing import alert_line

_PAGE_BYTES, _NOTEBOOK_BYTES = 16_000_000, 3_000_000
"""The room for charts and samples. With the rest, a page stays under what e-mail takes."""
_MOST_RUNS, _MOST_CHARTS, _MOST_SAMPLES, _MOST_ROWS, _LONGEST_NAME = 10, 48, 40, 200, 200
_POLICY = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"
_SCRIPT = """
addEventListener("input", ({target}) => {
  const slider = target.closest(".slider"), frames = slider.querySelectorAll(".frame");
  frames.forEach((frame, at) => { frame.hidden = at != target.value; });
  slider.querySelector("output").textContent = frames[target.value].title;
});
"""


def page_of(folders: dict[str, Path], patterns: Sequence[str] = (), room: int = _PAGE_BYTES) -> str:
    page = _Page(folders, patterns, room)
    title = cut(next(iter(folders)), _LONGEST_NAME) if len(folders) == 1 else counted(len(folders), "run")
    body = tag("body", tag("h1", title), *page.sections(), tag("script", _SCRIPT))
    digest = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
    policy = f"{_POLICY}; script-src 'sha256-{digest}'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", content=policy, **{"http-equiv": "Content-Security-Policy"}),
        tag("title", title),
        tag("style", files(__name__).joinpath("page.css").read_text()),
    )
    return f"<!doctype html>\n{as_text(tag('html', head, body, lang='en'))}\n"


def for_a_notebook(folders: dict[str, Path]) -> str:
    frame = tag(
        "iframe", sandbox="allow-scripts", width="100%", height=640, style="border: 0", title="busylog"
    )
    frame.set("srcdoc", page_of(folders, room=_NOTEBOOK_BYTES))
    return as_text(frame)


def _falls_far(chart: Chart) -> bool:
    """On a linear scale, the end of such a loss would be a flat line."""
    values = np.concatenate([line.y for line in chart.lines])
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    return lookup.better(chart.title) == "min" and bool(0 < low < high / 30)


class _Page:
    def __init__(self, folders: dict[str, Path], patterns: Sequence[str], room: int) -> None:
        self._patterns, self._room = patterns, room
        self._left_out: list[str] = []
        shown = dict(self._some(list(folders.items()), _MOST_RUNS, "run", lambda each: each[0]))
        entries = catalog.load(shown, with_detail=True)
        self._left_out += [f"{each.label}: {each.problem}" for each in entries if each.problem]
        self._entries = [each for each in entries if each.found]
        self._names = [cut(each, _LONGEST_NAME) for each in comparing.legends(self._entries)]
        known = lookup.union(
            [*each.metrics, *(one.name for one in each.things.named())] for each in self._entries
        )
        for pattern in patterns:
            lookup.matching(pattern, known, "name")

    def _some(self, items: list[Any], most: int, noun: str, name_of: Any = str) -> list[Any]:
        self._leave_out(list(map(name_of, items[most:])), noun)
        return items[:most]

    def _leave_out(self, names: list[str], noun: str, why: str = "") -> None:
        if names:
            some = ", ".join(cut(each, 60) for each in names[:8]) + (" and others" if len(names) > 8 else "")
            self._left_out.append(f"{counted(len(names), noun)}{why}: {some}.")

    def _wants(self, name: str) -> bool:
        return not self._patterns or matches(name, self._patterns)

    def sections(self) -> Iterator[Element]:
        yield from self._verdicts()
        parts = {
            "Curves": self._curves(),
            "Samples": self._samples(),
            "Scores": self._scores(),
            "Hparams": self._hparams(),
        }
        for heading, elements in parts.items():
            if found := list(elements):
                yield tag("section", tag("h2", heading), *found)
        if self._left_out:
            items = (tag("li", cut(each, 1000)) for each in self._left_out[:_MOST_ROWS])
            advice = (
                "busylog export -m PATTERN makes a page of chosen names, and busylog show prints any step."
            )
            yield tag("section", tag("h2", "Left out"), tag("ul", *items), tag("small", advice))
        yield tag("p", tag("small", f"Written by busylog on {time.strftime('%Y-%m-%d %H:%M %Z')}."))

    def _verdicts(self) -> Iterator[Element]:
        for entry, name in zip(self._entries, self._names, strict=True):
            assert entry.run
            verdict = cut(entry.run.why()["verdict"], 2000)
            if len(self._entries) == 1:
                yield tag("p", verdict, class_="verdict")
                yield from self._story(entry, name)
            else:
                yield tag(
                    "details", tag("summary", tag("strong", f"{name}: "), verdict), *self._story(entry, name)
                )

    def _story(self, entry: catalog.Entry, name: str) -> Iterator[Element]:
        assert entry.run and entry.found
        steps = [f"{axis} {step:,}" for axis, step in entry.found.steps().items()][:3]
        facts = [entry.status, *steps, entry.labels.group, ", ".join(entry.labels.tags)]
        yield tag("p", tag("small", cut(" · ".join(filter(None, facts)), 1000)))
        if entry.labels.note:
            yield tag("p", cut(entry.labels.note, 2000))
        alerts, attempts = entry.found.alerts[:2] + entry.found.alerts[2:][-2:], entry.run.attempts
        for alert in alerts:
            yield tag(
                "p", cut(alert_line(alert, attempts, alert.text.partition("\n")[0]), 2000), class_="alert"
            )
        if more := entry.found.alert_count - len(alerts):
            self._left_out.append(f"{counted(more, 'alert')} of {name}.")

    @cached_property
    def _metrics(self) -> list[str]:
        is_detail = {name: series.detail for each in self._entries for name, series in each.metrics.items()}
        names = lookup.union([lookup.headline_metrics(self._entries, 6), is_detail])
        if self._patterns:
            return list(filter(self._wants, names))
        self._leave_out([name for name in names if is_detail[name]], "statistic", " from inside the model")
        return [name for name in names if not is_detail[name]]

    def _curves(self) -> Iterator[Element]:
        if not (names := self._metrics):
            return
        if importlib.util.find_spec("matplotlib") is None:
            self._left_out.append(f"All curves, as {needs_extra('drawing', 'plot')}")
            return
        names = self._some(names, _MOST_CHARTS, "curve")
        request = Request(list(map(escape, names)), None, (0, math.inf), False, 1, (), 2 * _MOST_CHARTS)
        try:
            with np.errstate(all="ignore"):
                charts = request.charts(self._entries)
        except BusylogError as error:
            self._left_out.append(f"All curves, as {error}")
            return
        lines = {line.number: line.label for chart in charts for line in chart.lines}
        if len(lines) > 1:
            keys = (
                tag("span", tag("span", class_=f"key c{at % 10}"), cut(lines[at], _LONGEST_NAME))
                for at in sorted(lines)[:50]
            )
            yield tag("p", *keys, class_="legend")
        drawn, least = [], self._room // 2
        for at, chart in enumerate(charts):
            chart.is_log = _falls_far(chart)
            if self._room - len(url := as_url(figure.as_svg(chart), "image/svg+xml")) < least:
                self._leave_out([each.title for each in charts[at:]], "curve", ", for lack of room")
                break
            self._room -= len(url)
            title = cut(chart.title, _LONGEST_NAME)
            notes = (tag("p", tag("small", cut(each, 300))) for each in chart.notes[:3])
            drawn.append(tag("figure", tag("figcaption", title), tag("img", src=url, alt=title), *notes))
        yield tag("div", *drawn, class_="charts")

    def _samples(self) -> Iterator[Element]:
        found: dict[tuple[str, str, str], list[Any]] = {}
        for entry, name in zip(self._entries, self._names, strict=True):
            for logged in entry.things.named():
                if self._wants(logged.name):
                    found.setdefault(logged[:3], []).append((name, entry.things, logged))
        for table_name, _, axis in [key for key in found if key[1] == "Table"]:
            found.pop((table_name + ALBUM, "Image", axis), None)  # They are in its cells.
        for kind in dict.fromkeys(key[1] for key in found if key[1] not in samples.KINDS):
            self._leave_out([key[0] for key in found if key[1] == kind], kind.rpartition(":")[2].lower())
        keys = self._some(
            [key for key in found if key[1] in samples.KINDS], _MOST_SAMPLES, "sample", lambda key: key[0]
        )
        waiting = sum(len(found[key]) for key in keys)
        for key in keys:
            sliders = []
            for name, things, logged in found[key]:
                share, waiting = self._room // waiting, waiting - 1
                slider, size = samples.slider(things, logged, share, max(share, self._room // 2))
                self._room -= size
                if slider is None:
                    self._left_out.append(f"{logged.name} of {name}, which is too large or has no file.")
                else:
                    sliders.append(tag("div", tag("small", name) if len(self._entries) > 1 else None, slider))
            if sliders:
                yield tag("h3", cut(key[0], _LONGEST_NAME))
                yield tag("div", *sliders, class_="" if key[1] == "Table" else "beside")

    def _scores(self) -> Iterator[Element]:
        rows = []
        for entry, run in zip(self._entries, self._names, strict=True):
            rows += [
                [f"{name} (final)", run, layout.number(value), "", ""]
                for name, value in entry.results.items()
            ]
        for name in self._metrics:
            for entry, run in zip(self._entries, self._names, strict=True):
                if series := entry.metrics.get(name):
                    rows.append([name, run, *map(layout.number, (series.last, series.min, series.max))])
        kept = [0, 1, 2, 3, 4] if len(self._entries) > 1 else [0, 2, 3, 4]
        if rows := self._some(rows, _MOST_ROWS, "score", lambda row: row[0]):
            rows = [
                [cut(row[at], _LONGEST_NAME) for at in kept]
                for row in [["", "run", "last", "min", "max"], *rows]
            ]
            yield table(rows[0], rows[1:])

    def _hparams(self) -> Iterator[Element]:
        entries, differing = self._entries, comparing.differing(self._entries)
        names = self._some(
            lookup.union([differing, *(each.hparams for each in entries)]), 2 * _MOST_ROWS, "hparam"
        )
        if rows := [
            [name, *(each.hparam_text(name) for each in entries)] for name in names if name in differing
        ]:
            yield table(["", *self._names], ([cut(cell, _LONGEST_NAME) for cell in row] for row in rows))
        values = {
            name: next(each.hparam_text(name) for each in entries if name in each.hparams) for name in names
        }
        if alike := [
            [cut(name, _LONGEST_NAME), cut(text, 500)]
            for name, text in values.items()
            if name not in differing
        ]:
            folded = tag("details", tag("summary", f"The same in each: {len(alike)}"), table([], alike))
            yield folded if differing else table([], alike)
