"""Hints for people who write Celery's names for options and methods. A guess by spelling would not find ours."""

from collections.abc import Iterable

from workhorse.model.errors import InvalidInput

OPTIONS = {
    "bind": "call current_job() within the job",
    "countdown": "write .options(delay=...)",
    "eta": "write .options(perform_at=...)",
    "expires": "write .options(expires_after=...) for a duration, or .options(expires_at=...) for a datetime",
    "headers": "write .options(meta=...)",
    "ignore_result": "a result is kept only with @app.job(result=True)",
    "rate_limit": 'a rate belongs to a queue, as in app.queue("api", concurrency=None, rate="10/m")',
    "retry_backoff": "write @app.job(retry_delay=...), whose pauses double",
    "default_retry_delay": "write @app.job(retry_delay=...)",
    "soft_time_limit": "write timeout=",
    "time_limit": "write timeout=, with @app.job(process=True) to have the job killed",
}
METHODS = {
    "delay": "enqueue(...)",
    "apply_async": "options(...).enqueue(...)",
    **dict.fromkeys(("s", "si"), "call(...), for app.batch(then=)"),
}


def refuse_options(what: str, given: Iterable[str]) -> None:
    for name in given:
        if name in OPTIONS:
            raise InvalidInput(f"unknown {what} {name!r}; {OPTIONS[name]}")
