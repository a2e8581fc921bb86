"""The names, signatures and flags that the manual shows. One goes only with a step in the changelog.

To add to it, run `python tests/test_public_surface.py > tests/public_surface.txt`, and read the diff.
"""

import ast
import dataclasses
import importlib
import inspect
from pathlib import Path

import msgspec

import busylog
from busylog.cli import main
from busylog.integrations import wandb

MODULES = [
    "busylog",
    "busylog.subscribers",
    "busylog.testing",
    "busylog.integrations",
    "busylog.integrations.wandb",
]
MADE_BY_BUSYLOG = (
    busylog.Tracker,
    busylog.ModelWatcher,
    busylog.Runs,
    wandb.Run,
    wandb.Config,
    wandb.Summary,
)
OTHER_PATHS = {
    "busylog.integrations.wandb": "alert define_metric log log_artifact run save unwatch watch",
    "busylog.events": "Span",
}


def arguments(name, function):
    """A line for each, so that a new option only adds one."""
    yield f"{name}()"
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        place = index if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.description
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"{name}({each.name}{default}): {place}"


def members(name, kind):
    if issubclass(kind, BaseException):
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-2])
    elif (
        issubclass(kind, msgspec.Struct)
        or dataclasses.is_dataclass(kind)
        or (kind not in MADE_BY_BUSYLOG and inspect.isfunction(kind.__init__))
    ):
        yield from arguments(name, kind)
    inherited = dir(busylog.Subscriber) if busylog.Subscriber in kind.__mro__[1:] else ()
    for member in () if issubclass(kind, msgspec.Struct) else vars(kind):
        if not member.startswith("_") and member not in inherited:
            value, path = getattr(kind, member), f"{name}.{member}"
            yield from arguments(path, value) if inspect.isroutine(value) else [path]


def integrations():
    """Read from the source, as importing the frameworks takes many seconds."""
    for path in Path(busylog.__file__).parent.glob("integrations/[a-z]*.py"):
        classes = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef)]
        for kind, method in [(each, node) for each in classes for node in each.body]:
            is_method = isinstance(method, ast.FunctionDef) and not kind.name.startswith("_")
            if is_method and (method.name == "__init__" or not method.name.startswith("_")):
                name = f"busylog.integrations.{path.stem}.{kind.name}.{method.name}"
                for argument in ast.walk(method.args):
                    argument.annotation = None
                given = ast.unparse(method.args).split(", ")
                places = [*range(len(method.args.args)), *["keyword"] * len(given)]
                yield from (
                    f"{name}({each}): {'variadic' if each[0] == '*' else place}"
                    for each, place in zip(given, places, strict=False)
                    if each != "*"
                )


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            thing, name = getattr(module, name), f"{module.__name__}.{name}"
            yield name
            yield from members(name, thing) if isinstance(thing, type) else arguments(name, thing)
    for module, names in OTHER_PATHS.items():
        yield from (
            f"{module}.{name}" for name in names.split() if hasattr(importlib.import_module(module), name)
        )
    yield from integrations()
    for name, command in main.commands.items():
        for parameter in command.params:
            yield from (f"busylog {name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))


def test_the_surface_is_the_one_that_is_pinned():
    pinned, found = (
        set(Path(__file__).with_name("public_surface.txt").read_text().splitlines()),
        set(surface()),
    )
    assert sorted(pinned - found) == [], "these were promised, and are gone or changed"
    assert sorted(found - pinned) == [], "these are new promises: pin them, or make them private"


if __name__ == "__main__":
    print(*sorted(set(surface())), sep="\n")
