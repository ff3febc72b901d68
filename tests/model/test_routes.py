"""Options that are given to jobs by a pattern of their names."""

import itertools
import logging

import pytest

from workhorse import InvalidInput, Workhorse
from workhorse.testing import sandbox

ROUTES = {
    "search.*": {"queue": "search", "retries": 3, "priority": 1},
    "search.index*": {"retries": 4, "timeout": "1m"},
    "*.index": {"retries": 5, "description": "indexing"},
    "search.index": {"timeout": None},
}


def stored(app, receipt):
    job = app.jobs.get(receipt.id)
    return job.queue, job.retries, job.priority, job.timeout, job.description


@pytest.mark.parametrize("routes_before", [0, 2, 4])
def test_routes_beat_the_definition_and_an_enqueue_beats_them_in_any_order_of_declaring(routes_before):
    app, routes = Workhorse(), iter(sorted(ROUTES.items(), reverse=routes_before == 2))
    for pattern, options in itertools.islice(routes, routes_before):
        app.route(pattern, **options)
    index = app.job(lambda: None, name="search.index", queue="own", timeout=5)
    other = app.job(lambda: None, name="search-index", queue="own")
    kept = index.options(queue="own").options(priority=7)  # Its queue is that of the definition, but it was chosen.
    app.schedule("nightly", index, cron="0 3 * * *", retries=0)
    for pattern, options in routes:
        app.route(pattern, **options)

    with sandbox(app) as box:
        assert stored(app, index.enqueue()) == ("search", 4, 1, None, "indexing")
        assert stored(app, kept.enqueue()) == ("own", 4, 7, None, "indexing")
        assert stored(app, other.enqueue()) == ("own", 0, 0, None, None)
        box.run()
        assert stored(app, app.schedules.run("nightly")) == ("search", 0, 1, None, "indexing")


def test_a_route_changes_only_the_part_of_the_retry_rule_that_it_names():
    app, pauses = Workhorse(), []

    @app.job(retries=5, retry_delay=lambda attempt, error: pauses.append(type(error)) or 0)
    def fetch():
        raise (ValueError if pauses else OSError)()

    app.route("fetch", retry_on=OSError)
    with sandbox(app) as box:
        job = fetch.enqueue()
        with pytest.raises(ValueError):
            box.run()
        assert (app.jobs.get(job.id).state, app.jobs.get(job.id).attempt, pauses) == ("failed", 2, [OSError])


def test_a_worker_warns_of_a_route_that_matches_no_job(tmp_path, caplog):
    app = Workhorse(f"sqlite:///{tmp_path}/jobs.db")
    index = app.job(lambda: None, name="search.index")
    app.route("serach.*", queue="search"), app.route("*.index", priority=1)
    job = index.enqueue()
    with caplog.at_level(logging.WARNING):
        app.worker().drain()
    app.close()
    warning = "route 'serach.*' matches no job, so it has no effect; the closest name is 'search.index'"
    assert job.queue is None and caplog.messages == [warning]


@pytest.mark.parametrize(
    ("pattern", "options", "message"),
    [
        ("", {"queue": "a"}, "pattern must be a text"),
        ("a*", {}, "give it an option"),
        ("a*", {"queu": "a"}, "route 'a\\*': unknown option 'queu'; did you mean 'queue'"),
        ("a*", {"name": "b"}, "unknown option 'name'"),
        ("a*", {"queue": "a", "retries": -1}, "retries must be"),
        ("a*", {"retry_on": "OSError"}, "retry_on must be"),
        ("ab", {"queue": "a"}, "declared twice"),
    ],
)
def test_a_bad_route_is_refused_and_changes_nothing(pattern, options, message):
    app = Workhorse()
    job = app.job(lambda: None, name="ab")
    app.route("ab", priority=1), app.route("ab", priority=1)
    with pytest.raises(InvalidInput, match=message):
        app.route(pattern, **options)
    assert list(app.registry.routes) == ["ab"] and job.call().options.queue is None
