"""The part of the tour that runs the statements of the outbox."""

from workhorse.alerts import alert_rows
from workhorse.problems.kinds import Problem


def post_and_deliver(store):
    problem = Problem.of("backlog", "mail", "mail waits", "It is slow.", "Add workers.")
    alert, message = (
        alert_rows.Entry(problem, "a1.0"),
        alert_rows.Message(problem.key, "é" * 200, "é" * 30_000, "warning"),
    )
    store.write(alert_rows.apply, [alert_rows.Change(None, alert, message)])
    store.write(alert_rows.note_down, alert_rows.Trouble("a1.0", "alert_failing", "address 1", "it hangs"))
    [key] = store.read(alert_rows.waiting)["a1.0"]
    assert alert in store.read(alert_rows.open_alerts) and store.read(alert_rows.message, key) == message
    assert (list(store.read(alert_rows.troubles)), store.write(alert_rows.remove_old)) == (["a1.0"], 0)
    store.write(alert_rows.remove, key)
    store.write(alert_rows.note_up, "a1.0")
