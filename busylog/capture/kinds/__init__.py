"""One file for each kind of event, such as text.py. All are loaded, so there is no list to keep."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
