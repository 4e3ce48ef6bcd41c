"""Checkpoint locations, as people type them."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from laststep_cli.terminal import CommandError
from laststep_operator.api.spec import BUCKET_PATTERN
from laststep_sidecar.storage.repository import Damage, Unusable


def resolve(text: str) -> str:
    """An absolute path, or a bucket's URL."""
    if re.match(BUCKET_PATTERN, text):
        return text.rstrip("/")
    if re.match(r"\w+://", text):
        raise CommandError(f"{text} is neither a folder, nor s3://, gs:// or az:// and a bucket")
    return str(Path(text).expanduser().resolve())


@contextlib.contextmanager
def reading(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(
            f"{error.filename}: {error.strerror}" if error.filename else error
        ) from None
    except (Damage, Unusable) as error:
        raise CommandError(f"{location}: {error}") from None
