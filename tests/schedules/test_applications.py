"""Several applications in one database: each retires only its own schedules, and drops only its own queue rules."""

import contextlib

import pytest
from sqlalchemy import select

from tests.support.schedules import DAY, age_schedule, daily, drain, noop_job
from workhorse import InvalidInput, Workhorse
from workhorse.config import Config
from workhorse.tables import schema


@pytest.fixture
def release(app, url):
    """Makes an application of words: `name=shop`, `!command`, `+` for a rule and a schedule, or a job's name."""

    def release(words):
        words = words.split()
        name = next((word[5:] for word in words if word.startswith("name=")), None)
        made = stack.enter_context(contextlib.closing(Workhorse(url, name=name, polling_interval=0.05)))
        for word in words:
            if word.startswith("!"):
                made.command(word[1:], "true", cron=daily())
            elif word.isalpha():
                noop_job(made, word)
        if "+" in words:
            made.queue("orders", ordered=True)
            made.schedule("nightly", "workhorse.builtin.cleanup_succeeded_jobs", cron=daily())
        return made

    with contextlib.ExitStack() as stack:
        yield release


def has_rule(app):
    with app.engine.connect() as connection:
        return bool(connection.execute(select(schema.queue_rules)).all())


def retires(app, key="nightly"):
    age_schedule(app, key, 2 * DAY, "declared_at")
    return app.schedules.get(key).retired


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize(
    ("releases", "is_removed"),
    [
        ("a b c +, a b c", True),
        ("a b c +, a b x", True),
        ("a +, a", True),
        ("!a !b +, !a !b", True),
        ("a b c +, x y z +, x y z", True),
        ("a b c +, a b x +, a x y +, x y z", True),
        ("a b c +, name=shop a b c", True),
        ("a b c +, name=shop a b c +, name=shop x", True),
        ("name=shop +, name=shop", True),
        ("a b c +, a x y", False),
        ("a b +, a", False),
        ("a +, a x y", False),
        ("!a !b +, !a !x", False),
        ("+, ", False),
        ("name=shop a b +, name=blog a b", False),
        ("name=shop a b +, a b", False),
    ],
)
def test_only_its_own_application_removes_a_rule_or_a_schedule(app, release, releases, is_removed):
    for words in releases.split(","):
        drain(release(words))
    assert (not has_rule(app), retires(app)) == (is_removed, is_removed)


def test_a_schedule_whose_host_is_gone_stays_a_problem_until_its_application_returns_without_it(app, release):
    drain(release("a b c +"))
    age_schedule(app, "nightly", 2 * DAY, "declared_at", "due_at", "next_at")
    with release("a x y").worker():
        assert [problem.kind for problem in app.problems()] == ["schedule_late"] and has_rule(app)
    drain(release("a b c"))
    assert app.schedules.get("nightly").retired and not app.problems() and not has_rule(app)
    drain(release("a b c +"))
    assert not retires(app)


def test_a_rule_of_two_applications_stays_until_both_have_removed_it(app, release):
    for words in ("name=shop +", "name=blog +", "name=blog"):
        drain(release(words))
        assert has_rule(app)
    drain(release("name=shop"))
    assert not has_rule(app)


@pytest.mark.databases("sqlite")
def test_a_removed_command_does_not_make_its_application_another(app, release):
    for words in ("!backup !mirror", "!report !mirror"):
        drain(release(words))
    assert not retires(app, "backup")
    drain(release("!mirror"))
    assert retires(app, "backup")


@pytest.mark.databases("sqlite")
def test_neither_a_deploy_under_way_nor_a_worker_that_only_adds_retires_a_schedule(app, release):
    with release("a +").worker():
        drain(release("a"))
    drain(release("a"), rewrite_declarations=False)
    assert not retires(app)


def test_the_file_names_the_application_unless_the_code_names_another(project, monkeypatch):
    monkeypatch.syspath_prepend(project.folder)
    project.write("named_shop.py", "from workhorse import Workhorse\napp = Workhorse(name='shop')")
    file = project.write("workhorse.toml", 'name = "blog"')
    assert Config.find(config=file).full_app().registry.name == "blog"
    with pytest.raises(InvalidInput, match="named 'shop', not 'blog'"):
        Config.find(config=file, app="named_shop").full_app()
    with pytest.raises(InvalidInput, match="blank"):
        Config.find(config=project.write("workhorse.toml", 'name = " "'))
