"""Upgrades the SQLite log of `thz serve` and `predict --watch`. It is appended to, so it is upgraded in place."""

_STATEMENTS_BY_SOURCE_VERSION = {
    # Format 1 has no cases. Its alarms without an outcome get no row in `open_cases`, and so are not open.
    1: (
        "ALTER TABLE views ADD COLUMN speckle_hash BLOB",
        """CREATE TABLE upgraded_outcomes (number INTEGER PRIMARY KEY, entry_id TEXT NOT NULL, time_s REAL NOT NULL,
            resolution TEXT NOT NULL, found INTEGER, note TEXT NOT NULL)""",
        """INSERT INTO upgraded_outcomes SELECT o.number, s.id, o.time_s, 'searched', o.found, o.note
            FROM outcomes o JOIN screenings s ON s.number = o.screening""",
        "DROP TABLE outcomes",
        "ALTER TABLE upgraded_outcomes RENAME TO outcomes",
    ),
}


def list_upgrade_statements(version: int) -> list[str]:
    """Returns the SQL statements that upgrade the existing tables of a log of format `version`.

    The caller runs them in one transaction, and then creates the tables, indexes and triggers that are missing.
    """
    return [
        statement
        for source_version, statements in _STATEMENTS_BY_SOURCE_VERSION.items()
        if source_version >= version
        for statement in statements
    ]
