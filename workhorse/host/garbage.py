"""Keeps the garbage collector away from imports, in the processes that Workhorse starts.

Imports make many objects and no garbage. Looking for some among them takes a quarter of a command's time, and later
collections would spend most of theirs on the same objects.
"""

import gc

_USUAL = gc.get_threshold()
_RARE = (200_000, *_USUAL[1:])  # It is not switched off, since a command may go on for long.


def collect_rarely() -> None:
    gc.set_threshold(*_RARE)


def set_imports_aside() -> None:
    """Keeps all that lives now out of later collections, and has those come as often as usual again."""
    gc.collect()
    gc.freeze()
    if gc.get_threshold() == _RARE:  # The application may have chosen its own.
        gc.set_threshold(*_USUAL)
