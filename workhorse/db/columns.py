"""Column types that mean the same on every database."""

from typing import Any

from sqlalchemy import BigInteger, Double, Integer, String, Text, TypeDecorator
from sqlalchemy.ext.compiler import compiles

from workhorse.model.text import MAX_NAME, MAX_SUMMARY


class Name(String):
    """A short text that is compared exactly: case, accents and trailing blanks all count."""

    def __init__(self, length: int = MAX_NAME, **options: Any) -> None:
        super().__init__(length, **options)


@compiles(Name, "postgresql")
def _postgres_name(name: Name, compiler: Any, **_: Any) -> str:
    return f'VARCHAR({name.length}) COLLATE "C"'


@compiles(Name, "mysql", "mariadb")
def _mysql_name(name: Name, compiler: Any, **_: Any) -> str:
    # utf8mb4_bin would ignore trailing blanks.
    if compiler.dialect.is_mariadb:
        collation = "utf8mb4_nopad_bin"
    elif compiler.dialect.server_version_info:
        collation = "utf8mb4_0900_bin"
    else:  # A script may go to either server, and each reads only its own comment.
        collation = "/*M! utf8mb4_nopad_bin */ /*!80017 utf8mb4_0900_bin */"
    return f"VARCHAR({name.length}) CHARACTER SET utf8mb4 COLLATE {collation}"


class Real(TypeDecorator[float]):
    """Any finite float. Oracle's DOUBLE PRECISION is a decimal that ends at 1e126."""

    impl = Double
    cache_ok = True

    def load_dialect_impl(self, dialect: Any) -> Any:
        if dialect.name != "oracle":
            return self.impl_instance
        from sqlalchemy.dialects.oracle import BINARY_DOUBLE  # Only Oracle's users pay for this import.

        return BINARY_DOUBLE()


class _MediumText(Text):
    """MySQL's plain TEXT ends at 64 KB."""


@compiles(_MediumText, "mysql", "mariadb")
def _mysql_text(text: _MediumText, compiler: Any, **_: Any) -> str:
    return "MEDIUMTEXT"


class _Clob(String):
    """SQLAlchemy binds a `Text` in the national character set, which python-oracledb refuses where that is UTF8."""


@compiles(_Clob, "oracle")
def _oracle_clob(clob: _Clob, compiler: Any, **_: Any) -> str:
    return "CLOB"


# This holds UTC microseconds since 1970, or a length of time. Integers add alike on every database.
Micros = BigInteger

# Only an INTEGER key is SQLite's row id.
Id = BigInteger().with_variant(Integer, "sqlite")

Summary = String(MAX_SUMMARY)
LongText = Text().with_variant(_MediumText(), "mysql", "mariadb").with_variant(_Clob(), "oracle")
