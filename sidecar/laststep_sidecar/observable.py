"""Announces changes of the state that a sidecar's tasks share, so that the tasks run again."""

from collections.abc import Callable

OnChange = Callable[[str], None]
"""A function that is called with the name of an attribute whose value has changed.

The call comes in the middle of the method that makes the change. So the function may only schedule
work, and must not read the state.
"""

_UNSET = object()


class Observable:
    """A base class that calls `on_change` whenever an attribute is assigned a different value.

    A new attribute is covered without further code, so no method can forget to announce a change.
    A subclass follows two rules. Only its own methods assign its attributes. And it holds
    collections as read-only types (`Mapping`, `tuple`, `frozenset`), which it replaces as a whole.
    """

    def __init__(self, on_change: OnChange) -> None:
        self._on_change = on_change

    def __setattr__(self, name: str, value: object) -> None:
        old = self.__dict__.get(name, _UNSET)
        self.__dict__[name] = value
        if old is not value and old is not _UNSET and old != value:
            self._on_change(name)
