"""Hands a command's text to its shell, and finds the stage that failed in its last pipeline.

`pipefail` would change what `if`, `!`, `&&` and `||` do, and a trap would give way to the text's own. So an epilogue
follows the text, and reports the statuses of the last pipeline. After `exit` or `exec` it never runs.
"""

import os
import signal
import subprocess
from typing import Any, NamedTuple

from workhorse.schedules import shell_text
from workhorse.schedules.commands import Command

# The guard puts a descriptor in the place of REPORT.
_EPILOGUE = """
{ workhorse_status=$? workhorse_stages=("${PIPESTATUS[@]}"); set +x
printf '%s ' "${workhorse_stages[@]}" >&REPORT || :; } 2>/dev/null; exit "$workhorse_status"
"""
_BROKEN_PIPE = 128 + signal.SIGPIPE
_PARSE_TIMEOUT = 30  # Seconds


class Stage(NamedTuple):
    name: str
    status: int


def invocation(command: Command, credentials: dict[str, Any]) -> dict[str, Any]:
    """Returns the argv and the epilogue of a guard's request."""
    if command.text is None:
        return {"argv": command.argv}
    shell, text = command.shell(), command.text
    if os.path.basename(shell) != "bash":
        return {"argv": [shell, "-c", text]}
    # After a trailing &, bash still holds the statuses of the pipeline before it.
    is_watched = "|" in text and not shell_text.ends_in_background(text) and _is_complete(shell, text, credentials)
    # Without --norc, bash reads ~/.bashrc if the daemon was started over SSH.
    return {"argv": [shell, "--norc", "-c", text], "epilogue": _EPILOGUE if is_watched else None}


def _is_complete(bash: str, text: str, credentials: dict[str, Any]) -> bool:
    """Whether the epilogue would stand by itself, and not finish an open `&&`, quote or here-document."""
    only_parse = [bash, "--norc", "-O", "extglob", "-n", "-c", text]
    try:
        parsed = subprocess.run(
            only_parse, input=b"", capture_output=True, env={}, timeout=_PARSE_TIMEOUT, check=False, **credentials
        )
    except (FileNotFoundError, PermissionError):  # The guard says why this shell cannot be run.
        return False
    return not (parsed.returncode or parsed.stderr or text.endswith("\\"))


def failed_stage(command: Command, status: int, report: str) -> Stage | None:
    """Finds the first stage that failed. `status` is the shell's own."""
    stages = [int(word) for word in report.split() if word.isdecimal()]
    # If the shell's status is not the last stage's, then `if`, `while` or `!` has dealt with that pipeline.
    if len(stages) < 2 or stages[-1] != status:
        return None
    for index, found in enumerate(stages):
        if found not in (0, _BROKEN_PIPE, *command.success_codes):
            return Stage(shell_text.stage(command.text or "", index, len(stages)), found)
    return None
