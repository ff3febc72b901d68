"""How the process of `workhorse run`, or of a daemon, becomes a supervisor.

Nothing that this imports may import SQLAlchemy, since the supervisor would then be as large as a worker.
"""

import logging
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from workhorse.host import streams
from workhorse.model.settings_files import working_folder
from workhorse.supervisor import logs, relay, reload, state_folder
from workhorse.supervisor.main_loop import MainLoop
from workhorse.supervisor.plan import LastStart, PlanRequest, RunOptions, program_for
from workhorse.supervisor.state_folder import StateFolder, StateLock
from workhorse.supervisor.supervisor import Supervisor
from workhorse.supervisor.workers import Assignment

log = logging.getLogger("workhorse.supervisor")


def in_foreground(sources: dict[str, Any], options: RunOptions, loop: MainLoop, warn: Callable[[str], None]) -> bool:
    """`sources` are the keywords of `Config.find`, and `warn` shows a line in the terminal."""
    streams.fill_closed_descriptors()
    return _set_up(sources, PlanRequest(options), loop, warn).run()


def as_daemon(sources: dict[str, Any], state_dir: Path, loop: MainLoop) -> bool:
    state = StateFolder(state_dir)
    with state_folder.holding(state.supervisor_lock) as lock:
        state_lock = StateLock(state, lock)
        supervisor = _set_up(sources, PlanRequest(LastStart.read(state).options, str(state.path)), loop, lambda _: None)
        supervisor.state_lock = state_lock
        return supervisor.run()


def _set_up(sources: dict[str, Any], request: PlanRequest, loop: MainLoop, warn: Callable[[str], None]) -> Supervisor:
    plan = request.ask(program_for(sys.executable, [str(working_folder())], **sources))
    setup, options, is_daemon = plan.setup, request.options, request.daemon_state is not None
    relays = relay.take_over([1, 2], setup.log["format"])
    logs.set_up(**setup.log)
    for warning in setup.warnings:
        log.warning("%s", warning)
        if setup.log["path"]:  # Without a file, the terminal shows the log.
            warn(f"warning: {warning}")
    if setup.state_dir:
        StateFolder(Path(setup.state_dir)).create()
    assignment = Assignment({}, options.drain, setup.state_dir, is_daemon, setup.log, relays, options.reload)
    supervisor = Supervisor(plan, partial(request.ask, setup.program), assignment, loop)
    if setup.metrics_port is not None:
        # It is imported here, so that a supervisor that serves no metrics does not spend memory on it.
        from workhorse.problems.metrics import Endpoint

        Endpoint(
            setup.metrics_host, setup.metrics_port, partial(supervisor.questions.ask, "metrics"), supervisor.trouble
        )
    if options.reload:
        reload.restart_on_edits(setup.folder, lambda: supervisor.sources)
    return supervisor
