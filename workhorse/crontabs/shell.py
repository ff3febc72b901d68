"""What can be told from a shell command without running it."""

import itertools
import re
from pathlib import PurePosixPath

_QUOTED_OR_COMMENT = re.compile(r"""\\.|'[^']*'?|"(?:\\.|[^"\\])*+"?|(?<![^\s;&|])#.*""")
_NOT_A_WORD = re.compile(r"\$\([^()]*\)|`[^`]*`|(?<!\w)\d?&?[<>]+[&|]?\s*[^\s;&|]*")
_FLOCK_AT_ONCE = re.compile(
    r"(?<![\w.-])flock(?:\s+-\S+(?:\s+\d+)?){0,5}?\s+(?:-[a-z]{0,3}n[a-z]{0,3}|--nb|--nonblock\w*)\s"
)

# These prepare or guard the work, so neither they nor their arguments say what a line is for.
_PREPARES = re.compile(
    r"\[\[?|test|cd|command|which|\.|source|export|set|umask|ulimit|sleep|mkdir|for|fi|done|exit|true"
)
# These run a program that follows among their arguments.
_WRAPS = re.compile(
    r"if|then|elif|else|do|exec|time|env|nice|ionice|nohup|setsid|timeout|flock|chronic|cronic|sudo|run-one|run-parts"
    r"|su|runuser|(ba|da|z)?sh|(python|php|perl|ruby|node)[\d.]*"
)
_QUOTES = "'\""
_SHELL_IN_SHELL = re.compile(
    r"(?<![^\s;&|(])(?:[\w/]*/)?(?P<shell>su|runuser|flock|(?:ba|da|z)?sh)(?:\s+[^\s;&|'\"]+){0,6}?\s+-l?c\s+"
    r"""(?P<text>'[^']*'|"[^"]*"|[^\s;&|'"]+)"""
)
# These run the program that follows in an environment or a container.
_RUNS_IN = re.compile(
    r"(?<!\S)(?:[\w/.~-]*/)?(?:(?:poetry|pipenv|uv|pdm) run|bundle exec"
    r"|(?:docker|podman)(?:[ -]compose(?: -f \S+)?)? exec(?: -[uwe] \S+| -\S+)* \S+)\s"
)
_HAS_SUBCOMMANDS = re.compile(
    r"manage|django-admin|flask|artisan|console|occ|wp|drush|magento|rake|rails|make|npm|yarn|composer"
    r"|git|docker|docker-compose|podman|systemctl|apt|apt-get|certbot|borg|restic|rclone|zfs|zpool|aws"
)
_PLAIN_WORD = re.compile(r"[a-z][a-z_:-]{0,39}")
_OPTION_NUMBER_OR_VARIABLE = re.compile(r"-.*|[\d.]+[smhd]?|\w+=.*|[!{}]|\$\{?\w+\}?")


def has_pipe(command: str) -> bool:
    return bool(re.search(r"(?<![|>])\|(?!\|)", _bare(command)))


def discards_errors(command: str) -> bool:
    """Whether it ends by sending its standard error to /dev/null."""
    return bool(re.search(r"(>\s*/dev/null\s+2>&1|[2&]>>?\s*/dev/null(\s+1?>\s*\S+)?)\s*$", _bare(command)))


def skips_if_locked(command: str) -> bool:
    """Whether it calls `flock -n`."""
    return bool(_FLOCK_AT_ONCE.search(_bare(command)))


def echoes_escapes(command: str) -> bool:
    r"""Whether it may give `echo` a \n or the like, which Debian's sh expands and bash does not."""
    return bool(re.search(r"\becho\b", _bare(command)) and re.search(r"\\[abcefnrtv0\\]", command))


def program_name(command: str) -> str:
    """Returns the name of the program or script that does the work, with its subcommand, or an empty text."""
    return program_and_argument(command)[0]


def program_and_argument(command: str) -> tuple[str, str]:
    """Also returns the first argument, if it is a plain word. Any other argument may be a secret."""
    text = _QUOTED_OR_COMMENT.sub(lambda match: _as_one_word(match[0]), _SHELL_IN_SHELL.sub(_inner_text, command))
    wrapper = ""
    for part in re.split(r"[;&|()]", _RUNS_IN.sub(" ", _NOT_A_WORD.sub("", text))):
        words = part.split()
        while words:
            word = words.pop(0)
            name = PurePosixPath(word).name or word
            if _OPTION_NUMBER_OR_VARIABLE.fullmatch(word):
                continue
            if _PREPARES.fullmatch(name):
                break
            if not _WRAPS.fullmatch(name):
                return _with_argument(re.sub(r"\.(sh|bash|py|php|pl|rb|js)$", "", name), words)
            wrapper = name
            if name == "flock" or (name in ("sudo", "runuser") and " -u " in part):
                # The next word that is no option is the lock file, or the user.
                words = list(itertools.dropwhile(_OPTION_NUMBER_OR_VARIABLE.fullmatch, words))[1:]
    return wrapper, ""


def _with_argument(program: str, words: list[str]) -> tuple[str, str]:
    if not _HAS_SUBCOMMANDS.fullmatch(program):
        return program, next(filter(_PLAIN_WORD.fullmatch, words[:1]), "")
    # A word that follows a bare option may be that option's value.
    free = (word for before, word in itertools.pairwise(["", *words]) if not re.fullmatch(r"-[^=]*", before))
    subcommand, argument, *_ = [*filter(_PLAIN_WORD.fullmatch, free), "", ""]
    return f"{program} {subcommand}".strip(), argument


def _inner_text(match: re.Match[str]) -> str:
    """Turns `su joe -c 'work'` into `work; su`, so that `su` is the name only if the text has no other."""
    inner = match["text"]
    return f"; {inner[1:-1] if inner[0] in _QUOTES else inner}; {match['shell']} "


def _as_one_word(quoted: str) -> str:
    """Keeps a quoted path. Any other quoted text turns into an option, which names no program."""
    inner = quoted.strip("\"'")
    return inner if re.fullmatch(r"[\w${}/.~-]+", inner) else "-"


def _bare(command: str) -> str:
    """Returns the command without its comment, and with a letter in place of all that is quoted."""
    return _QUOTED_OR_COMMENT.sub(lambda match: "" if match[0].startswith("#") else "x", command)
