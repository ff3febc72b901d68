from shop.library import task
from shop.models import Note


class Oops(Exception):
    pass


@task
def echo(first: int = 0, *args, **kwargs):
    return [first, args, kwargs]


@task
def fail():
    raise Oops("no")


@task
def raise_quoting(is_own, message):
    raise (Oops if is_own else ValueError)(message)


@task(takes_context=True)
def about(context, word):
    return [context.attempt, context.task_result.id, context.task_result.status, word]


@task
async def count():
    return await Note.objects.acount()


@task
def write_and_fail(text):
    Note.objects.create(text=text)
    raise Oops("no")
