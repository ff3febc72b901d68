"""Runs seerdb, and fills the gaps between the SQL that it passes on and what PostgreSQL 15 with orafce takes."""

import functools
import re

import psycopg
from seerdb.server import launcher

# Each is a pattern and its replacement. The first two mend the emulator's own set-up.
GAPS = [
    (r"orafce\.oracle_compatibility_date_limit", "ignored.setting"),
    (r"(?s)\A(?=.*ora_is_json)(?=.*CREATE).*", lambda all: re.sub(r"IS JSON( \w+ UNIQUE KEYS)?", "NOTNULL", all[0])),
    (r"(?s)\A(?=.*workhorse_)(?=.*PCTFREE).*", "RESET jit"),
    (r"(?is)\A(.*IGNORE_ROW_ON_DUPKEY.* VALUES .*?)( RETURNING .*)?\Z", r"\1 ON CONFLICT DO NOTHING\2"),
    (r"(?i)numeric\(19[, 0]*\)(?=\s+GENERATED)", "bigint"),
    (r"(?is)\A(?=.*workhorse_).*", lambda all: re.sub(r"(?i)\w*chr\(0\)", "chr(1)", all[0])),
    (r"(?<=FOR UPDATE) WAIT \d+", ""),
]


def through_the_gaps(send):
    def mended(cursor, sql, *arguments, **options):
        if isinstance(sql, str):
            sql = functools.reduce(lambda text, gap: re.sub(*gap, text), GAPS, sql)
        return send(cursor, sql, *arguments, **options)

    return mended


if __name__ == "__main__":
    psycopg.Cursor.execute = through_the_gaps(psycopg.Cursor.execute)
    psycopg.Cursor.executemany = through_the_gaps(psycopg.Cursor.executemany)
    launcher.main()
