"""Files without a name, for what processes hand to each other."""

import os
import tempfile
from typing import IO


def scratch_file() -> IO[bytes]:
    """Returns an unbuffered one. Where it can, it stays off the disk, which may be full or read-only."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("workhorse"), "w+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)
