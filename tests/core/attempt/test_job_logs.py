import copy
import io
import logging
import logging.handlers
import queue
import sys

import pytest

pytestmark = pytest.mark.databases("sqlite")


def redact(record):
    record.msg, record.args = record.getMessage().replace("4111", "****"), ()
    return True


def replace(record):
    redact(record := copy.copy(record))
    return record


def drop(record):
    return "4111" not in record.getMessage()


def handler(*filters, level=logging.NOTSET):
    made = logging.StreamHandler(io.StringIO())
    made.setLevel(level)
    made.filters += filters
    return made


@pytest.fixture
def logger():
    logger = logging.getLogger("till")
    logger.setLevel(logging.INFO)
    yield logger
    logger.handlers, logger.filters, logger.propagate = [], [], True


def stored(app, logger):
    @app.job
    def pay():
        logger.info("card %s", "4111")
        logger.warning("paid")

    job = pay.enqueue()
    app.worker().drain()
    return [line.partition(": ")[2] for line in app.jobs.detail(job.id).attempts[0].log.splitlines()]


FILTERS = [(redact, ["card ****"]), (drop, [])]
if sys.version_info >= (3, 12):  # Since then, a filter may return another record.
    FILTERS.append((replace, ["card ****"]))


@pytest.mark.parametrize("place", ["logger", "handler", "lone handler", "handler of errors"])
@pytest.mark.parametrize(("filter", "left"), FILTERS)
def test_the_stored_log_passes_the_filters(app, logger, place, filter, left):
    logger.propagate = place != "lone handler"
    if place == "logger":
        logger.addFilter(filter)
    else:
        logger.addHandler(handler(filter, level=logging.ERROR if place == "handler of errors" else logging.NOTSET))
    assert stored(app, logger) == [*left, "paid"]


def test_handlers_that_share_out_the_records_hide_none(app, logger):
    logger.propagate = False
    logger.handlers = [handler(lambda record: record.levelno < logging.WARNING), handler(level=logging.WARNING)]
    assert stored(app, logger) == ["card 4111", "paid"]


def test_a_filter_sees_each_record_once(app, logger):
    seen = []
    logger.addHandler(handler(lambda record: not seen.append(record.msg)))
    assert len(stored(app, logger)) == len(seen) == 2


def test_without_a_handler_it_is_stored_and_python_still_prints_warnings(app, logger, capsys):
    logger.propagate = False
    assert stored(app, logger) == ["card 4111", "paid"]
    assert capsys.readouterr().err == "paid\n"


def test_a_filter_behind_a_listener_that_began_before_the_worker_holds(app, logger):
    records = queue.Queue()
    listener = logging.handlers.QueueListener(records, handler(redact))
    logger.addHandler(logging.handlers.QueueHandler(records))
    listener.start()
    try:
        assert stored(app, logger) == ["card ****", "paid"]
    finally:
        listener.stop()
