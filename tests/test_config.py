"""How settings are found, and what is said about bad ones."""

import re
from pathlib import Path

import pytest

from tests.support.servers import reserve_port
from workhorse import InvalidInput
from workhorse.config import Config, _File
from workhorse.model.settings import WorkerOptions

APP = "from workhorse import Workhorse\napp = Workhorse({})\n"
COMMAND = '[schedules.a]\ncron = "@daily"\ncommand = "true"\n'


def files(project):
    return sorted(path.name for path in project.folder.iterdir())


@pytest.mark.parametrize(
    "line", ["--db sqlite:///a.db db upgrade", "db --db sqlite:///a.db upgrade", "db upgrade --db a.db"]
)
def test_db_may_stand_anywhere(cli, project, line):
    assert cli(*line.split()).status == 0
    assert "a.db" in files(project)


def test_the_option_beats_the_environment_which_beats_the_file(cli, project, monkeypatch):
    project.write("workhorse.toml", 'database = "sqlite:///file.db"')
    assert "file.db" in cli("db", "upgrade").out
    monkeypatch.setenv("WORKHORSE_DATABASE_URL", "sqlite:///environment.db")
    assert "environment.db" in cli("db", "upgrade").out
    assert "option.db" in cli("db", "upgrade", "--db", "sqlite:///option.db").out


def test_the_default_database_lies_beside_the_file(cli, project):
    project.write("elsewhere/other.toml", "")
    assert "elsewhere/workhorse.db" in cli("--config", "elsewhere/other.toml", "db", "upgrade").out


SHOP = """
import sqlite3
from sqlalchemy import create_engine
from workhorse import Workhorse
app = Workhorse({})
@app.job
def count():
    sqlite3.connect("jobs.db").execute("SELECT count(*) FROM workhorse_jobs")
"""


@pytest.mark.parametrize("given", ['"sqlite:///jobs.db"', 'create_engine("sqlite:///jobs.db")'])
def test_the_apps_relative_path_starts_beside_the_file_also_for_its_jobs(cli, project, given):
    project.write("shop/shop.py", SHOP.format(given))
    config = ("--config", project.write("shop/workhorse.toml", 'app = "shop"'))
    assert project.run("enqueue", "count", *config).returncode == 0
    assert project.run("run", "--drain", *config).returncode == 0
    assert [job["state"] for job in cli("jobs", "list", "--json", "--db", "shop/jobs.db").json] == ["succeeded"]
    assert files(project) == ["shop"]


def test_a_database_in_use_is_not_left_behind_for_the_one_beside_the_file(cli, project):
    project.write("shop/left.py", APP.format('"sqlite:///jobs.db"'))
    config = ("--config", str(project.write("shop/workhorse.toml", 'app = "left"')))
    assert cli("db", "upgrade", "--db", "jobs.db").status == 0
    said = cli("db", "upgrade", *config).complaint
    assert f"{project.folder}/shop/jobs.db" in said and f"{project.folder}/jobs.db is in use" in said
    assert cli("run", "--dry-run", "--db", "jobs.db", *config).status == 0


@pytest.mark.parametrize(
    ("given", "folder"),
    [("./first.py:app", "here"), ("{}/here/inner/second.py", "here"), ("../there/third.py:app", "there")],
)
def test_the_app_may_be_given_as_a_file(cli, project, monkeypatch, given, folder):
    for name in ("here/first.py", "here/inner/second.py", "there/third.py"):
        project.write(name, APP.format('"sqlite:///jobs.db"'))
    monkeypatch.chdir(project.folder / "here")
    assert f"{folder}/jobs.db" in cli("db", "upgrade", "--app", given.format(project.folder)).out
    assert Path.cwd() == project.folder / "here"
    assert "'./none.py' is neither" in cli("db", "upgrade", "--app", "./none.py:app").complaint


def test_a_new_database_and_a_daemons_files_are_closed_to_other_users(project):
    project.write("workhorse.toml", "").chmod(0o600)
    try:
        assert project.run("start", umask=0o002).returncode == 0
        modes = {path.name: path.stat().st_mode & 0o077 for path in project.folder.rglob("*")}
    finally:
        project.run("kill")
    assert modes["workhorse.db"] == modes["workhorse.db-wal"] == modes["workhorse.log"] == 0o060
    assert not [name for name, mode in modes.items() if mode & 0o007]


