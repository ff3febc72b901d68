"""What a worker and a child tell each other on their line. Each message is a list, whose first item says what it is.

    worker: "recipe"
    child:  "ready" with the jobs that it has, or "unfit" with the reason
    worker: "job" with a claim
    child:  "began"; then any of "record", "log", "progress", "announce" and "error"; then "ended" with the outcome
    worker: meanwhile "stop" with the reason, "stopping", or "stack", which the child answers with "stack"

The child leaves when the worker closes its end.
"""

import signal

# Programs seldom use these two signals, and both are harmless without a handler.
INTERRUPT = signal.SIGURG
DUMP_STACK = signal.SIGWINCH
