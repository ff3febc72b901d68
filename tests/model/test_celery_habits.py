"""What someone who comes from Celery writes first is refused with what to write instead."""

import asyncio

import pytest

from workhorse import InvalidInput, Workhorse
from workhorse.model import celery_names
from workhorse.model.options import DefinitionOptions, EnqueueOptions
from workhorse.testing import sandbox

app = Workhorse()


@app.job(result=True)
def double(number: int) -> int:
    return 2 * number


def test_an_option_of_celerys():
    with pytest.raises(InvalidInput, match=r"'eta'; write \.options\(perform_at="):
        double.options(eta=None)
    with pytest.raises(InvalidInput, match="'rate_limit'; a rate belongs to a queue"):
        app.job(rate_limit="10/m")
    assert not celery_names.OPTIONS.keys() & {*DefinitionOptions.__annotations__, *EnqueueOptions.__annotations__}


def test_a_method_of_celerys_unless_the_function_has_it():
    with pytest.raises(AttributeError, match=r"job 'double' has no 'delay'; write \.enqueue"):
        double.delay(1)

    def slow(): ...

    slow.delay = 5
    assert Workhorse().job(slow).delay == 5


def test_a_schedules_arguments():
    with pytest.raises(InvalidInput, match="'args'; did you mean 'params'"):
        app.schedule("beat", double, every=30, args=(1,))
    with pytest.raises(InvalidInput, match="not a call, and its arguments as params="):
        app.schedule("beat", double.call(1), every=30)


def test_a_batch_is_not_taken_for_the_job_with_its_id():
    with sandbox(app) as jobs:
        with app.batch(then=double.call(50)) as batch:
            assert double.enqueue(1).id == batch.id
        jobs.run()
        with pytest.raises(InvalidInput, match="not a batch"):
            double.wait(batch)
        with pytest.raises(InvalidInput, match="not a batch"):
            asyncio.run(double.wait_async(app.batches.get(batch.id)))
        assert double.wait(app.batches.get(batch.id).then_id) == 100


def test_celerys_decorator():
    with pytest.raises(AttributeError, match=r"write @app\.job"):
        app.task(lambda: None)
