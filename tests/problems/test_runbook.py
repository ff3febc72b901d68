import re
from pathlib import Path

from workhorse.problems.kinds import SEVERITIES

RUNBOOK = (Path(__file__).parents[2] / "docs" / "runbook.md").read_text()


def test_each_kind_has_an_entry_and_is_listed_under_its_severity():
    rows = re.findall(r"^\| (critical|warning|notice) \|(.*)", RUNBOOK, re.M)
    assert {kind: severity for severity, kinds in rows for kind in re.findall(r"\[(\w+)\]", kinds)} == SEVERITIES
    assert sorted(re.findall(r"^### (\w+)$", RUNBOOK, re.M)) == sorted(SEVERITIES)
