"""Libraries check what they are given with `isinstance`, so ours pass for the SDK's classes."""

import operator
import sys
from typing import Any, ClassVar


class PassesForTheSdks:
    """It can't be a subclass, as importing the SDK takes a second that many scripts never need."""

    _sdks_class: ClassVar[str]

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        sdk = sys.modules.get("wandb")
        return operator.attrgetter(self._sdks_class)(sdk) if hasattr(sdk, "patched") else type(self)

    def __reduce__(self) -> Any:
        return object.__new__, (type(self),), self.__getstate__()
