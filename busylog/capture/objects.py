"""Tells an object that holds settings from one that does work or holds data, and reads its fields."""

import argparse
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from types import SimpleNamespace
from typing import Any

_AT_WORK = ("state_dict", "close", "__enter__", "fit", "log_metrics", "save_model")
"""Methods of models, optimizers, files, connections, trainers and loggers."""
_OPAQUE_MODULES = sys.stdlib_module_names - {"abc", "optparse", "typing"}
_TORCHS = {"torch.nn.modules.module.Module", "torch.utils.data.dataset.Dataset"}
_LIBRARY_FOLDERS = ("site-packages", "dist-packages")
_NOT_RUN = "<property>"


def name_of(thing: Any) -> str:
    return f"{getattr(thing, '__module__', None) or 'builtins'}.{thing.__qualname__}"


def is_torchs(kind: type) -> bool:
    """Whether the class is a torch module or dataset, even if it is also a dataclass or a sequence."""
    return not _TORCHS.isdisjoint(map(name_of, kind.__mro__))


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """An object's declared fields, `to_dict()` or public attributes. None if it doesn't hold settings."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return vars(value)
    if isinstance(value, partial):
        return {"func": value.func, **_arguments(value), **value.keywords}
    is_class = isinstance(value, type)
    kind: Any = value if is_class else type(value)
    if is_torchs(kind) or _has(kind, "__array__"):
        return None
    if not is_class and (names := _declared(value)) is not None:
        return _read(names, lambda name: getattr(value, name, None)) | (_own_account(value) or {})
    if _has(kind, *_AT_WORK) or not _OPAQUE_MODULES.isdisjoint(map(_package_of, kind.__mro__[:-1])):
        return None
    if is_class:  # A class with no constructor is used as a namespace.
        is_built = (kind.__init__, kind.__new__) != (object.__init__, object.__new__)
        return None if is_built else attributes_of(*kind.__mro__) or properties_of(kind) or None
    if all(_has(kind, method) for method in ("keys", "items", "__getitem__")):
        return _read(value.keys(), value.__getitem__)
    if _has(kind, "__len__"):
        return None
    if (said := _own_account(value)) is not None or _has(kind, "__iter__"):
        return said
    return _stored(value) or None


def properties_of(value: Any) -> dict[str, Any]:
    """Each property's stored value, or a placeholder. None is run, as one may have effects."""
    if not (names := _property_names(value if isinstance(value, type) else type(value))):
        return {}
    held = {} if isinstance(value, type) else _held(value)
    return {name: held.get(name, held.get(f"_{name}", _NOT_RUN)) for name in names}


@lru_cache(256)
def _property_names(kind: type) -> list[str]:
    """Leaves out a library's, where its class is only a base or says for itself what its settings are."""
    own_package = None if _has(kind, "to_dict", "keys") else _package_of(kind)
    members = {name: (base, member) for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    return [
        name
        for name, (base, member) in members.items()
        if isinstance(member, property | cached_property)
        and not name.startswith("_")
        and (_package_of(base) == own_package or not _is_librarys(base))
    ]


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _is_librarys(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return _package_of(kind) in sys.stdlib_module_names or any(each in file for each in _LIBRARY_FOLDERS)


def items_of(mapping: Mapping[Any, Any]) -> Iterable[tuple[Any, Any]]:
    return (mapping if isinstance(mapping, dict) else _read(mapping, mapping.__getitem__)).items()


def attributes_of(*scopes: Any) -> dict[str, Any]:
    """The values that classes or a module assign, less what they define or import. The first scope wins."""
    found = {name: value for scope in reversed(scopes) for name, value in vars(scope).items()}
    return {
        name: value for name, value in found.items() if not (name.startswith("_") or _is_code(name, value))
    }


def _is_code(name: str, value: Any) -> bool:
    if inspect.isroutine(value) or (isinstance(value, type) and fields_of(value) is None):
        return bool(getattr(value, "__name__", name) == name)
    return inspect.ismodule(value) or inspect.isdatadescriptor(value)


def _has(kind: type, *methods: str) -> bool:
    """Asks the class's own dicts, since a config may answer to any name."""
    return any(inspect.isroutine(vars(base).get(name)) for base in kind.__mro__ for name in methods)


def _declared(value: Any) -> Iterable[str] | None:
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    if hasattr(kind, "__attrs_attrs__"):
        return [field.name for field in kind.__attrs_attrs__]
    if hasattr(kind, "__fields_set__"):  # A pydantic model, which may have extra fields.
        return [*vars(value), *(getattr(value, "__pydantic_extra__", None) or ())]
    return getattr(kind, "_fields" if isinstance(value, tuple) else "__struct_fields__", None)


def _own_account(value: Any) -> dict[Any, Any] | None:
    with suppress(Exception):  # If `to_dict` fails, the caller falls back on the fields or attributes.
        return dict(value.to_dict()) if _has(type(value), "to_dict") else None
    return None


def _stored(value: Any) -> dict[str, Any]:
    """The public attributes. A property is not run, as it may have effects: its `_name` is read instead."""
    kind, held = type(value), _held(value)
    public = {name: item for name, item in held.items() if not name.startswith("_")}
    shared = attributes_of(*kind.__mro__)
    if not (public or shared) and any("__str__" in vars(base) for base in kind.__mro__[:-1]):
        return {}  # It is one value, such as a URL or a version.
    bare = {name.lstrip("_"): item for name, item in held.items()}
    behind = {name: item for name, item in bare.items() if isinstance(getattr(kind, name, None), property)}
    found = shared | behind | public
    if not found and not any("__repr__" in vars(base) for base in kind.__mro__[:-1]):
        found = properties_of(value)  # Their names say more than the default text does.
    return {"class": kind, **found} if found and callable(value) else found


def _held(value: Any) -> dict[str, Any]:
    state = object.__getstate__(value)
    parts: Any = state if isinstance(state, tuple) else [state]  # The `__dict__`, and any slots.
    return {name: item for part in parts for name, item in (part or {}).items()}


def _arguments(call: partial[Any]) -> dict[str, Any]:
    """A partial's positional arguments, by name where possible, since secrets are masked by name."""
    with suppress(TypeError, ValueError):
        return inspect.signature(call.func).bind_partial(*call.args).arguments
    return {"args": call.args} if call.args else {}


def _read(names: Iterable[Any], get: Callable[[Any], Any]) -> dict[Any, Any]:
    found = {}
    for name in names:
        try:
            found[name] = get(name)
        except Exception as error:
            found[name] = unreadable(error)
    return found


def unreadable(error: Exception) -> str:
    """A placeholder that names only the error's type, as its message may quote a secret."""
    return f"<unreadable: {type(error).__name__}>"
