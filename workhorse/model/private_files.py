"""Creates files and folders that give other users no access, since they may hold jobs' arguments and output.

The mode is given at each creation, because the umask is the application's. The group's access still follows the umask,
and whatever exists already keeps its mode.
"""

import os
from pathlib import Path

FILE_MODE, FOLDER_MODE = 0o660, 0o770


def opener(path: str | Path, flags: int) -> int:
    """Takes the place of `os.open`, and can be given to `open`."""
    return os.open(path, flags, FILE_MODE)


def touch(path: Path) -> None:
    path.touch(FILE_MODE)


def write(path: Path, data: bytes) -> None:
    with open(path, "wb", opener=opener) as file:
        file.write(data)


def make_folder(path: Path) -> None:
    """Folders above it that are missing get the usual mode, since other programs may use them too."""
    path.mkdir(FOLDER_MODE, parents=True, exist_ok=True)
