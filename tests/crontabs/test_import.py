"""The expected folders, shells, inputs and variables are those of Debian's cron."""

import os
import pwd
import random
import re
import tomllib

import pytest

from workhorse.config import Config
from workhorse.crontabs.shell import discards_errors, has_pipe, program_name, skips_if_locked

ME = pwd.getpwuid(os.getuid()).pw_name


def tables(text):
    """Returns each schedule with the file's defaults applied."""
    file = tomllib.loads(text)
    assert file.keys() <= {"defaults", "schedules"}
    defaults = file["defaults"]
    return {
        key: defaults | table | {"env": defaults.get("env", {}) | table.get("env", {})}
        for key, table in file.get("schedules", {}).items()
    }


@pytest.fixture
def imported(cli, project, monkeypatch):
    monkeypatch.setenv("HOME", str(project.folder))

    def imported(text, *options, status=0):
        (project.folder / "tab").write_bytes(text if isinstance(text, bytes) else text.encode())
        imported.result = result = cli("import-crontab", "tab", *options)
        assert result.status == status, result.err
        return tables(result.out)

    return imported


def test_a_messy_crontab_runs_as_under_cron(project):
    home = project.write("home/sub/x", "").parents[1]
    crontab = [
        "\ufeff# Nightly work",
        f"HOME = {home}",
        'MAILTO=""',
        '0 3 * * *\techo "$PWD|$SHELL|$PATH|$LOGNAME|${LATER-unset}" > plain # no part of the output',
        "LATER = ' $HOME ~ '  ",
        "LOGNAME=other",
        '  @daily  cd sub && echo "[$LATER] $LOGNAME" >>later 2>&1',
        r"*/90 * * * 1-5 cat > input%Dear Joe,%%100\% of a\\b",
        r"0 0 1 1 * printf '\%s' 'a\\b#c' > escapes; cat >> escapes",
        r"@hourly echo 'a\nb' | cat > piped",
        "@weekly false | cat",
    ]
    result = project.run("import-crontab", input="\r\n".join(crontab))
    assert result.returncode == 0 and "# Nightly work\n" in result.stdout
    project.write("workhorse.toml", result.stdout)
    app = Config.find(config=project.folder / "workhorse.toml").full_app()
    app.migrate()
    app.worker().drain()
    jobs = [app.schedules.run(key) for key in tables(result.stdout)]
    app.worker().drain()
    assert [app.jobs.get(job.id).state for job in jobs] == ["succeeded"] * 5 + ["failed"]
    app.close()
    assert [(home / name).read_text() for name in ("plain", "sub/later", "input", "escapes", "piped")] == [
        f"{home}|/bin/sh|/usr/bin:/bin|{ME}|unset\n",
        f"[ $HOME ~ ] {ME}\n",
        "Dear Joe,\n\n100% of a\\\\b\n",
        "a\\b#c",
        "a\nb\n",
    ]


@pytest.mark.parametrize(
    ("text", "command", "stdin"),
    [
        ("a%", "a", None),
        ("a%%", "a", "\n"),
        ("a%b%", "a", "b\n"),
        (r"a\\%b\\%c", "a\\", "b\\%c\n"),
        ("a\\ ", "a\\ ", None),
    ],
)
def test_percent_and_backslash(imported, text, command, stdin):
    (table,) = imported(f"@daily {text}\n").values()
    assert (table["command"], table.get("stdin")) == (command, stdin)


def test_settings_apply_to_later_lines_and_the_file_is_accepted(imported, cli, project):
    found = imported(
        "@reboot a\nMAILTO=ops@example.com, root\nMAILFROM=cron@example.com\nCRON_TZ=Asia/Tokyo\n"
        "*/90 * * * * flock -n /tmp/b.lock b | cat\n"
        "MAILTO=\nCRON_TZ=\nSHELL=/bin/dash\nA=b # c\n@daily c | cat\n"
    )
    a, b, c = found["a"], found["b"], found["c"]
    assert (a["cron"], a["cwd"], b["cron"], b["overlap"]) == ("@reboot", str(project.folder), "0 * * * *", "skip")
    assert b["alert_to"] == ["mailto://localhost?to=ops@example.com,root&from=cron@example.com"]
    assert b["mail_output"] and b["timezone"] == "Asia/Tokyo"
    assert "alert_to" not in a and c["alert_to"] == []
    assert not {"mail_output", "timezone", "overlap", "user"} & {*a, *c}
    assert [os.path.basename(one["env"]["SHELL"]) for one in (a, b, c)] == ["sh", "bash", "dash"]
    assert c["env"]["A"] == "b # c" and "A" not in b["env"]
    for word in ("tab:5: it has a pipe", "pip install apprise", "*/90"):
        assert word in imported.result.err and word in imported.result.out
    project.write("workhorse.toml", imported.result.out)
    assert cli("run", "--dry-run").status == 0


def test_system_files_keep_their_users_and_their_own_variables(cli, project):
    project.write("cron.d/one", "A=1\n@daily\troot\tfirst\n")
    project.write("cron.d/two", "1 2 * * * nobody second\n@daily no-such-user third\n@daily root\n")
    project.write("cron.d/two.dpkg-old", "1 2 * * * nobody second\n")
    result = cli("import-crontab", "--system", "cron.d/one", "cron.d/two", "cron.d/two.dpkg-old")
    found = tables(result.out)
    assert [(key, one["user"], one["env"]["LOGNAME"], "A" in one["env"]) for key, one in found.items()] == [
        ("one-first", "root", "root", True),
        ("two-second", "nobody", "nobody", False),
    ]
    assert found["two-second"]["env"]["HOME"] == pwd.getpwnam("nobody").pw_dir
    assert os.path.isdir(found["two-second"]["cwd"])
    assert re.findall(r"cron.d/(\S+): NOT", result.err) == ["two:2", "two:3", "two.dpkg-old"] and result.status == 1


