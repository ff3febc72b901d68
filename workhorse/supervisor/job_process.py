"""The program that runs a worker's jobs with `process=True`. It imports the application as the worker has it."""

import contextlib
import faulthandler
import importlib
import importlib.util
import logging
import os
import sys
import traceback
from importlib.machinery import SourceFileLoader
from operator import attrgetter
from typing import NoReturn, cast

import msgspec

from workhorse.app import Workhorse
from workhorse.core.attempt.attempt import Attempt, running
from workhorse.db import forks
from workhorse.host import garbage, streams
from workhorse.model import homes
from workhorse.model.errors import Refused, WorkhorseError
from workhorse.model.text import Secrets, without_passwords
from workhorse.runners.process.messages import DUMP_STACK
from workhorse.runners.process.recipe import Module, Recipe, hook_name
from workhorse.runners.process.runner import IMPORTING
from workhorse.runners.process.server import Server
from workhorse.runners.programs.line import Line
from workhorse.supervisor import logs


def main() -> None:
    end, dump = map(int, sys.argv[1:])
    os.set_inheritable(dump, False)
    forks.keep_from_children(end)
    faulthandler.enable(dump)
    faulthandler.register(DUMP_STACK, dump)
    line = Line.inherited(end)
    if not (message := line.receive()):
        return
    recipe, server = msgspec.convert(message[1], Recipe), Server(line)
    try:
        _set_up(recipe)
        os.environ[IMPORTING] = str(os.getpid())
        app = _import_app(recipe)
        app.settings_for({})
        del os.environ[IMPORTING]
        _bind(app, recipe, server)
        for name, level in recipe.log_levels.items():
            logging.getLogger(name).setLevel(level)
        context = app._context({})
        context.label = recipe.label
        garbage.set_imports_aside()
        server.serve(context, [name for name in recipe.jobs if name in app.registry.jobs])
    except BaseException as error:
        line.say("unfit", without_passwords(_explain(error)))


def _set_up(recipe: Recipe) -> None:
    sys.path[:], sys.argv[:] = recipe.path, recipe.argv
    if recipe.log:
        logs.set_up(**recipe.log, running_job=running.get)
    else:
        streams.replace_standard_streams()


def _import_app(recipe: Recipe) -> Workhorse:
    script = next((module for module in recipe.modules if module.name == "__main__"), None)
    if script and recipe.needs_script:
        _import_script(script)
    for module in recipe.modules:
        if module is not script:
            _import(module)
    if script and not recipe.needs_script and _what_lacks(recipe):  # It may be where a hook is installed.
        _import_script(script)
    if lack := _what_lacks(recipe):
        raise Refused(lack)
    app = _find_app(recipe)
    assert app
    for kind, names in recipe.hooks.items():  # The worker may have imported the modules in another order.
        own = getattr(app.registry, kind)
        own[:] = [own.pop([hook_name(hook) for hook in own].index(name)) for name in names]
    return app


def _find_app(recipe: Recipe) -> Workhorse | None:
    for place in recipe.apps:
        module, _, attribute = place.partition(":")
        with contextlib.suppress(AttributeError):
            found = attrgetter(attribute)(sys.modules.get(module))
            if not isinstance(found, Workhorse):  # It is a job, of an application that no module has a name for.
                found = found.enqueue.__self__._connect.__self__
            return cast(Workhorse, found)
    return None


def _what_lacks(recipe: Recipe) -> str | None:
    if (app := _find_app(recipe)) is None:
        return "importing the job's module makes no Workhorse: give the app a name at the top of a module"
    for kind, names in recipe.hooks.items():
        own = [hook_name(hook) for hook in getattr(app.registry, kind)]
        for name in names:
            if own.count(name) < names.count(name):
                return f"the {kind} hook {name} was added while the program ran; add it when a module is imported"
    return None


def _import(module: Module) -> None:
    try:
        importlib.import_module(module.name)
    except ModuleNotFoundError as error:
        if not f"{module.name}.".startswith(f"{error.name}."):
            raise
        _load(module, module.name)  # The worker has loaded it by its path, as a test runner may.


def _import_script(script: Module) -> None:
    if script.file and os.path.isfile(script.file) and homes.has_main_guard(script.file):
        token = running.set(_Importing())
        _load(script, homes.SCRIPT_IN_CHILD, "__main__")
        running.reset(token)


def _load(module: Module, name: str, *aliases: str) -> None:
    spec = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(module.file)))
    assert spec and spec.loader
    loaded = importlib.util.module_from_spec(spec)
    loaded.__spec__, loaded.__package__ = None, module.package
    sys.modules.update(dict.fromkeys((name, *aliases), loaded))
    spec.loader.exec_module(loaded)


class _Importing(Attempt):
    """Stands for a job while the worker's script is imported, so that the script cannot do its work again."""

    id, name, secrets = 0, "import", Secrets()

    def __init__(self) -> None: ...

    def destination(self, *_: object) -> NoReturn:
        raise Refused('the script enqueues when it is imported; put that under `if __name__ == "__main__":`')


def _bind(app: Workhorse, recipe: Recipe, server: Server) -> None:
    """Keeps the database that the import has named if it is the worker's, since its Engine may have options."""
    is_bound = app.uses_database(recipe.database)
    app.bind(None if is_bound else recipe.database, notifier=server)
    # The URL alone may lead to other tables than the worker's Engine does, as with a `search_path`.
    if recipe.has_engine and not is_bound and recipe.label not in (f"{w.host}:{w.pid}" for w in app.workers.list()):
        raise Refused("the URL of the worker's Engine leads to other tables: bind it when a module is imported")


def _explain(error: BaseException) -> str:
    if isinstance(error, WorkhorseError):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    return f"{type(error).__name__}: {error} ({frames[-1].filename}, line {frames[-1].lineno})"
