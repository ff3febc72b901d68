"""What a user installs."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import workhorse

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The folder into which a freshly built wheel was unpacked."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_holds_every_source_file(installed):
    for package, source in (("workhorse", ROOT / "workhorse"), ("workhorse_tui", ROOT / "tui/workhorse_tui")):
        files = {path.relative_to(source) for path in source.rglob("*.*") if "__pycache__" not in path.parts}
        assert {path.relative_to(installed / package) for path in (installed / package).rglob("*.*")} == files
        assert Path("py.typed") in files
    assert list(installed.rglob("*.tcss"))


def test_mypy_catches_a_wrong_argument_to_enqueue(installed, project):
    project.write(
        "shop.py",
        """\
        from workhorse import Workhorse
        app = Workhorse("sqlite:///jobs.db")
        @app.job(retries=3)
        def charge(invoice_id: int) -> str: return ""
        class Report:
            def __init__(self, year: int) -> None: ...
        report = app.job(Report)
        number: int = charge.options(queue="q", delay="1m").enqueue(42).id
        text: str = charge(42)
        report.enqueue(year=2030)
        charge.enqueue("42")
        charge.options(priority=1).enqueue(invoice=42)
        charge.options(priorty=1)
        report.enqueue()
        """,
    )
    command = [sys.executable, "-m", "mypy", "--strict", f"--cache-dir={ROOT / '.mypy_cache/user'}", "shop.py"]
    environment = os.environ | {"PYTHONPATH": str(installed)}
    result = subprocess.run(command, cwd=project.folder, env=environment, capture_output=True, text=True)
    errors = [line.split(":")[:2] for line in result.stdout.splitlines() if ": error:" in line]
    assert {(file, int(line)) for file, line in errors} == {("shop.py", line) for line in (11, 12, 13, 14)}, (
        result.stdout
    )


def test_every_exported_name_can_be_imported():
    assert [name for name in workhorse.__all__ if not hasattr(workhorse, name)] == []
