"""The part of the tour that runs the statements of the outbox."""

from workhorse.alerts import outbox
from workhorse.problems.kinds import Problem


def post_and_deliver(store):
    problem = Problem.of("backlog", "mail", "mail waits", "It is slow.", "Add workers.")
    change, message = outbox.Told("a1.0", problem), outbox.Message(problem.key, "é" * 200, "é" * 30_000, "warning")
    store.write(outbox.post_changes, [(change, message)])
    store.write(outbox.note_down, outbox.Trouble("a1.0", "alert_failing", "address 1", "it hangs"))
    [key] = store.read(outbox.waiting)["a1.0"]
    assert (store.read(outbox.told), store.read(outbox.message, key)) == ([change], message)
    assert (list(store.read(outbox.troubles)), store.write(outbox.remove_old)) == (["a1.0"], 0)
    store.write(outbox.remove, key)
    store.write(outbox.note_up, "a1.0")
