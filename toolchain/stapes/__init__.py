"""Streaming audio networks as verified integer C for Arm Cortex-M. The public names are those of `stapes.api`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stapes.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """NumPy and the rest load on first use, so that `stapes --help` is quick."""
        from importlib import import_module
        from importlib.util import find_spec

        if name == "__all__" or not (name.startswith("_") or find_spec(f"stapes.{name}")):
            return getattr(import_module("stapes.api"), name)
        raise AttributeError(f"module 'stapes' has no attribute {name!r}")
