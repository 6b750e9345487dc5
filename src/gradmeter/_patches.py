"""Changes to other libraries' objects that last for a `with` block, where those offer no hook.

Every patch that gradmeter makes goes through here. A patch belongs to one object, never to its class, and
copies and pickles of the object are made without it.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import MethodType
from typing import Any

from ._versions import relying_on

_ABSENT = object()


@dataclass(eq=False)
class _Patch:
    """An attribute that was set, and what it hid."""

    name: str
    value: Any
    before: Any
    is_active: bool = True

    def take_off(self, attributes: dict[str, Any]) -> bool:
        """Puts back what was there, unless something else has been set since."""
        if attributes.get(self.name) is not self.value:
            return False
        del attributes[self.name]
        if self.before is not _ABSENT:
            attributes[self.name] = self.before
        return True


class _Patches:
    """One object's patches, earliest first. While there are any, it is the object's `__getstate__`."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self.patches: list[_Patch] = []

    def __call__(self) -> Any:
        state = getattr(type(self._target), "__getstate__", vars)(self._target)
        if isinstance(state, dict):
            state = {name: value for name, value in state.items() if value is not self}
            for patch in reversed(self.patches):
                patch.take_off(state)
        return state

    def remove_inactive(self) -> None:
        attributes, covered = vars(self._target), set()
        for patch in reversed(list(self.patches)):
            if patch.is_active:
                covered.add(patch.name)
            elif patch.name not in covered:
                patch.take_off(attributes)
                self.patches.remove(patch)
        if not self.patches and attributes.get("__getstate__") is self:
            del attributes["__getstate__"]


@contextmanager
def replaced(target: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute of this one object. A value that someone else sets meanwhile is left in place."""
    patches, patch = _apply(target, name, value)
    try:
        yield
    finally:
        patch.is_active = False
        patches.remove_inactive()


def replace_for_good(target: Any, name: str, value: Any) -> None:
    """As `replaced`, for what belongs to no meter and lasts as long as the object, such as a mark."""
    _apply(target, name, value)


@contextmanager
def wrapped(target: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Makes this one object's method call `wrapper(method, *args, **kwargs)`."""
    with relying_on(type(target).__module__.partition(".")[0]):
        method, active = getattr(target, name), [wrapper]

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self is not target:  # A deep copy that went around `__getstate__` has bound this to itself.
            return getattr(type(self), name)(self, *args, **kwargs)
        return active[0](method, *args, **kwargs) if active else method(*args, **kwargs)

    # It must pass for the method: torch's schedulers rebind `step.__func__` and leave a flag on `step`, and
    # its scaler reads the signature.
    functools.update_wrapper(call, getattr(type(target), name, call), updated=())
    vars(call).update({key: x for key, x in getattr(method, "__dict__", {}).items() if key != "__wrapped__"})
    if vars(call)["__wrapped__"] is call:
        del vars(call)["__wrapped__"]
    try:
        with replaced(target, name, MethodType(call, target)):
            yield
    finally:
        active.clear()  # If something has since wrapped `call`, it stays and passes calls on.


def _apply(target: Any, name: str, value: Any) -> tuple[_Patches, _Patch]:
    attributes = vars(target)
    patches = attributes.get("__getstate__")
    if not isinstance(patches, _Patches):
        patches = attributes["__getstate__"] = _Patches(target)
    patches.patches.append(patch := _Patch(name, value, attributes.get(name, _ABSENT)))
    attributes[name] = value
    return patches, patch
