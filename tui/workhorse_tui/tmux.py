"""Copying inside tmux, which by default drops a program's request to set the clipboard."""

import os
import subprocess

_PATIENCE = 2.0  # Seconds


def set_buffer(text: str) -> bool:
    """Returns False outside tmux, or if it refuses. With `-w`, tmux also passes the text to its terminal."""
    if not os.environ.get("TMUX"):
        return False
    command = ["tmux", "load-buffer", "-w", "-"]
    try:
        subprocess.run(command, input=text.encode(errors="replace"), capture_output=True, timeout=_PATIENCE, check=True)
    except (OSError, subprocess.SubprocessError):
        return False
    return True
