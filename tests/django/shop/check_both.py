"""Django 6's tasks beside those of the backport."""

from django import tasks
from django.tasks import exceptions
from django.test import TestCase

from shop.check_tasks import run
from shop.library import signals
from shop.library_tasks import echo


@tasks.task
def native():
    pass


class SideBySide(TestCase):
    def test_each_has_its_own_classes_signals_and_exceptions(self):
        heard = []

        def hear(signal, task_result, **_):
            heard.append((signal, task_result.task))

        for signal in (signals.task_finished, tasks.signals.task_finished):
            signal.connect(hear)
        assert isinstance(native.enqueue(), tasks.TaskResult) and not isinstance(echo.enqueue(), tasks.TaskResult)
        run()
        self.assertCountEqual(heard, [(tasks.signals.task_finished, native), (signals.task_finished, echo)])
        self.assertRaises(exceptions.TaskResultDoesNotExist, native.get_result, "unknown")
        self.assertRaises(exceptions.InvalidTask, native.using, queue_name="mail")
