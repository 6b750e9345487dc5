"""Changes to other libraries' objects that last for a `with` block, where those offer no hook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def replaced(target: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute of this one object. A value that someone else sets meanwhile is left in place."""
    own = vars(target)
    before, own[name] = own.get(name, _ABSENT), value
    try:
        yield
    finally:
        if own.get(name) is value:
            del own[name]
            if before is not _ABSENT:
                own[name] = before


@contextmanager
def wrapped(target: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Makes this one object's method call `wrapper(method, *args, **kwargs)`."""
    method, is_active = getattr(target, name, None), True
    if method is None:
        library = type(target).__module__.partition(".")[0]
        raise RuntimeError(
            f"gradmeter needs {type(target).__name__}.{name}, which this version of {library} lacks. "
            "docs/support.md lists the versions that it is tested with."
        )

    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(method, *args, **kwargs) if is_active else method(*args, **kwargs)

    try:
        with replaced(target, name, call):
            yield
    finally:
        is_active = False  # If something has since wrapped `call`, it stays and passes calls on.
