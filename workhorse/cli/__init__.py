"""The `workhorse` command. So that help and completion are quick, a command imports what it needs when it runs."""

import gc
import sys

from workhorse import unsupported_system
from workhorse.host import garbage


def main() -> None:
    if reason := unsupported_system():
        sys.exit(f"workhorse: {reason}")
    garbage.collect_rarely()
    try:
        from workhorse.cli.inner import invoke_inner

        if (status := invoke_inner(sys.argv[1:])) is None:
            from workhorse.cli.root import invoke

            status = invoke(sys.argv[1:], owns_process=True)
        sys.exit(status)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.freeze()  # The exit then skips a last collection, which takes a fifth of a command's time.
