"""Makes long runs faster by replacing general library code with code that gives the same results.

It changes classes for the whole process, so only the command calls it. A test compares the
command's traces with those of runs without it.
"""

import dataclasses
import functools
import gc
import sys

from laststep_store.schema import record_cache

_PACKAGES = ("laststep", "tests.simulation")


def speed_up():
    for name, module in list(sys.modules.items()):
        if name.startswith(_PACKAGES):
            for member in list(vars(module).values()):
                if isinstance(member, type) and member.__module__ == name and _is_plain(member):
                    _speed_up_class(member)
            if getattr(module, "replace", None) is _library_replace:
                module.replace = _replace
    dataclasses.replace = _replace
    # The operator, the sidecars and the checkers all decode the same bytes, to frozen records.
    record_cache.decode = functools.lru_cache(maxsize=256)(record_cache.decode)
    gc.freeze()
    gc.set_threshold(100_000)


def _is_plain(kind):
    """Returns whether it is a frozen dataclass that does nothing but hold its fields."""
    if "__dataclass_fields__" not in vars(kind) or not kind.__dataclass_params__.frozen:
        return False
    special = ("__slots__", "__post_init__")
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    return (
        not any(hasattr(kind, name) for name in special)
        and not any(isinstance(member, functools.cached_property) for member in members)
        and all(
            each.init and each.compare and not each.kw_only for each in dataclasses.fields(kind)
        )
    )


_library_replace = dataclasses.replace
_fields_of = {}


def _speed_up_class(kind):
    """Sets and compares all fields at once, where a frozen dataclass makes a call for each."""
    scope, parameters, values = {"set_attribute": object.__setattr__, "MISSING": object()}, [], []
    for each in dataclasses.fields(kind):
        name = value = each.name
        if isinstance(each.default_factory, type) and _is_plain(each.default_factory):
            scope[f"default_{name}"] = each.default_factory()  # frozen, so all can share one
            parameters.append(f"{name}=default_{name}")
        elif each.default_factory is not dataclasses.MISSING:
            scope[f"make_{name}"] = each.default_factory
            parameters.append(f"{name}=MISSING")
            value = f"make_{name}() if {name} is MISSING else {name}"
        elif each.default is not dataclasses.MISSING:
            scope[f"default_{name}"] = each.default
            parameters.append(f"{name}=default_{name}")
        else:
            parameters.append(name)
        values.append(f"{name!r}: {value}")
    body = f"set_attribute(self, '__dict__', {{{', '.join(values)}}})"
    exec(f"def __init__(self, {', '.join(parameters)}): {body}", scope)
    kind.__init__, kind.__eq__ = scope["__init__"], _equals
    _fields_of[kind] = frozenset(each.name for each in dataclasses.fields(kind))


def _equals(self, other):
    return self.__dict__ == other.__dict__ if type(self) is type(other) else NotImplemented


def _replace(record, /, **changes):
    kind = type(record)
    if kind not in _fields_of or not _fields_of[kind].issuperset(changes):
        return _library_replace(record, **changes)
    copy = object.__new__(kind)
    object.__setattr__(copy, "__dict__", record.__dict__ | changes)
    return copy
