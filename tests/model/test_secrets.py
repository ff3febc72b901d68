"""What is masked in errors and logs, and what must stay readable."""

import logging

import pytest

from workhorse.model.text import Secrets, masked, without_passwords


@pytest.mark.parametrize(
    "text",
    [
        "403 for url: https://api.example.com/v1?user=7&api_key={}&page=2",
        "for url 'https://example.com/?X-Amz-Security-Token={}'",
        "url: /v1?access_token={} (Caused by a timeout)",
        "https://example.com/?user[password]={}",
        "host=db password={} dbname=shop",
        "PGPASSWORD={} psql",
        "mysql --password='{}' shop",
        "Login(user='bob', client_secret='{}')",
        "{{'user': 'bob', 'apiKey': '{}'}}",
        '{{"refresh_token":"{}","expires":5}}',
        r'"{{\"token\": \"{}\"}}"',
        "{{b'cookie': b'{}'}}",
        "> Authorization: {}\n> Accept: */*",
        "curl -H 'X-Api-Key: {}' example.com",
        "redis://:{}@cache/0",
    ],
)
@pytest.mark.parametrize("secret", ["x1", "Ab.c-d_9%2B=="])
def test_a_value_after_a_secret_name_is_masked(text, secret):
    hidden = without_passwords(text.format(secret))
    assert hidden == text.format("***") == without_passwords(hidden)


@pytest.mark.parametrize(
    "text",
    [
        "InvalidTokenError: it has expired",
        "bad token: it has expired",
        "Access denied for user 'app' (using password: YES)",
        "KeyError: 'token'",
        "    if token==other or login(user, password=password):",
        '    get(f"{url}?api_key={key}")',
        "https://example.com/?key=7&token=&page=2",
    ],
)
def test_sentences_and_source_stay_readable(text):
    assert without_passwords(text) == text


def test_only_long_texts_under_secret_keys_are_looked_for():
    secrets = Secrets({"name": "a long name", "pwd": "short", "login": {"tokens": ["a/b c\n1234", 123456789]}})
    text = "a long name, short, 123456789, {}, '{}', ?q={}"
    assert secrets.hide(text.format("a/b c\n1234", r"a/b c\n1234", "a%2Fb+c%0A1234")) == text.format(*["***"] * 3)
    assert masked({"url": "https://example.com/?token=1"}) == {"url": "https://example.com/?token=***"}


@pytest.mark.parametrize("password", ["shop", "postgres", "shop2024", "a/b c"])
def test_the_databases_password_is_masked_only_where_it_stands_as_one(password):
    hide = Secrets(password=password).hide
    for text in ("/srv/work{}.csv", "/srv/{}/a.csv", "{}.csv is missing", "mysql://{}@db/x"):
        assert hide(text.format(password)) == text.format(password)
    for text in ("mysql://app:{}@db/x", "app/{}@db", "password={} x", "wrong password '{}'", "mysql -p{} x"):
        assert hide(text.format(password)) == text.format("***")


def test_a_password_that_is_no_word_is_masked_where_it_stands_alone():
    assert Secrets(password="hunter2!x").hide("tried hunter2!x.") == "tried ***."
    assert Secrets(password="postgres").hide('role "postgres" is locked') == 'role "postgres" is locked'


def test_a_job_stores_no_secret_of_its_own(app):
    @app.job
    def sync(account: str, api_key: str) -> None:
        logging.getLogger("shop").warning("trying %s for %s", api_key, account)
        raise ValueError(f"{api_key!r} is refused for {account}")

    job = sync.enqueue("customer-42", "sk_live_123456")
    app.worker().drain()
    detail = app.jobs.detail(job.id)
    assert "'***' is refused for customer-42" in detail.job.error
    assert "trying *** for customer-42" in detail.attempts[0].log
    assert "sk_live" not in repr(detail.attempts)


def test_the_workers_log_of_a_failure_has_no_secret_of_the_job(project):
    project.write(
        "shop.py",
        """
        from workhorse import Workhorse
        app = Workhorse("sqlite:///jobs.db")
        @app.job
        def sync(api_key):
            raise ValueError(f"{api_key} is refused")
        sync.options(unique_key="once").enqueue("sk_live_123456")
        """,
    )
    log = project.run("run", "--drain", "--app", "shop").stderr
    assert "\n    ValueError: *** is refused" in log and "sk_live" not in log
