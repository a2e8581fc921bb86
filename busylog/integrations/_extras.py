"""Raises an error with the command to install a framework, if the framework is missing."""

from importlib.util import find_spec


def require(package: str) -> None:
    if find_spec(package) is None:
        raise ImportError(f"this needs {package}: run `pip install '.[{package}]'` in busylog's checkout")
