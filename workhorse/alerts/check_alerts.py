"""The alerts that `workhorse check --alert` sends from outside any worker."""

import os
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from workhorse.alerts import alerter
from workhorse.alerts.couriers import send_directly
from workhorse.app import Workhorse
from workhorse.config import Config
from workhorse.core.attempt.callbacks import Callbacks
from workhorse.model.errors import DatabaseError, InvalidInput
from workhorse.supervisor import logs
from workhorse.tables.store import Store


def load_app(config: Config, warn: Callable[[str], None]) -> Workhorse:
    """Loads the application with its receivers of alerts, or only those of the file if it cannot be imported."""
    logs.set_up(level="warning")
    try:
        app = config.full_app()
    except InvalidInput as error:
        if config.database is None or not (config.file.alert_command or config.file.alert_to):
            raise
        # What breaks the import has probably stopped the workers too: this is when an alert is needed most.
        told = "the receivers in the file are told" if config.file.alert_to else "alert_command is called"
        warn(f"only {told}: {error}")
        app = config.with_alert_targets(config.operator_app())
    if not (app.registry.on_problem or app.registry.alerting.targets()):
        raise InvalidInput("--alert has nobody to tell: set alert_to, alert_command, or on_problem in the app")
    return app


def announce_outage(config: Config, app: Workhorse, error: DatabaseError | None) -> bool:
    """Announces an outage of the database, or with no `error` its end. Returns False if that was not delivered."""
    # Each receiver has a mark of its own, so that one that fails repeats nothing to the others.
    mark = f"unreachable-{zlib.crc32(os.fsencode(app.database_name)):08x}"
    receivers: dict[str, alerter.Deliver] = {mark: Callbacks(Store(app.engine), app.registry).problem}
    receivers |= {f"{mark}-{target.id}": partial(send_directly, target) for target in app.registry.alerting.for_all}

    def tell(mark: str) -> bool:
        return alerter.announce_outage(receivers[mark], app.database_name, error, config.state_dir / mark)

    with ThreadPoolExecutor(16) as pool:
        return all(list(pool.map(tell, receivers)))
