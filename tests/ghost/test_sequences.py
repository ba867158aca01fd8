"""Random file calls give a ghost what they give an unshielded program, while another process makes some too."""

import fcntl
import os
import random

from caller import Caller
from harness import Case

FIRST_SEED, SEEDS, STEPS = (int(it) for it in os.environ.get("LOUVER_SEQUENCES", "1 4 1500").split())
NAMES = ["a", "a", "b", "d/c", "d"]
# What a ghost may refuse, by its error, with the words that must then name the cause.
REFUSALS = {"ENOLCK": "a ghost cannot lock a directory", "EPERM": "a ghost cannot"}


def random_call(dice):
    def size():
        return dice.choice([0, 1, 7, 100, 4096, dice.randrange(70000)] * 20 + [(1 << 20) + 9])

    def some(*flags):
        return sum(it for it in flags if dice.random() < 0.25)

    slot, name, other = dice.randrange(3), dice.choice(NAMES), dice.choice(NAMES)
    access = dice.choice([os.O_RDONLY, os.O_WRONLY, os.O_RDWR, os.O_RDWR | os.O_CREAT, os.O_WRONLY | os.O_CREAT])
    lock = dice.choice([fcntl.F_RDLCK, fcntl.F_WRLCK, fcntl.F_UNLCK]), dice.randrange(9), dice.randrange(4)
    return dice.choice([
        *[("open", name, slot, access | some(os.O_APPEND, os.O_TRUNC * bool(access), os.O_EXCL))] * 4,
        *[(it, slot, size(), size()) for it in ("read", "readv", "pread", "write", "write", "writev", "pwrite")],
        *[(it, slot, size(), size()) for it in ("truncate", "allocate")],
        *[(it, slot, *lock) for it in ("lock", "lock", "test_lock", "own_lock", "child_lock")],
        *[(it, slot) for it in ("fstat", "map", "sync", dice.choice(["close", "fstat"]))],
        ("seek", slot, dice.choice([size(), -9]), dice.randrange(3)),
        ("dup", slot, dice.randrange(3)),
        ("flags", slot, some(os.O_APPEND)),
        ("flock", slot, fcntl.LOCK_NB | dice.choice([fcntl.LOCK_SH, fcntl.LOCK_EX, fcntl.LOCK_UN])),
        (dice.choice(["stat", "list", "rename", "link", "unlink", "mkdir", "rmdir"]), name, other),
    ])


def contents(home):
    return {it.relative_to(home): (it.stat().st_mode, it.is_file() and hash(it.read_bytes())) for it in home.rglob("*")}


class Sequences(Case):
    manifests = ["calls"]

    def compare(self, seed):
        dice, homes = random.Random(seed), [self.new_home(f"{it}-{seed}") for it in ("ghost", "plain")]
        subjects = Caller(self, "calls", home=homes[0]), Caller(self, home=homes[1])
        neighbours = [Caller(self, home=it) for it in homes]
        history, refusals, successes = [], set(), 0
        for _ in range(STEPS):
            callers, call = dice.choice([subjects, subjects, neighbours]), random_call(dice)
            history.append(("ghost" if callers is subjects else "neighbour", *call))
            got = callers[0](*call)
            if callers is subjects and got in REFUSALS:
                refusals.add(REFUSALS[got])
                continue
            self.assertEqual(got, callers[1](*call), f"seed {seed}, in {history[-12:]}")
            successes += isinstance(got, int)
        results = [self.finish(it.process) for it in (*subjects, *neighbours)]
        for result in results:
            self.assert_ok(result)
        for words in refusals:
            self.assertIn(words, results[0].stderr)
        self.assertEqual(*map(contents, homes), f"seed {seed}")
        self.assertGreater(successes, STEPS / 4)

    def test_files_and_locks_among_other_processes(self):
        for seed in range(FIRST_SEED, FIRST_SEED + SEEDS):
            self.compare(seed)
