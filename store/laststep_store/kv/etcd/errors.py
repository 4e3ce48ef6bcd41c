"""Tells etcd's errors apart: by gRPC status code where that suffices, and otherwise by message.

etcd gives unrelated errors the same code. For example, "user name not found" and "authentication is
not enabled" are both `FailedPrecondition`. Its own Go client therefore looks errors up by their
fixed messages (`api/v3rpc/rpctypes/error.go`), and so does `Reason`. No other module of ours
matches on etcd's text.
"""

import enum


class Code(enum.IntEnum):
    """The gRPC status codes that the client acts on."""

    CANCELED = 1
    UNKNOWN = 2
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


class Reason(enum.Enum):
    """An error of etcd's that the client acts on. Each value is the end of etcd's fixed message."""

    # These are known by their code.
    LEASE_NOT_FOUND = "requested lease not found"
    INVALID_TOKEN = "invalid auth token"
    # These share InvalidArgument.
    AUTH_FAILED = "authentication failed, invalid user ID or password"
    AUTH_REVISION_OLD = "revision of auth store is old"
    USER_EMPTY = "user name is empty"
    # These share FailedPrecondition.
    AUTH_NOT_ENABLED = "authentication is not enabled"
    ROLE_EXISTS = "role name already exists"
    ROLE_NOT_FOUND = "role name not found"
    USER_EXISTS = "user name already exists"
    USER_NOT_FOUND = "user name not found"
    # This shares OutOfRange with a revision in the future.
    COMPACTED = "required revision has been compacted"
    # This shares ResourceExhausted with a full database.
    TOO_MANY_REQUESTS = "too many requests"
    # These share Unavailable with timeouts, or have other codes in other versions of etcd.
    NO_LEADER = "no leader"
    NOT_CAPABLE = "not capable"
    LEARNER = "rpc not supported for learner"


MEMBER_FAULTS = frozenset(
    {Code.CANCELED, Code.UNKNOWN, Code.DEADLINE_EXCEEDED, Code.INTERNAL, Code.UNAVAILABLE}
)
"""The codes after which another etcd member may succeed. The request may have been applied."""
NOT_ATTEMPTED = frozenset(
    {Reason.NO_LEADER, Reason.NOT_CAPABLE, Reason.LEARNER, Reason.TOO_MANY_REQUESTS}
)
"""The errors that mean an etcd member cannot serve requests now, and has not applied this one."""
LOGIN_NEEDED = frozenset({Reason.INVALID_TOKEN, Reason.USER_EMPTY, Reason.AUTH_REVISION_OLD})
"""The errors after which the client must log in again."""

# Besides leases, only the membership API, which we never call, answers NotFound.
_BY_CODE: dict[int, Reason] = {
    Code.NOT_FOUND: Reason.LEASE_NOT_FOUND,
    Code.UNAUTHENTICATED: Reason.INVALID_TOKEN,
}
_BY_MESSAGE = {reason.value: reason for reason in Reason}


def reason_of(code: int, message: str) -> Reason | None:
    """Returns which error etcd has answered with, or `None` if the client does not act on it."""
    # A message begins with the names of etcd's packages, as in "etcdserver: mvcc: ...".
    return _BY_CODE.get(code) or _BY_MESSAGE.get(message.rpartition(": ")[2])
