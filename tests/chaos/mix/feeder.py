"""Enqueues mixed jobs one at a time and in batches, each with options of its own drawing."""

import itertools
import time
from datetime import UTC, datetime, timedelta

from sqlalchemy import insert, select

from tests.chaos.mix.jobs import NAMES, QUEUES
from tests.chaos.mix.record import NewBatch, Receipt
from tests.chaos.shop import PATIENCE, batches

_STEPS_OF_A_LOT, _OPEN_LOTS = 10, 3
_BACKLOG = 60
_PAUSE = 0.04


def _soon(dice):
    return dice.uniform(0.01, 0.8)


def _moment(dice):
    return datetime.now(UTC) + timedelta(seconds=_soon(dice))


# For each option of an enqueue: how often it is given, and a function of the dice and the lot for its value.
OPTIONS = {
    "description": (1, lambda dice, lot: lot),
    "queue": (0.6, lambda dice, lot: dice.choice(list(QUEUES))),
    "priority": (0.3, lambda dice, lot: dice.choice([-1, 1])),
    "retries": (0.5, lambda dice, lot: dice.randint(1, 2)),
    "timeout": (0.1, lambda dice, lot: PATIENCE),
    "max_lateness": (0.1, lambda dice, lot: "1h"),
    "meta": (0.1, lambda dice, lot: {"lot": lot}),
    "delay": (0.2, lambda dice, lot: _soon(dice)),
    "perform_at": (0.1, lambda dice, lot: _moment(dice)),
    "expires_at": (0.1, lambda dice, lot: _moment(dice)),
    "expires_after": (0.15, lambda dice, lot: _soon(dice)),
    "debounce_key": (0.3, lambda dice, lot: lot),
    "unique_key": (0.3, lambda dice, lot: lot),
    "public_id": (0.1, lambda dice, lot: lot),
}
GIVEN_BY_HAND = ("session", "batch")
_EXCLUDES = {"delay": "perform_at", "debounce_key": "unique_key"}


def lot_name(number):
    return f"lot-{number:05}."


def job_of(lot):
    return NAMES[sum(lot.encode()) % len(NAMES)]


class Feeder:
    """`patiently` makes a call, and under faults repeats it until it goes through."""

    def __init__(self, app, mix, dice, patiently):
        self._app, self._mix, self._dice, self._patiently = app, mix, dice, patiently
        self._turns = itertools.count()

    def work_until(self, stop, least_steps):
        dice = self._dice
        for step in itertools.count():
            time.sleep(_PAUSE)
            if stop.is_set() and step >= least_steps:
                return
            if step % 10 == 0 and self._patiently(self._backlog) >= _BACKLOG:
                time.sleep(1)
            lot = lot_name(max(step // _STEPS_OF_A_LOT - dice.randrange(_OPEN_LOTS), 0))
            if dice.random() < 0.5:
                self._mix.receipts += self._patiently(self._enqueue, lot)
            else:
                self._in_a_transaction(step, lot, self._make_batch if dice.random() < 0.4 else self._enqueue_within)

    def _backlog(self):
        return self._app.jobs.count(state="due", queue="mix-*", cap=_BACKLOG)

    def _in_a_transaction(self, step, lot, work):
        """A row of its own tells whether a commit went through, though its reply was lost."""
        made, token = [], f"step-{step}"

        def transact():
            with self._app.engine.begin() as connection:
                if connection.scalar(select(batches).where(batches.c.batch == -1 - step)) is None:
                    connection.execute(insert(batches).values(batch=-1 - step))
                    made[:] = work(lot, token, connection)

        self._patiently(transact)
        for one in made:
            (self._mix.batches if isinstance(one, NewBatch) else self._mix.receipts).append(one)

    def _enqueue_within(self, lot, _token, connection):
        return self._enqueue(lot, {"session": connection})

    def _make_batch(self, lot, token, connection):
        dice, then, names, began = self._dice, None, frozenset(), time.monotonic()
        if dice.random() < 0.8:
            handle, arguments, names = self._draw(lot, without=("debounce_key", "unique_key", "public_id"))
            then = handle.call(**arguments, follows=token)
        with self._app.batch(then=then, on_failure=dice.choice(["hold", "continue"]), session=connection) as batch:
            made = [NewBatch(batch.id, token, lot, bool(then), began, names)]
            for _ in range(dice.randint(0, 4)):
                member = {"member_of": token, "adds": dice.random() < 0.2}
                made += self._enqueue(lot, {}, member, without=("debounce_key",))
        return made

    def _enqueue(self, lot, more_options=(), more_arguments=(), without=()):
        began = time.monotonic()
        handle, arguments, names = self._draw(lot, without)
        receipt = handle.options(**dict(more_options)).enqueue(**arguments, **dict(more_arguments))
        return [Receipt(receipt.id, lot, began, receipt.created, names)]

    def _draw(self, lot, without):
        """Returns the job with its options, its arguments, and the names of the options."""
        dice, options, barred = self._dice, {}, {*without}
        for name, (share, value) in OPTIONS.items():
            if dice.random() < share and name not in barred:
                options[name] = value(dice, lot)
                barred.add(_EXCLUDES.get(name))
        arguments = {
            "lot": lot,
            "turn": next(self._turns),
            "key": next((name for name in options if name.endswith("_key")), None),
            "is_timed": "delay" in options or "perform_at" in options,
            "naps": dice.choice([0, 0, 1, 2, 8]),
            "fails": dice.choice([0, 0, 0, 0, 1, 3]),
            "writes": dice.random() < 0.5,
            "talks": dice.random() < 0.3,
        }
        if "delay" in options and "debounce_key" not in options:  # A twin takes the arguments and keeps its time.
            arguments["not_before"] = time.monotonic() + options["delay"]
        return self._app.find_job(job_of(lot)).options(**options), arguments, frozenset(options)
