import shlex
from datetime import timedelta

import pytest

from tests.support.schedules import age_job, drain
from workhorse.core import job_queries
from workhorse.model import messages
from workhorse.model.errors import InvalidInput
from workhorse.model.filters import JobFilter

HOUR = timedelta(hours=1)


def test_each_key_selects_the_same_jobs_in_listings_counts_and_bulk_actions(app, monkeypatch):
    monkeypatch.setattr(job_queries, "_SIFTED_AT_ONCE", 2)

    @app.job
    def call(tenant: str, order: int, status: int, token: str = "hunter2", tags: list[str] | None = None):
        raise OSError(f"HTTP {status} for order {order}")

    calls = [("globex", 1, 503), ("globex 2", 12, 503), ("Globex", 503, 401), ("zoë", 88123, 503), ("globex", 5, 401)]
    jobs = [call.enqueue(*one, token="hunter2", tags=["a b", "c"][: 1 + n % 2]) for n, one in enumerate(calls)]
    drain(app)
    age_job(app, jobs[0], 2 * HOUR, "perform_at", "started_at", "finished_at", "sort_key")
    age_job(app, jobs[1], HOUR, "perform_at", "started_at")
    owner = app.jobs.get(jobs[0].id).owner
    for text, places in {
        'tenant="globex"': [0, 4],
        "tenant=zoë": [3],
        'tenant="globex 2" order=12': [1],
        "order=1": [0],
        'tags=["a b", "c"]': [1, 3],
        "token=hunter2": [],
        'message:"HTTP 503"': [0, 1, 3],
        'message:"=HTTP 401 for order 77"': [2, 4],
        'message:"=HTTP 401"': [],
        "message:8812": [],
        "since:1h": [1, 2, 3, 4],
        "until:1h since:2001-01-01": [0],
        "took:>30m took:<2h": [1],
        f"worker:{owner} schedule:- took:<30m": [0, 2, 3, 4],
        f"worker:{owner.rpartition(':')[0]} order=5": [4],
        "worker:elsewhere": [],
        '"for:"': [],
    }.items():
        where, wanted = JobFilter.parse(text), [jobs[place].id for place in places]
        assert JobFilter.parse(str(where)) == where
        for states in ({}, {"state": "failed"}):
            assert sorted(job.id for job in app.jobs.list(where, **states)) == wanted, text
        assert app.jobs.count(where) == len(wanted), text
    first = app.jobs.list(message="HTTP 503", limit=2)
    assert [job.id for job in app.jobs.list(message="HTTP 503", after=first[-1])] == [jobs[0].id]
    assert app.jobs.apply("reset", JobFilter(message="=HTTP 503 for order <n>")).changed == 3
    assert app.jobs.count(state="failed") == 2


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("stat:failed", "unknown key 'stat'; did you mean 'state'"),
        ("since:5", "an age or a time"),
        ("until:25:00", "an age or a time"),
        ("took:>soon", "took must be a duration"),
        ("tenant=", "as it is printed"),
        ("queue:", "not blank"),
        ('name:"a', "no closing quotation"),
    ],
)
def test_a_mistake_in_a_filter_is_named(text, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        JobFilter.parse(text)


def test_a_filter_as_options_is_quoted_for_a_shell():
    options = JobFilter.parse('name:"it\'s $x" took:>1s a="b c"').as_options()
    assert shlex.split(options) == ["--name", "it's $x", "--took", ">1s", "--argument", 'a="b c"']


@pytest.mark.parametrize(
    ("one", "alike", "unlike"),
    [
        ("HTTP 503 for order 17", "HTTP 503 for order 404", "HTTP 401 for order 17"),
        ("503 Unavailable: /hooks/401", "503 Unavailable: /hooks/9", "502 Unavailable: /hooks/9"),
        ("(1205, 'waited 1.5 s')", "(1205, 'waited 20.25 s')", "(1213, 'waited 1.5 s')"),
        ("ORA-00060 at 2027-01-03T10:00:01Z", "ORA-00060 at 2028-02-04 11:30:00", "ORA-00054 at 2027-01-03T10:00:01Z"),
        ("[Errno 111] cus_N3fX9a2b", "[Errno 111] cus_77aa88bb", "[Errno 104] cus_N3fX9a2b"),
        ("error code 40001 for a@b.org", "error code 40001 for c.d@e.com", "error code 23505 for a@b.org"),
    ],
)
def test_ids_and_times_are_folded_and_codes_are_not(one, alike, unlike):
    assert messages.folded(one) == messages.folded(alike) != messages.folded(unlike)
    assert messages.matches(f"={messages.folded(one)}", "OSError", alike)
    assert messages.sure_word(messages.folded(one)) in alike
