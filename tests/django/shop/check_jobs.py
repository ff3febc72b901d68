"""Django's runner runs these, on its test database."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from django.db import DatabaseError, IntegrityError, connection, transaction
from django.test import TestCase, TransactionTestCase
from django.utils.safestring import mark_safe
from django.utils.translation import gettext_lazy

from shop.jobs import read, write, write_and_commit, write_async
from shop.models import Note
from workhorse import InvalidInput
from workhorse.django import app
from workhorse.testing import sandbox


class Checks:
    def setUp(self):
        self.jobs = self.enterContext(sandbox(app, connection))
        assert self.jobs.enqueued() == []  # No other test has left any.

    def waiting(self):
        return [job.arguments["text"] for job in self.jobs.enqueued(read)]

    def test_enqueues_follow_savepoints(self):
        with transaction.atomic():
            read.enqueue(Note.objects.create(text="kept").text)
            with self.assertRaises(KeyError), transaction.atomic():
                read.enqueue_many([{"text": "a"}, {"text": "b"}])
                read.options(unique_key="u").enqueue("unique")
                read.options(debounce_key="d").enqueue("debounced")
                with app.batch(then=read.call("then")):
                    read.enqueue("member")
                raise KeyError
            assert [read.options(unique_key="u").enqueue(text).created for text in "12"] == [True, False]
            assert [read.options(debounce_key="d").enqueue(text).created for text in "34"] == [True, False]
        assert self.waiting() == ["kept", "1", "4"]
        assert next((job.name, job.result) for job in self.jobs.run()) == ("shop.jobs.read", True)

    def test_a_batch_exists_whole_or_not_at_all(self):
        with self.assertRaises(KeyError), app.batch(then=read.call("never")):
            read.enqueue("lost")
            raise KeyError
        with app.batch(then=read.call("then")) as batch, ThreadPoolExecutor(1) as pool:
            read.enqueue("member")
            pool.submit(read.options(batch=batch).enqueue, "from a thread").result()
        self.assertEqual([job.arguments["text"] for job in self.jobs.run()], ["member", "from a thread", "then"])

    def test_an_atomic_job_leaves_all_or_nothing(self):
        for job in (write, write_async):
            job.enqueue("lost", fail=True)
            self.assertRaises(ValueError, self.jobs.run)
        write_and_commit.enqueue("lost")
        self.assertRaisesMessage(InvalidInput, "atomic=False", self.jobs.run)
        assert (Note.texts(), self.waiting()) == ([], [])
        write.enqueue("a")
        write_async.enqueue("b")
        assert sorted(str(job.result) for job in self.jobs.run()) == ["None", "True", "True", "a"]

    async def test_async_code(self):
        async with app.batch():
            await write_async.enqueue_async("a")
        await write.enqueue_async("b")
        assert len(await self.jobs.run_async()) == 4
        assert await Note.objects.filter(text__in="ab").acount() == 2

        async def fill(text):
            async with app.batch():
                await read.enqueue_async(text)
                if text == "lost":
                    raise KeyError

        await asyncio.gather(*map(fill, ("lost", "c", "lost", "d")), return_exceptions=True)
        assert sorted(job.arguments["text"] for job in await self.jobs.enqueued_async(read)) == ["c", "d"]

    def test_texts_of_djangos_own_kinds(self):
        read.options(unique_key=mark_safe("key"), meta={"a": mark_safe("b")}).enqueue(mark_safe("<p>"))
        read.enqueue(gettext_lazy("Yes"))
        assert sorted(self.waiting()) == ["<p>", "Yes"]

    def test_a_broken_transaction_gets_djangos_error(self):
        with transaction.atomic():
            Note.objects.create(text="a")
            self.assertRaises(IntegrityError, Note.objects.create, text="a")
            self.assertRaises(DatabaseError, read.enqueue, "a")


class InATransaction(Checks, TestCase):
    pass


class WithCommits(Checks, TransactionTestCase):
    pass
