"""The words of the messages."""

import socket

import msgspec

from workhorse.alerts.alert_rows import Message
from workhorse.alerts.targets import CALLBACKS, Target
from workhorse.model.records import Job
from workhorse.model.text import MAX_TEXT, printable, storable, without_passwords
from workhorse.problems.kinds import Problem

_LONGEST_TITLE = 200
_LAST_LINES, _LAST_CHARACTERS = 40, 4_000


def about_problem(target: Target, problem: Problem, output: str | None = None, *, is_repeat: bool = False) -> Message:
    """Tells of a problem's beginning or end. `output` is that of the problem's job."""
    if target is CALLBACKS:
        return Message(
            problem.key, "", "", "", msgspec.structs.replace(problem, job=None), problem.job.id if problem.job else None
        )
    host = _host_of(problem.job)
    if problem.ended:
        body = f"This problem has ended:\n\n{problem.summary}"
        return _message(problem.key, f"[{host}] Resolved: {problem.summary}", body, "success")
    facts = [f"Cause: {problem.cause}", *problem.details, f"Severity: {problem.severity}", f"Host: {host}"]
    if problem.since:
        facts.append(f"Since: {problem.since:%Y-%m-%d %H:%M:%S} UTC")
    parts = [problem.summary, "\n".join(facts)]
    if output and output.strip():
        end = "\n".join(without_passwords(output).rstrip()[-_LAST_CHARACTERS:].split("\n")[-_LAST_LINES:])
        parts.append(f"The end of its output:\n\n{end}")
    body = "\n\n".join([*parts, f"Remedy: {problem.remedy}"])
    tone = "failure" if problem.severity == "critical" else "warning"
    return _message(problem.key, f"[{host}] {'Still: ' * is_repeat}{problem.summary}", body, tone)


def about_output(job: Job, output: str, error: str | None) -> Message:
    title = f"[{_host_of(job)}] Output of {job.schedule}" + (f", which failed: {error}" if error else "")
    return _message(f"output:{job.id}", title, output, "info")


def _host_of(job: Job | None) -> str:
    return job.owner.rpartition(":")[0] if job and job.owner else socket.gethostname()


def _message(topic: str, title: str, body: str, tone: str) -> Message:
    # A mail reader would decode what follows "=?" in a subject, even to line breaks.
    title = printable(" ".join(without_passwords(title).split())).replace("=?", "= ?")
    title = title if len(title) <= _LONGEST_TITLE else title[: _LONGEST_TITLE - 3] + "..."
    return Message(topic, title, storable(printable(without_passwords(body), multiline=True), 2 * MAX_TEXT), tone)
