"""Sinks for `attach(log=...)`. A folder's path and a callable `(step, dict)` are sinks too."""

from ._console import Console
from ._folder import Folder

__all__ = ["Console", "Folder"]
