"""Defines what two sidecars say to each other over TCP. Its calls block, and so need a thread.

A connection carries one request. Both ends first prove that they know the listening sidecar's
secret, without sending it. The request and the replies are JSON, and a file follows its reply as
plain bytes. Nothing is encrypted, as with the ranks' own traffic.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator
from multiprocessing import AuthenticationError, connection
from typing import Literal, TypeVar

from pydantic import BaseModel

from laststep_sidecar.storage.shards import Shard, ShardKey
from laststep_sidecar.storage.tiers.interface import Sender

SILENCE_SECONDS = 10
"""How long either end waits for the other's next byte."""
MAX_MESSAGE_BYTES = 2 << 20
GREETING = b"laststep peer 1"
"""What the client sends first, since a service mesh waits for bytes to tell the protocol by."""

Message = TypeVar("Message", bound=BaseModel)


class Request(BaseModel):
    """Asks for a shard's description or one of its files, or that the peer take a copy of it.

    It may instead ask for the compilation caches that `caches` names, and then has no `key`.
    """

    kind: Literal["describe", "get", "accept", "compile cache"]
    key: ShardKey | None = None
    caches: tuple[str, ...] = ()
    file: str = ""
    shard: Shard | None = None
    sender: Sender | None = None


class Reply(BaseModel):
    """Answers a request."""

    error: str | None = None
    working: bool = False
    """Whether this only shows that the peer is still at work, so that another reply follows."""
    shard: Shard | None = None
    size: int | None = None
    """How many bytes of the file follow, or `None` if the peer does not have it."""


class Channel:
    """Sends and receives messages on a connection whose other end knows the secret."""

    def __init__(self, messages: connection.Connection) -> None:
        self._messages = messages

    def send(self, message: BaseModel) -> None:
        """Sends one message."""
        self._messages.send_bytes(message.model_dump_json(exclude_defaults=True).encode())

    def receive(self, kind: type[Message]) -> Message:
        """Waits for one message, which must be of the given kind."""
        return kind.model_validate_json(self._messages.recv_bytes(MAX_MESSAGE_BYTES))


@contextlib.contextmanager
def authenticated(stream: socket.socket, key: str, *, listens: bool) -> Iterator[Channel]:
    """Checks that the other end of a connection knows `key`, and yields the channel for messages.

    Whatever goes wrong with the connection inside the block is raised as `OSError`.
    """
    # Python's own timeouts make the socket non-blocking, which costs a system call for each read.
    stream.settimeout(None)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        stream.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", SILENCE_SECONDS, 0))
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    steps = (connection.deliver_challenge, connection.answer_challenge)
    try:
        with connection.Connection(os.dup(stream.fileno())) as messages:
            if not listens:
                messages.send_bytes(GREETING)
            elif messages.recv_bytes(len(GREETING)) != GREETING:
                raise ValueError
            for step in steps if listens else reversed(steps):
                step(messages, key.encode())
            yield Channel(messages)
    except (AuthenticationError, AssertionError):
        raise PermissionError("the other end does not have this job's secret") from None
    except BlockingIOError:
        raise TimeoutError(f"no answer within {SILENCE_SECONDS} s") from None
    except EOFError:
        raise ConnectionResetError("the connection was closed") from None
    except ValueError:
        raise OSError("a message is garbled") from None