@pytest.mark.parametrize("line", ["jobs list", "enqueue x", "run --dry-run", "db upgrade", "start", "watch", "check"])
def test_with_no_source_it_says_how_to_give_one_and_writes_nothing(cli, project, line):
    assert "--db URL" in cli(*line.split()).complaint
    assert files(project) == []


@pytest.mark.parametrize(
    "line", ["jobs list", "queues list", "workers list", "schedules list", "actions", "metrics", "check", "status"]
)
def test_looking_creates_nothing(cli, project, line):
    project.write("workhorse.toml", "")
    assert cli(*line.split()).complaint
    assert files(project) == ["workhorse.toml"]


def test_an_app_with_another_database_is_refused(cli, project):
    project.write("shop.py", APP.format('"sqlite:///a.db"'))
    assert "make them agree" in cli("run", "--dry-run", "--app", "shop:app", "--db", "sqlite:///b.db").complaint


def test_the_url_alone_is_enough_beside_an_app_that_cannot_be_imported(cli, project):
    project.write("workhorse.toml", 'app = "shop:app"\ndatabase = "a.db"')
    project.write("shop.py", "\nraise RuntimeError('no settings')")
    assert cli("db", "upgrade").status == cli("jobs", "list").status == 0
    assert re.search(r"RuntimeError: no settings \(.*shop.py, line 2\)", cli("run", "--dry-run").complaint)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("postgresql://app:hunter2@127.0.0.1:{port}/shop", "cannot connect"),
        ("mysql://app:hunter2@127.0.0.1:{port}/shop", "cannot connect"),
        ("mysql+mysqldb://app:hunter2@127.0.0.1:{port}/shop", "not installed"),
        ("mongodb://app:hunter2@127.0.0.1/shop", "unsupported database"),
        ("app:hunter2@127.0.0.1/shop", "cannot be read"),
        ("shop", "cannot be read"),
        ("", "empty"),
    ],
)
def test_a_bad_url_gets_one_line_without_its_password(cli, given, said):
    reservation, port = reserve_port()
    with reservation:
        result = cli("check", "--db", given.format(port=port))
    assert said in result.complaint and "hunter2" not in result.complaint and result.status == 3


@pytest.mark.databases("mariadb", "postgres")
def test_a_server_needs_db_upgrade(cli, url):
    assert "workhorse db upgrade" in cli("jobs", "list", "--db", url).complaint
    assert "now up to date" in cli("db", "upgrade", "--db", url).out
    assert "already" in cli("db", "upgrade", "--db", url).out
    assert cli("jobs", "list", "--json", "--db", url).json == []


@pytest.mark.parametrize("kind", ["mysql", "mariadb", "postgresql", "oracle"])
def test_db_sql_never_connects(cli, kind, monkeypatch):
    monkeypatch.setattr("workhorse.db.database.Database.connect", lambda _: pytest.fail("it connected"))
    assert "CREATE TABLE workhorse_jobs" in cli("db", "sql", "--db", f"{kind}://").out
    added = cli("db", "sql", "--db", f"{kind}://", "--from", "0").out
    assert "CREATE TABLE workhorse_applications" in added and "CREATE TABLE workhorse_jobs" not in added
    assert "no revision 999" in cli("db", "sql", "--db", f"{kind}://", "--from", "999").complaint


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("pool_sise = 3", "did you mean 'pool_size'"),
        ("pool_size = 'many'", "pool_size must be"),
        ("log_format = 'xml'", "known: json, text"),
        ("boot_timeout = 0", "boot_timeout"),
        ("database = ''", "database"),
        ("app =\u00a0'shop:app'", "no-break space"),
        ("app = \u201cshop:app\u201d", "left double quotation mark"),
        ("app = ", "not valid TOML"),
        ('command = "date +\\%F"', '`command = "date +\\%F"`; only a crontab needs'),
        ("MAILTO=ops@example.com", "set alert_command"),
        ("7 * * * * ./sync.sh", "becomes a [schedules.NAME] table"),
        ("database = mysql://app:hun/ter2@db/shop", "`database = mysql://app:***@db/shop`"),
        ("env = { PGPASSWORD = hunter2 }", "`env = { PGPASSWORD ***`"),
        ("command = mysqldump -phunter2 shop", "`command = mysqldump -p ***`"),
        ('[schedules.a]\ncron = "@daily"\ncomand = "true"', "did you mean 'command'"),
        ('[schedules.d.sh]\ncron = "@daily"\ncommand = "true"', '[schedules."d.sh"]'),
        ("[workers.'a/b']", "workers.a/b: a group's name"),
        ("[workers.mail]\nprocesses = 0", "workers.mail: processes"),
        ("[queues.mail]\nconcurency = 2", "queues.mail: unknown key"),
        ('[schedules.a]\ncron = "61 * * * *"\ncommand = "true"', "schedules.a: "),
        ('[schedules.a]\ncron = "@daily"', "schedules.a: give either command or job"),
        (COMMAND + "timeout = 'soon'", "schedules.a: timeout"),
        (COMMAND + "log_file = 'a.log'", "above the first [header]"),
        (COMMAND + "key = 'b'", "schedules.a: unknown option 'key'"),
    ],
)
def test_a_mistake_in_the_file_is_named_before_anything_starts(cli, project, text, said):
    project.write("workhorse.toml", text)
    result = cli("start")
    assert said in result.complaint and "workhorse.toml" in result.complaint and result.status == 99
    assert files(project) == ["workhorse.toml"]


