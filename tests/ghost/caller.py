"""Drives `calls.c`, as a ghost or as one of the guest's own processes."""

from harness import STAGE

CALLS = STAGE / "toys/usr/bin/calls"


class Caller:
    """Without a ghost's name, it runs unshielded."""

    def __init__(self, case, ghost=None, **rest):
        self.process = case.begin(ghost or CALLS, is_ghost=bool(ghost), **rest)

    def send(self, name, *words):
        paths = [it for it in words if isinstance(it, str)] + ["-", "-"]
        numbers = [it for it in words if isinstance(it, int)] + [0] * 4
        print(name, *paths[:2], *numbers[:4], file=self.process.stdin, flush=True)

    def answer(self):
        line = self.process.stdout.readline().strip()
        return int(line) if line.isdigit() else line

    def __call__(self, *words):
        self.send(*words)
        return self.answer()
