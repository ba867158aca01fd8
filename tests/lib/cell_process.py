"""A program finds in a cell what it would on Linux."""

from harness import WORK, Case, plain, protected

PROCESS = WORK / "process"


class Process(Case):
    def assert_as_on_linux(self, *case):
        expected, result = plain(PROCESS, *case), protected(PROCESS, *case)
        self.assertEqual(expected.returncode, 0, expected.stderr)
        self.assert_prints(result, *expected.stdout.splitlines())
        self.assertNotIn("does not support", result.stderr)
        return expected.stdout.splitlines()

    def test_faults(self):
        self.assertEqual(sum(line.startswith("signal") for line in self.assert_as_on_linux("faults")), 10)

    def test_signals(self):
        for case in ["registers_survive_handlers", "restarts"]:
            self.assertEqual(self.assert_as_on_linux(case)[-1], "1")

    def test_mappings(self):
        for case in ["mappings", "other_thread_loses_its_access"]:
            self.assertIn("signal 11, code 2", "\n".join(self.assert_as_on_linux(case)))

    def test_threads(self):
        self.assertEqual(len(self.assert_as_on_linux("threads")), 3)

    def test_children(self):
        script = WORK / "script"
        script.write_text('#!/bin/sh -e\necho "$0 $1 $A $-"\nexit 3\n')
        script.chmod(0o755)
        self.assertEqual(self.assert_as_on_linux("children", script)[-2:], [str(PROCESS), "1"])

    def test_clock(self):
        self.assertEqual(self.assert_as_on_linux("clock"), ["1"])

    def test_unsupported_call_is_named_once(self):
        result = protected(PROCESS, "unsupported")
        self.assertEqual([line[-1] for line in result.stdout.splitlines()], list("1110"))
        for name in "keyctl", "prctl with 0x3e8", "prctl with 0x3e9":
            self.assertEqual(result.stderr.count(f"a cell does not support the system call {name}\n"), 1, result.stderr)
