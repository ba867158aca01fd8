"""Times work that Python does, and prints the median round as the benchmarks in C do.

usage: timed.py rows | commits | sm3
"""

import hashlib
import sqlite3
import statistics
import sys
import time

ROUNDS = 9


def rows(database: sqlite3.Connection) -> None:
    for number in range(20_000):
        database.execute("insert into notes values (?, ?)", (number, f"note {number}"))
    assert len(database.execute("select * from notes").fetchall()) == 20_000
    database.commit()


def commits(database: sqlite3.Connection) -> None:
    for number in range(500):
        database.execute("insert into notes values (?, ?)", (number, f"note {number}"))
        database.commit()


def sm3(_: sqlite3.Connection) -> None:
    """In Debian 12's libcrypto, its code has the bytes of a WRPKRU."""
    hashlib.new("sm3", bytes(1 << 24))


def time_round(number: int) -> int:
    database = sqlite3.connect(f"data/{number}.db")
    database.executescript("pragma synchronous = off; create table notes (number integer primary key, text)")
    started = time.monotonic_ns()
    {"rows": rows, "commits": commits, "sm3": sm3}[sys.argv[1]](database)
    return time.monotonic_ns() - started


print(f"ns={statistics.median(map(time_round, range(ROUNDS)))}\n0")
