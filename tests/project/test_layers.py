"""Imports run one way, and integrations use only the public surface."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import busylog
import busylog.subscribers
from busylog.capture.kinds.base import KINDS

ROOT = Path(busylog.__file__).parent
LAYERS = [
    {"_base", "errors", "report", "config"},
    {"journal", "media", "devices", "guests.journals"},
    {"reduce", "health"},
    {"capture"},
    {"events", "reading", "subscribers"},
    {"delivery"},
    {"runtime"},
    {"guests", "model", "output", "forks", "health.live"},
    {"tracker", "bus", "testing"},
    {"__init__"},
    {"integrations", "tools"},
    {"cli", "__main__"},
]
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.rglob("*.py")}


def imports_of(module):
    """Each as the module that it comes from, and the name."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "busylog":
            base = node.module.removeprefix("busylog").removeprefix(".")
            for alias in node.names:
                candidates = (
                    f"{base}.{alias.name}",
                    f"{base}.{alias.name}.__init__",
                    base,
                    f"{base}.__init__",
                )
                yield next(name.lstrip(".") for name in candidates if name.lstrip(".") in MODULES), alias.name


def test_no_module_imports_from_a_layer_above_and_there_is_no_cycle():
    def layer(module):
        folders = (".".join(module.split(".")[:depth]) for depth in (2, 1))
        return next(at for folder in folders for at, names in enumerate(LAYERS) if folder in names)

    graph = {module: {source for source, _ in imports_of(module)} for module in MODULES}
    assert [
        (module, other)
        for module, others in graph.items()
        for other in others
        if layer(other) > layer(module)
    ] == []
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


STAND_INS = tuple(f"integrations.{name}" for name in ("wandb.", "boards.", "_jobs", "_interception"))
"""These take other loggers' places, and are each one feature with a subscriber or with `busylog run`."""


def test_integrations_use_only_public_names():
    public = {"__init__": busylog.__all__, "subscribers.__init__": busylog.subscribers.__all__}
    used = [
        (source, name)
        for module in MODULES
        if module.startswith("integrations") and not module.startswith(STAND_INS)
        for source, name in imports_of(module)
    ]
    assert used
    assert [
        (source, name)
        for source, name in used
        if not source.startswith(("integrations", "_base")) and name not in public.get(source, ())
    ] == []


CORE = ("capture", "journal", "delivery", "runtime")
BACKENDS = re.compile(
    r"wandb|w&b|tensorboard|mlflow|console|text_?log|webhook|(^|\.)(csv|jsonl)$", re.IGNORECASE
)


def kinds_in_code(module):
    strings = (
        node.value
        for node in ast.walk(ast.parse(MODULES[module].read_text()))
        if isinstance(node, ast.Constant)
    )
    imported = (name for source, name in imports_of(module) if source.startswith(("events", "capture.kinds")))
    return {*strings, *imported} & KINDS.keys() - {
        "Event",
        "Metrics",
        "Rewind",
    }  # Those are the journal's own.


def words_in_code(module):
    """Names, and strings of one word. A docstring or a message may well speak of a backend."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        for field in ("id", "attr", "name", "module", "arg", "value"):
            if isinstance(word := getattr(node, field, None), str) and " " not in word:
                yield word


def test_the_core_names_no_kind_no_backend_and_no_feature():
    core = [name for name in MODULES if name.startswith(CORE) and not name.startswith("capture.kinds")]
    named = [(name, word) for name in core for word in filter(BACKENDS.search, words_in_code(name))]
    named += [(name, kind) for name in core for kind in kinds_in_code(name)]
    features = (
        "guests",
        "model",
        "output",
        "forks",
        "health",
        "subscribers.wandb",
        "subscribers.tensorboard",
    )
    imported = [
        (name, source) for name in core for source, _ in imports_of(name) if source.startswith(features)
    ]
    assert (len(core) > 50, named, imported) == (True, [], [])


def test_the_top_holds_only_the_public_surface():
    expected = {"__init__", "__main__", "bus", "errors", "events", "report", "testing", "tracker"}
    assert {path.stem for path in ROOT.glob("*.py")} == expected
