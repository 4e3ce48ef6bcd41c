"""Logs a problem when it begins, rather than each time that it is seen."""

from __future__ import annotations

import logging
from collections.abc import Collection, Hashable, Mapping


class LogOnce:
    """Remembers which problems have been logged. A key of the caller's choice names each one."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._logged: set[Hashable] = set()

    def warning(
        self, key: Hashable, message: str, *args: object, extra: Mapping[str, object] | None = None
    ) -> None:
        """Logs a warning, unless one with this `key` has been logged since its last `reset`."""
        if key not in self._logged:
            self._logged.add(key)
            self._log.warning(message, *args, extra=extra, stacklevel=2)

    def exception(self, key: Hashable, message: str, *args: object) -> None:
        """Logs the current exception, unless this `key` has been logged since its last `reset`."""
        if key not in self._logged:
            self._logged.add(key)
            self._log.exception(message, *args, stacklevel=2)

    def reset(self, keep: Collection[Hashable] = ()) -> bool:
        """Forgets which problems have been logged, so that each is logged again if it recurs.

        The keys in `keep` stay remembered. Returns whether any problem was forgotten.
        """
        ended = self._logged.difference(keep)
        self._logged -= ended
        return bool(ended)
