"""Starts the operator with `python -m laststep_operator`. Its kopf handlers are in `handlers`."""

import asyncio
import logging
import sys

from kubernetes.aio.config.config_exception import ConfigException

from laststep_operator import handlers
from laststep_operator.controller.cache.api_restore import ApiServerRestored
from laststep_operator.controller.leader_election import LeadershipLost
from laststep_operator.settings import Settings
from laststep_store import logs

log = logging.getLogger("laststep_operator")


def main() -> None:
    """Runs the operator, and exits with 1 after logging the cause if it cannot go on."""
    logs.configure("laststep_operator")
    try:
        settings = Settings.from_environ()
    except ValueError as error:
        log.critical("%s", error)
        sys.exit(1)
    try:
        asyncio.run(handlers.run(settings))
    except* (LeadershipLost, ApiServerRestored, ConfigException) as group:
        cause: BaseException = group
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        log.critical("%s", cause)
    else:
        return
    # Not within `except*`, where early releases of Python 3.11 would wrap it in a group.
    sys.exit(1)


if __name__ == "__main__":
    main()
