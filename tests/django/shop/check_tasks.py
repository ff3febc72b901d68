"""The contract of django.tasks, and of its backport."""

from datetime import timedelta

from django.core.exceptions import ImproperlyConfigured
from django.db import connection
from django.test import TestCase
from django.utils import timezone
from django.utils.safestring import mark_safe
from django.utils.translation import gettext_lazy

from shop.library import InvalidTask, backend, errors, package, signals
from shop.library_tasks import Oops, about, count, echo, fail, raise_quoting
from shop.models import Note
from workhorse.django import app
from workhorse.testing import sandbox


def run(**options):
    with sandbox(app) as jobs:
        return [job.public_id for job in jobs.run(**options)]


class Contract(TestCase):
    def test_results(self):
        Note.objects.create(text="a")
        made = [echo.enqueue("1", (2,), x={3: b"4"}), echo.enqueue(first=5), about.enqueue("hi"), count.enqueue()]
        stored = echo.get_result(made[0].id)
        assert (stored.status, stored.attempts, stored.started_at, stored.task) == ("READY", 0, None, echo)
        assert stored == made[0]
        assert (stored.args, stored.kwargs) == (["1", [2]], {"x": {"3": "4"}})
        assert echo.get_result(made[1].id).kwargs == {"first": 5}
        run()
        for one in made:
            one.refresh()
            assert one.attempts == 1 and one.enqueued_at <= one.started_at <= one.finished_at
        values = [["1", [[2]], {"x": {"3": "4"}}], [5, [], {}], [1, made[2].id, "RUNNING", "hi"], 1]
        assert [one.return_value for one in made] == values

    def test_a_number_leads_only_to_a_task_without_a_public_id(self):
        result = echo.enqueue(1)
        with sandbox(app):
            number = str(app.jobs.get(result.id).id)
        self.assertRaises(errors.TaskResultDoesNotExist, echo.get_result, number)
        with connection.cursor() as cursor:
            cursor.execute("UPDATE workhorse_jobs SET public_id = NULL")  # So 0.2 stored it.
        assert (echo.get_result(number).id, echo.get_result(number).args) == (number, [1])

    def test_errors_and_signals(self):
        heard = []

        def hear(task_result, **_):
            heard.append((task_result.status, len(task_result.errors)))

        for signal in (signals.task_enqueued, signals.task_started, signals.task_finished):
            signal.connect(hear)
        result = fail.enqueue()
        self.assertRaises(Oops, run)
        result.refresh()
        assert heard == [("READY", 0), ("RUNNING", 0), ("FAILED", 1)]
        assert (result.status, result.attempts, result.errors[0].exception_class) == ("FAILED", 1, Oops)
        assert 'raise Oops("no")' in result.errors[0].traceback

    def test_the_class_of_an_error_whose_message_quotes_another(self):
        for is_own, kind in ((False, ValueError), (True, Oops)):
            result = raise_quoting.enqueue(is_own, f"it said:\nfoo.bar.{kind.__name__}: no")
            self.assertRaises(kind, run)
            assert raise_quoting.get_result(result.id).errors[0].exception_class is kind

    def test_texts_of_djangos_own_kinds(self):
        assert echo.enqueue(mark_safe("<p>"), [gettext_lazy("Yes")]).args == ["<p>", ["Yes"]]

    async def test_async_calls(self):
        result = await echo.aenqueue(1)
        assert isinstance(result, package.TaskResult) and (await echo.aget_result(result.id)).args == [1]

    def test_order(self):
        later = echo.using(run_after=timezone.now() + timedelta(minutes=5), priority=100)
        last, low, high = later.enqueue(), echo.using(priority=-1).enqueue(), echo.using(priority=1).enqueue()
        assert echo.get_result(last.id).task == later
        assert (run(), run(within="1h")) == ([high.id, low.id], [last.id])

    def test_routes_in_the_settings_override_the_definition_but_not_using(self):
        def with_route(**options):
            entry = {"BACKEND": "workhorse.django.Backend", "QUEUES": ["default", "mail"]}
            return self.settings(TASKS={"default": entry | {"OPTIONS": {"routes": {"shop.*.echo": options}}}})

        with with_route(queue="search", retries=3, priority=5):
            made = [echo.enqueue(), echo.using(priority=1).enqueue(), echo.using(queue_name="mail").enqueue()]
            self.assertEqual([echo.get_result(one.id) for one in made], made)
        made.append(echo.enqueue())
        with sandbox(app):
            stored = [(job.queue, job.priority, job.retries) for job in map(app.jobs.get, [one.id for one in made])]
        self.assertEqual(stored, [("search", 5, 3), ("search", -1, 3), ("mail", 5, 3), ("default", 0, 0)])
        with self.assertRaisesMessage(ImproperlyConfigured, "did you mean 'retries'"), with_route(retrys=3):
            pass

    def test_queues_are_unlimited(self):
        echo.enqueue()
        with sandbox(app) as jobs:
            assert len(jobs.enqueued(echo)) == 1
        assert app.registry.queue_rules["default"].limit is None

    def test_a_task_follows_a_batch(self):
        with app.batch(then=app.find_job(echo).call(7)) as batch:
            echo.enqueue()
        with sandbox(app) as jobs:
            jobs.run()
            then_id = app.jobs.get(app.batches.get(batch.id).then_id).public_id
        assert echo.get_result(then_id).return_value == [7, [], {}]

    def test_refusals(self):
        self.assertRaisesMessage(TypeError, "@task or @app.job, not both", app.job, echo)
        self.assertRaisesMessage(InvalidTask, "'mail'", echo.using, queue_name="mail")
        self.assertRaisesMessage(TypeError, "datetime", echo.enqueue, timezone.now())
        self.assertRaises(errors.TaskResultMismatch, fail.get_result, echo.enqueue().id)
        for id in ("0", "x", "9" * 19, "", "\0", "x" * 999):
            self.assertRaises(errors.TaskResultDoesNotExist, echo.get_result, id)
            self.assertRaises(errors.TaskResultDoesNotExist, backend.get_result, id)
