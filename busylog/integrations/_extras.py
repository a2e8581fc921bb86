"""Turns a missing framework into the command that installs it."""

from importlib.util import find_spec


def require(package: str) -> None:
    if find_spec(package) is None:
        raise ImportError(f"this needs {package}: run `pip install '.[{package}]'` in busylog's checkout")
