"""The `workhorse` command, with a supervisor that adds workers and lets them go every few seconds.

On a crowded machine no worker gets most of a core, and an idle one would stay for minutes. So only those limits change.
"""

import itertools
import os
import threading
import time
from unittest.mock import patch

from workhorse.cli import main
from workhorse.supervisor import growth, machine

_BUSY_FOR, _IDLE_FOR = 4, 2  # Seconds


def change_the_tide():
    for share, seconds in itertools.cycle([(0.001, _BUSY_FOR), (1_000, _IDLE_FOR)]):
        growth.MOST_OF_A_CORE = share
        time.sleep(seconds)


def execute_this_module_again(path, argv, env, execve=os.execve):
    """`workhorse run` starts afresh once it has parsed its options, which would drop the changes."""
    module = argv.index("-m") + 1
    execve(path, [*argv[:module], __spec__.name, *argv[module + 1 :]], env)


if __name__ == "__main__":
    patch.object(os, "execve", execute_this_module_again).start()
    patch.multiple(growth, PERIOD=_IDLE_FOR / 2, MOST_OF_A_CORE=0.001).start()
    patch.object(machine, "cores", lambda: 2).start()
    threading.Thread(target=change_the_tide, daemon=True).start()
    main()
