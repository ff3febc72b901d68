"""What Oracle refuses, or silently gets wrong, though SQLAlchemy compiles it. A rule is true of a bad statement."""

import re
from datetime import date

import oracledb
from sqlalchemy.dialects.oracle.base import RESERVED_WORDS

from workhorse.db.columns import LongText
from workhorse.db.dialects.oracle import Oracle
from workhorse.tables import schema

# SQLAlchemy does not quote these.
RESERVED = RESERVED_WORDS | {"ACCESS", "ADD", "AUDIT", "COLUMN", "FILE", "INITIAL", "ONLINE", "ROW", "ROWID", "ROWNUM"}
RESERVED |= {"ROWS", "SESSION", "SUCCESSFUL", "SYSDATE", "USER", "VALIDATE", "WHENEVER"}
LONG_TEXTS = {
    column.name for table in schema.jobs.metadata.tables.values() for column in table.c if column.type is LongText
}
# A schedule's `declared_by` is short, unlike a queue rule's.
_CLOB = rf"\b(?!workhorse_schedules\.declared_by)\w+\.(?:{'|'.join(sorted(LONG_TEXTS))})\b"
_AGGREGATE = r"\b(?:count|min|max|sum)\("
_FUNCTIONS = {
    "count",
    "min",
    "max",
    "sum",
    "lower",
    "round",
    "substr",
    "coalesce",
    "cast",
    "chr",
    "mod",
    "now",
    "number",
}


def broken_by(sent):
    text = plain(sent.sql)
    return [rule.__name__ for rule in RULES if rule(text, sent)]


def plain(sql):
    """On one line, without hints or the contents of literals."""
    sql = re.sub(r"/\*.*?\*/", "", sql.replace(f"round({Oracle.now_sql})", "now()"))
    return " ".join(re.sub(r"'[^']+'", "'x'", sql).split())


def _blocks(text):
    """Each query block, with its subqueries reduced to (QUERY) and other brackets kept."""
    blocks, open_at = [], []
    for end, character in enumerate(text):
        if character == "(":
            open_at.append(end)
        elif character == ")" and text.startswith("(SELECT ", start := open_at.pop()):
            return [*text[start + 1 : end].split(" UNION ALL "), *_blocks(f"{text[:start]}(QUERY){text[end + 1 :]}")]
    return [*blocks, *text.split(" UNION ALL ")]


def _selects(text):
    return [block[block.index("SELECT ") :] for block in _blocks(text) if "SELECT " in block]


def _without_cases(text):
    shorter = re.sub(r"\bCASE ((?!\bCASE ).)*? END\b", "value", text)
    return text if shorter == text else _without_cases(shorter)


def locks_what_it_cannot(text, sent):
    """ORA-02014, ORA-01786; and ROWNUM counts rows that are then skipped."""
    *inner, outer = _blocks(text)
    unlockable = rf"FETCH FIRST|ROWNUM|DISTINCT|GROUP BY|FROM \(QUERY\)|{_AGGREGATE}"
    return "FOR UPDATE" in text and ("FOR UPDATE" in "".join(inner) or "UNION" in text or re.search(unlockable, outer))


def locks_outside_a_transaction(text, sent):
    """The commit comes before the fetch: ORA-01002."""
    return "FOR UPDATE" in text and not sent.in_transaction


def waits_for_a_lock_without_end(text, sent):
    return sent.is_own_connection and text.endswith("FOR UPDATE")


def selects_from_nothing(text, sent):
    return any(" FROM " not in block for block in _selects(text))


def has_a_subquery_beside_an_aggregate(text, sent):
    """ORA-00937."""
    lists = (block.partition(" FROM ")[0] for block in _selects(text))
    return any("(QUERY)" in columns and re.search(_AGGREGATE, columns) for columns in lists)


def groups_by_a_parameter(text, sent):
    """ORA-00979."""
    return any(re.search(r"GROUP BY ((?!ORDER BY|HAVING|FETCH).)*:\w", block) for block in _selects(text))


def orders_a_branch_of_a_union(text, sent):
    return re.search(r"(ORDER BY [\w., ]+|ROWS ONLY) UNION", text)


def has_a_long_list(text, sent):
    """ORA-01795."""
    return any(values.count(",") >= 1_000 for values in re.findall(r" IN \(([^()]*)\)", text))


def uses_a_truth_value(text, sent):
    is_bound = any(isinstance(value, bool) for value in sent.values.values())
    lists = (_without_cases(block.partition(" FROM ")[0]) for block in _selects(text))
    return (
        is_bound or re.search(r"\b(true|false)\b", text, re.I) or any(re.search("EXISTS|[=<>]", one) for one in lists)
    )


