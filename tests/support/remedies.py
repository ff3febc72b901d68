"""An operator who reads the problems and follows their remedies."""

import re
import shlex

import pytest

from tests.support.waiting import wait_until
from workhorse.cli.root import invoke


class Operator:
    """Reads the list of problems, and types what the remedies say."""

    def __init__(self, app, url):
        self._app, self._url = app, url

    def finds(self, kind):
        problem = wait_until(lambda: next((one for one in self._app.problems() if one.kind == kind), None), what=kind)
        assert problem.summary and problem.cause and problem.remedy
        return problem

    def is_left_with(self, *kinds):
        def found():
            return sorted(problem.kind for problem in self._app.problems())

        try:
            wait_until(lambda: found() == sorted(kinds))
        except AssertionError:
            assert found() == sorted(kinds)

    def applies(self, problem, beginning, *more):
        """Run the command of the remedy that begins so."""
        (command,) = re.findall(rf"`workhorse ({beginning}[^`]*)`", problem.remedy)
        assert self.types(*shlex.split(command), *more) == 0

    def types(self, *arguments):
        return invoke([*arguments, "--db", self._url])


@pytest.fixture
def operator(app, url):
    return Operator(app, url)
