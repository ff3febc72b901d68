"""Finds the names of the programs in a shell's text. It is a rough reading, and never decides what is run."""

import re

_WORD = r"""(?:\\.|'[^']*'|"(?:\\.|[^"\\])*"|`[^`]*`|\$\((?:[^()]|\([^()]*\))*+\)+|\$\{[^}]*\}|[^\s|&;()<>])++"""
TOKEN = re.compile(rf"#[^\n]*|(?:\d?|&)[<>]+[&|]?\s*{_WORD}|\|\||&&|\|&?\s*|[;&()\n]|{_WORD}", re.DOTALL)
_NO_PROGRAM = re.compile(r"#|(\d?|&)[<>]|\w+\+?=|[()]|(if|then|elif|else|while|until|do|time|exec|nohup|[!{])$")
_ENDS = ("||", "&&", ";", "&", "\n")
_PREPARATIONS = {"cd", "export", "set", "umask", "ulimit", "source", ".", "test", "trap", "for", "command", ""}


def program(text: str) -> str:
    """Returns the first program that does more than prepare for another."""
    names = [name for pipeline in _pipelines(text) for name in pipeline]
    return next((name for name in names if name not in _PREPARATIONS), None) or next(filter(None, names), "sh")


def stage(text: str, index: int, count: int) -> str:
    """Describes one stage of a pipeline of `count` stages. It has a name if no other pipeline could be meant."""
    names = {pipeline[index] for pipeline in _pipelines(text) if len(pipeline) == count}
    place = f"stage {index + 1} of {count}"
    return f"{min(names)}, {place}" if len(names) == 1 and min(names) else place


def ends_in_background(text: str) -> bool:
    return [token for token in TOKEN.findall(text) if token[0] not in "#\n"][-1:] == ["&"]


def _pipelines(text: str) -> list[list[str]]:
    found: list[list[str]] = [[]]
    is_first_word = True
    for token in TOKEN.findall(text.replace("\\\n", "")):
        if token in _ENDS:
            found.append([])
            is_first_word = True
        elif token.startswith("|"):
            is_first_word = True
        elif is_first_word and not _NO_PROGRAM.match(token):
            name = token.strip("'\"").rpartition("/")[2]
            found[-1].append(name if re.fullmatch(r"[\w.+@-]{1,100}", name) else "")
            is_first_word = False
    return found
