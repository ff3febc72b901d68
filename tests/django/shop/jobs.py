"""Jobs of Workhorse's own API."""

import asyncio
import os
import time
from pathlib import Path

from django.db import connection, transaction

from shop.models import Note
from workhorse.django import app


@app.job
def version():
    Path("first").touch()


@app.job(result=True)
def read(text: str) -> bool:
    return Note.objects.filter(text=text).exists()


@app.job(atomic=True, result=True)
def write(text: str, fail: bool = False, until: str = ".") -> str:
    Note.objects.count()
    Note.objects.create(text=text)
    read.enqueue(text)
    transaction.on_commit(lambda: Note.objects.create(text=f"{text} committed"))
    Path(f"{text}.written").touch()
    while not Path(until).exists():
        time.sleep(0.01)
    if fail:
        raise ValueError(text)
    return text


@app.job(atomic=True)
async def write_async(text: str, fail: bool = False):
    await Note.objects.acreate(text=text)
    await asyncio.sleep(0)
    await read.enqueue_async(text)
    if fail:
        raise ValueError(text)


@app.job(process=True, atomic=True, result=True)
def in_process(text: str) -> int:
    Note.objects.create(text=text)
    return os.getpid()


@app.job(atomic=True)
def write_and_commit(text: str):
    Note.objects.create(text=text)
    with connection.cursor() as cursor:
        cursor.execute("/* at once */ COMMIT")


@app.job
def write_in_a_block(text: str):
    with transaction.atomic():
        Note.objects.create(text=text)
        Path(f"{text}.written").touch()
        time.sleep(100)


@app.job
def wait_for(file: str):
    while not Path(file).exists():
        time.sleep(0.01)
