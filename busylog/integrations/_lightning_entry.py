"""Lightning calls this entry point for every Trainer, so it imports nothing unless the logger is in use."""

import sys
from typing import Any


def callbacks() -> list[Any]:
    integration = sys.modules.get("busylog.integrations.lightning")
    return [] if integration is None else [integration._LoggerFinder()]
