"""The result of a read-only query as a table. No password leaves this module."""

import importlib
import re
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote

import polars as pl
lazy import sqlglot

from tiderl._base.errors import InputError
from tiderl.io.tables.arrow import ArrowTable
from tiderl.io.tables.table import PolarsTable, SourceTable

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9]+)(?:[+.-][\w+.-]*)?://(.*)", re.DOTALL)
_PASSWORD = re.compile(r"(?:password|pwd)\s*=\s*('[^']*'|.*?(?=&\w+=|\s+\w+=|$))", re.IGNORECASE | re.DOTALL)
_FETCH_SIZE = 1 << 14  # rows


def is_database_url(source: str) -> bool:
    return _URL.match(source) is not None


def redact_password(source: str) -> str:
    """Return a source's name in a form that may be printed.

    >>> redact_password("postgresql://ana:s3cret@db.example/shop?sslmode=require")
    'postgresql://db.example/shop'
    """
    source = _PASSWORD.sub("password=***", source)
    url = _URL.match(source)
    if url is None or url[1].lower() == "sqlite":
        return source
    return f"{url[1]}://{url[2].rpartition('@')[2].partition('?')[0]}"


def run_query(source: str, query: str | None) -> SourceTable:
    """Run `query` on a database URL or on the path of an SQLite file."""
    url = _URL.match(source)
    scheme, location = (url[1].lower(), url[2]) if url else ("sqlite", f"/{source}")
    if scheme not in ("postgresql", "postgres", "sqlite"):
        raise InputError("the URL of a database begins with postgresql:// or sqlite://. Download other files first.")
    if not query:
        raise InputError('a database needs a query, as in --query "select * from steps".')
    try:
        return (_query_sqlite if scheme == "sqlite" else _query_postgresql)(location, query, redact_password(source))
    except InputError:
        raise
    except Exception as error:  # The drivers raise many types.
        cause = _redact_message(" ".join(str(error).split()), source)
    raise InputError(f"the query failed: {cause}")  # Raised here, it does not chain the driver's own message.


def _query_sqlite(location: str, query: str, name: str) -> SourceTable:
    """As in SQLAlchemy, sqlite:///a.db is relative and sqlite:////a.db is absolute. Either is tried as both."""
    path = next((path for path in (Path(location.removeprefix("/")), Path(location)) if path.is_file()), None)
    if path is None:
        raise InputError("no such file.")
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as connection:
        connection.execute("PRAGMA query_only = ON")
        cursor = connection.execute(query)
        header = [column[0] for column in cursor.description or ()]
        frames = [pl.DataFrame(schema={str(index): pl.Null for index in range(len(header))})]
        while rows := cursor.fetchmany(_FETCH_SIZE):  # A column may mix numbers and text.
            frames.append(pl.DataFrame(list(zip(*rows, strict=True)), frames[0].columns, orient="col", strict=False))
    table = PolarsTable(pl.concat(frames, how="vertical_relaxed"), name, is_untyped=True)
    table.header = header
    table.permissions = path.stat().st_mode
    return table


def _query_postgresql(location: str, query: str, name: str) -> SourceTable:
    try:
        driver = importlib.import_module("adbc_driver_postgresql.dbapi")
    except ImportError:
        remedy = "In tiderl's source directory, run: pip install '.[databases]'"
        raise InputError(f"reading PostgreSQL needs the extra `databases`. {remedy}") from None
    # The driver wraps the query in COPY (...), which a trailing semicolon or comment would break.
    tokens = [token for token in sqlglot.tokenize(query, "postgres") if token.token_type != sqlglot.TokenType.SEMICOLON]
    with driver.connect(f"postgresql://{location}") as connection, connection.cursor() as cursor:
        cursor.execute("SET TRANSACTION READ ONLY")
        cursor.execute(query[: tokens[-1].end + 1] if tokens else query)
        return ArrowTable(cursor.fetch_arrow_table(), name, is_untyped=True)


def _redact_message(message: str, source: str) -> str:
    """A driver that cannot parse a URL quotes it, or takes a part of the password for the host or the port."""
    credentials = source.partition("://")[2].rpartition("@")[0]
    passwords = [credentials.partition(":")[2], *(found.strip("'") for found in _PASSWORD.findall(source))]
    spellings = {spelling for password in passwords for spelling in (password, unquote(password))}
    fragments = {fragment for spelling in spellings for fragment in re.split(r"[@:/?#&=,\s\[\]]", spelling)}
    for secret in sorted((spellings | fragments) - {""}, key=len, reverse=True):
        pattern = re.escape(secret) if len(secret) > 3 else rf"(?<!\w){re.escape(secret)}(?!\w)"
        message = re.sub(pattern, "***", message)
    return message
