"""A program's blocking calls end as they would unprotected, whatever its monitor does meanwhile."""

from harness import WORK, Case

EXPECTED = [
    *(f"{call}: whole" for call in ("write", "writev", "send", "sendmsg", "recv")),
    *(f"{call}: timed out" for call in ("epoll_wait", "sigtimedwait", "read")),
    *(f"{cause}: short" for cause in ("left pipe", "left socket", "handled")),
    "0",
]


class Blocked(Case):
    def test_halts(self):
        self.assertEqual(self.assert_same(WORK / "blocked", "halts"), EXPECTED)

    def test_ignored_signals(self):
        self.assertEqual(self.assert_same(WORK / "blocked", "ignored_signals"), EXPECTED)