def test_the_file_may_be_saved_on_windows(cli, project):
    path = project.folder / "workhorse.toml"
    text = 'log_level = "DEBUG"\r\n[schedules."größe"]\r\ncron = "@daily"\r\ncommand = """\r\necho a\r\necho b"""\r\n'
    path.write_bytes(text.encode("utf-8-sig"))
    assert Config.find().full_app().registry.commands["command:größe"].argv[-1] == "echo a\necho b"
    for encoding in ("utf-16", "cp1252"):
        path.write_bytes(text.encode(encoding))
        assert "save it again as UTF-8" in cli("run", "--dry-run").complaint


def test_init_writes_a_file_that_runs_as_it_is(cli, project):
    assert cli("init").status == 0
    assert cli("run", "--dry-run").status == 0
    assert files(project) == ["workhorse.toml"]
    assert project.run("run", "--drain").returncode == 0
    assert cli("schedules", "list", "--json").json == []
    assert "exists already" in cli("init").complaint


def test_init_names_the_step_that_makes_the_tables_of_an_apps_own_database(cli, project):
    assert "next: `workhorse db upgrade`, then" in cli("init", "--app", "shop:app").out


def test_init_keeps_a_password_from_other_users(cli, project):
    assert "hunter2" not in cli("init", "--db", "postgresql://app:hunter2@127.0.0.1/shop", "--app", "shop:app").out
    assert (project.folder / "workhorse.toml").stat().st_mode & 0o077 == 0
    assert (Config.find().app, Config.find().database.password) == ("shop:app", "hunter2")


def test_dry_run_shows_the_groups_as_the_options_change_them(cli, project):
    project.write("workhorse.toml", '[workers.mail]\nqueues = ["mail"]\nprocesses = 2\n[workers.rest]\npool_size = 3')
    assert re.search(r"mail: 2 x .* queues: mail\n.*rest: 1 x pool size 3", cli("run", "--dry-run").out)
    assert "mail" not in cli("run", "--dry-run", "--group", "rest").out
    assert re.findall(r"workers .*queues: (.*)", cli("run", "--dry-run", "--queue", "a", "--queue", "-").out) == ["- a"]
    assert "unknown group" in cli("run", "--dry-run", "--group", "male").complaint


def test_every_key_is_documented():
    text = (Path(__file__).parents[1] / "docs/reference/settings.md").read_text()
    for key in (*_File.__struct_fields__, *WorkerOptions.__annotations__):
        assert f"`{key}`" in text or f"[{key}." in text, key


def test_the_file_sets_the_release_and_how_long_jobs_may_wait(project):
    text = 'release = "1.4"\nmax_wait = "5m"\n[queues.mail]\nmax_wait = 30'
    registry = Config.find(config=project.write("workhorse.toml", text)).full_app().registry
    assert (registry.release, registry.max_wait, registry.queue_rules["mail"].max_wait) == ("1.4", 300, 30)
    for text, cause in (
        ("retries = 3", r"Workhorse\(retries="),
        ("max_wait = 0", "max_wait"),
        ("release = 1.4", "str"),
    ):
        with pytest.raises(InvalidInput, match=cause):
            Config.find(config=project.write("workhorse.toml", text))
