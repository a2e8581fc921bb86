"""One file for each kind of event: its class, its stored fields, and how `emit` takes it.

To add a kind, add a file like text.py. All files here are loaded, so there is no list to keep.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
