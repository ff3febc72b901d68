import re
from pathlib import Path

from workhorse.problems.kinds import SEVERITIES
from workhorse_tui.screens.problems import LABELS

RUNBOOK = (Path(__file__).parents[2] / "docs/reference/runbook.md").read_text()


def test_each_kind_is_listed_with_its_severity():
    table = RUNBOOK.partition("\n## ")[0].partition("| Label |")[2]
    severities = {"**": "critical", "": "warning", "*": "notice"}
    assert {kind: severities[marks] for marks, kind in re.findall(r"(\**)\[(\w+)\]", table)} == SEVERITIES


def test_each_kind_has_an_entry_under_its_label_in_the_console():
    entries = [
        (kind, section.partition("\n")[0].upper())
        for section in RUNBOOK.split("\n## ")
        for kind in re.findall(r"^### (\w+)$", section, re.M)
    ]
    labels = {kind: label for label, kinds in LABELS.items() for kind in kinds.split()}
    assert sorted(entries) == sorted((kind, labels[kind]) for kind in SEVERITIES)