def joins_on_no_condition(text, sent):
    """ORA-00920."""
    return re.search(r" ON [01]\b(?! =)", text)


def limits_columns_of_one_name(text, sent):
    """ORA-00918, since FETCH FIRST turns the query into a view."""
    lists = (block.partition(" FROM ")[0] for block in _selects(text) if "FETCH FIRST" in block)
    return any(len(names := re.findall(r"(\w+)(?:, |$)", one)) > len(set(names)) for one in lists)


def compares_pairs(text, sent):
    """ORA-01796."""
    return re.search(r"\([\w.]+, [\w.]+\) [<>]", text)


def compares_a_clob(text, sent):
    """ORA-00932."""
    is_sorted = any(re.search(rf"(ORDER BY|GROUP BY|DISTINCT) [\w., ]*{_CLOB}", block) for block in _selects(text))
    return is_sorted or re.search(rf"{_CLOB} (=|!=|<|>|IN )|{_AGGREGATE}{_CLOB}", text)


def relies_on_an_empty_string(text, sent):
    """It is NULL."""
    return "''" in text or "" in sent.values.values()


def binds_a_time(text, sent):
    """It would lose its fraction."""
    return any(isinstance(value, date) for value in sent.values.values())


def binds_national_characters(text, sent):
    """DPY-3012, where the national character set is UTF8."""
    return {oracledb.DB_TYPE_NCHAR, oracledb.DB_TYPE_NVARCHAR, oracledb.DB_TYPE_NCLOB}.intersection(sent.types)


def binds_other_names_than_it_has(text, sent):
    """DPY-4008, DPY-4010."""
    return set(re.findall(r':("?\w+"?)', text)) != sent.values.keys()


def has_a_bad_name(text, sent):
    """Reserved, quoted and so in lower case, or too long for a database that is compatible with 12.1."""
    text = re.sub(r':"\w+"', ":quoted", text)  # A parameter may have a reserved name if it is quoted.
    columns = re.findall(r"[(,] (\w+) (?:NUMBER|INTEGER|SMALLINT|VARCHAR2|CLOB|BINARY_DOUBLE)", text)
    names = columns + re.findall(r"(?:[:.]|\bAS (?!IDENTITY|NUMBER|INTEGER))([a-z_]\w*)", text)
    is_bad = any(name.upper() in RESERVED or name[0] == "_" for name in names)
    return is_bad or '"' in text or re.search(r"\w{31}", text)


def has_foreign_syntax(text, sent):
    is_unknown = text.startswith(("SELECT", "UPDATE", "DELETE")) and any(
        name.lower() not in _FUNCTIONS for name in re.findall(r"(\w+)\(", text)
    )
    return is_unknown or re.search(
        r"^RELEASE |\bLIMIT\b|ON CONFLICT|ON DUPLICATE|\bILIKE\b|FROM (\w+|\(QUERY\)) AS |\), \(:", text
    )


def misuses_the_duplicate_hint(text, sent):
    """It must follow INSERT and name the table, or it is ignored; and it does not go with RETURNING."""
    well_formed = r"INSERT /\*\+ IGNORE_ROW_ON_DUPKEY_INDEX\((\w+) \([\w, ]+\)\) \*/ INTO \1 \("
    return "IGNORE_ROW" in sent.sql and (not re.match(well_formed, sent.sql) or "RETURNING" in text)


def declares_an_unfit_column(text, sent):
    """A VARCHAR2 ends at 4,000 bytes whatever its length in characters, and DOUBLE PRECISION at 1e126."""
    sizes = re.findall(r"VARCHAR2\((\d+)( CHAR)?\)", text)
    is_unfit = any(not unit or int(size) * 4 > 4_000 for size, unit in sizes)
    return is_unfit or re.search(r"DOUBLE PRECISION|GENERATED ALWAYS|NOT NULL DEFAULT|\b(DATE|BOOLEAN|JSON)\b", text)


RULES = (
    locks_what_it_cannot,
    locks_outside_a_transaction,
    waits_for_a_lock_without_end,
    selects_from_nothing,
    has_a_subquery_beside_an_aggregate,
    groups_by_a_parameter,
    orders_a_branch_of_a_union,
    has_a_long_list,
    uses_a_truth_value,
    joins_on_no_condition,
    limits_columns_of_one_name,
    compares_pairs,
    compares_a_clob,
    relies_on_an_empty_string,
    binds_a_time,
    binds_national_characters,
    binds_other_names_than_it_has,
    has_a_bad_name,
    has_foreign_syntax,
    misuses_the_duplicate_hint,
    declares_an_unfit_column,
)
