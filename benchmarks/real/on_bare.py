"""No queue at all: a process for each core does the jobs in a loop. No system can be faster, unless the jobs wait."""

import logging
import os
import signal
from pathlib import Path

from benchmarks.real.work import perform


def fill(count):
    Path("count").write_text(str(count))


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    cores = len(os.sched_getaffinity(0))
    for core in range(cores):
        if os.fork() == 0:
            for order in range(core, int(Path("count").read_text()), cores):
                perform(order)
            break
    signal.pause()
