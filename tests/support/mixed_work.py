"""Work that leaves rows in as many tables as it can, for those who check that none grows without bound."""

import itertools
import logging
import time

from sqlalchemy import BigInteger, bindparam, func, select

from workhorse import current_job
from workhorse.tables import schema

log = logging.getLogger("mixed work")
log.setLevel(logging.INFO)
log.addHandler(logging.NullHandler())


class MixedWork:
    def __init__(self, app):
        self._app, self._lots = app, itertools.count()

        @app.job(name="square", result=True)
        def square(number: int) -> int:
            log.info("squaring %s", number)
            current_job().progress(1, 1)
            return number * number

        self._square, self._plain = square, app.job(lambda: None, name="plain")
        app.queue("rated-*", rate="1000/s")
        app.schedule("often", self._plain, every=0.2)

    def enqueue(self, size):
        """Enqueues a few more than twice `size` jobs. Each call uses new keys and queues."""
        app, square, lot = self._app, self._square, next(self._lots)
        self._plain.enqueue_many([{}] * size)
        with app.batch(then=square.call(lot)):
            square.enqueue_many([{"number": number} for number in range(size)])
        with app.batch():
            pass
        square.options(unique_key=f"unique {lot}", queue=f"customer-{lot}").enqueue(lot)
        square.options(debounce_key=f"debounced {lot}", queue=f"rated-{lot}").enqueue(lot)
        app.jobs.cancel(square.options(delay="1h").enqueue(lot).id)


def row_counts(app):
    with app.engine.connect() as connection:
        count = select(func.count())
        tables = schema.metadata.sorted_tables
        return {one.name.removeprefix("workhorse_"): connection.scalar(count.select_from(one)) for one in tables}


def counts_by_year(app, years):
    """Returns the row counts after each of so many drains, each of new code and over a year after the one before."""
    work, store, year, counts = MixedWork(app), app.jobs._store, 0, []
    began_at = time.time() - time.time() % 60 - time.monotonic()  # Each starts early in a minute, and so stays in it.

    def now():
        return round((began_at + time.monotonic() + year * 400 * 86_400) * 1e6)

    store.sql.clock = bindparam("later_clock", callable_=now, type_=BigInteger())
    store.sql.commits_with_update = False  # That statement is bare text, which has no room for the clock.
    store.statements.forget()
    for year in range(years):
        app.registry.release = f"year {year}"
        work.enqueue(3)
        app.worker().drain()
        counts.append(row_counts(app))
    return counts