def test_the_owner_can_be_named(imported, cli):
    assert imported("@daily a\n", "--user", "nobody")["a"]["user"] == "nobody"
    assert "each line names its user" in cli("import-crontab", "--system", "--user", "nobody").complaint
    assert "missing: No such file" in cli("import-crontab", "tab", "missing").complaint


def test_what_is_not_carried_over_is_named(imported):
    lost = [
        *(b"61 * * * * a", b"0 0 31 2 * a", b"@often a", b"* * * * *", b"0 0 12 * * ? a", b"export A=1"),
        *(
            b"@daily caf\xe9",
            b"@daily a\0b",
            b"0 8 * * * root a",
            b"MAILTO=a&b",
            b"MAILTO=a@db1",
            b"CONTENT_TYPE=text/html",
        ),
        *(b'DIR="/a" # b', b"@daily ls $DIR/*", b"CRON_TZ=Mars/Base", b"@daily a"),
    ]
    assert list(imported(b"\n".join([*lost, b"CRON_TZ=UTC", b"# caf\xe9", b"@daily kept\n"]), status=1)) == ["kept"]
    for text in (imported.result.out, imported.result.err):
        assert re.findall(r"tab:(\d+): NOT CARRIED OVER", text) == [str(n + 1) for n in range(len(lost))]
    assert "#   @daily ls $DIR/*\n" in imported.result.out
    for whole_file in ("@daily a\n".encode("utf-16"), b"# a\r@daily a\r", b"#" * 2_000_001):
        assert imported(whole_file, status=1) == {}


def test_one_bad_address_leaves_the_others_their_mail(imported):
    found = imported("MAILTO=ops@example.com,ann@db1,root\n@daily a\n", status=1)
    assert found["a"]["alert_to"] == ["mailto://localhost?to=ops@example.com,root"] and found["a"]["mail_output"]
    assert "NOT CARRIED OVER: 'ann@db1'" in imported.result.err


def test_keys_are_unique_and_survive_a_new_order(imported):
    lines = [f"{n % 60} {n // 60} * * * /opt/job{n % 400}.sh\n" for n in range(1000)]
    found = imported("".join(lines))
    assert len(found) == 1000 and found == imported("".join(reversed(lines)))
    assert len(imported("@daily a\n" * 3)) == 3


@pytest.mark.parametrize(
    ("command", "name", "is_piped", "skips"),
    [
        ("cd /srv && flock -xn /tmp/a.lock timeout 5m ./sync.sh >> log 2>&1", "sync", False, True),
        ("[ -x /bin/a ] || A=1 nice -n 19 python3 '/opt/report.py' 'a|b' >| c # d | e", "report", False, False),
        ("flock -w 5 /tmp/lock mysqldump -psecret|gzip -n ", "mysqldump", True, False),
        ("sudo -u joe php -r 'secret()' \\| x", "x", False, False),
    ],
)
def test_what_a_command_tells(command, name, is_piped, skips):
    assert (program_name(command), has_pipe(command), skips_if_locked(command)) == (name, is_piped, skips)


def test_no_text_leaves_its_string_or_drives_a_terminal(imported):
    pieces = [
        *"\"'\\#=[]{}.,$ \t\r\x08\x0b\x0c\x1b\x7f\x85\x9b\u2028\u202e\U000e0001é😀",
        '"""',
        "'''",
        "[x]",
        "\\u0041",
    ]
    chance = random.Random(7)
    texts = ["a" + "".join(chance.choices(pieces, k=chance.randrange(12))) + "z" for _ in range(200)]
    names = ["n" + re.sub(r"[\s=\"']", "", text) for text in texts]
    crontab = ""
    for name, text in zip(names, texts, strict=True):
        command = text.replace("\\", "\\\\")
        crontab += f"#{text}\n{name}={text}\n@daily {command}%{text}\n@{text} a\n"
    found = imported(crontab, status=1).values()
    assert [(one["command"], one["stdin"], one["env"][name]) for one, name in zip(found, names, strict=True)] == [
        (text, text + "\n", text) for text in texts
    ]
    assert all(one.keys() == {"cron", "command", "stdin", "cwd", "env", "per_host"} for one in found)
    assert not re.search("[\0-\t\x0b-\x1f\x7f-\x9f\u2028\u202e]", imported.result.out + imported.result.err)


def test_errors_that_are_thrown_away_are_remarked_on_once(imported):
    assert all(map(discards_errors, ["a >/dev/null 2>&1 # quiet", "a &> /dev/null", "a 2>/dev/null >log"]))
    assert not any(map(discards_errors, ["a >/dev/null", "a 2>&1 >/dev/null", "a 2>/dev/null && b", "a >>log 2>&1"]))
    imported("@daily a\n@daily b >/dev/null 2>&1\n@daily c 2>/dev/null\n")
    assert re.findall(r"tab:(\d): .*/dev/null", imported.result.err) == ["2"]
