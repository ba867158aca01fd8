"""Compiled calls give what the general path gives, and take no more on trust."""

import re

from harness import PYTHON, WORK, Case, directory, plain, protected

CALLS = 800


def manifest_of(seed):
    """Every other one has the keys that change what compiled code checks."""
    path = directory(mode=0o755) / "dice.toml"
    keys = 'serial = true\nenvironment = ["DICE"]\n' * (seed % 2)
    path.write_text(keys + (WORK / f"dice{seed}.toml").read_text().replace('"./', f'"{WORK}/'))
    return path


class Agreement(Case):
    def outcome(self, seed, *options):
        """Returns its results, its refusals, and how many of its calls were compiled."""
        result = protected(PYTHON, "-B", "dice_caller.py", seed, CALLS, *options, protect=[manifest_of(seed)])
        self.assertEqual(result.returncode, 0, result.stderr[-2000:])
        *lines, compiled = result.stdout.splitlines()
        return lines, re.sub(r"0x4c[0-9a-f]{14}", "TOKEN", result.stderr).splitlines(), int(compiled)

    def assert_agree(self, seed, *options):
        general, compiled = self.outcome(seed, "general", *options), self.outcome(seed, *options)
        for ours, theirs in zip(compiled[0] + compiled[1], general[0] + general[1], strict=True):
            self.assertEqual(ours, theirs, f"seed {seed}")
        self.assertGreater(compiled[2], general[2] + CALLS // 10)
        return compiled[0]

    def test_calls_within_the_manifest(self):
        for seed in range(1, 7):
            expected = plain(PYTHON, "-B", "dice_caller.py", seed, CALLS)
            self.assertEqual(expected.returncode, 0, expected.stderr)
            for ours, theirs in zip(self.assert_agree(seed), expected.stdout.splitlines()[:-1], strict=True):
                self.assertEqual(ours, theirs, f"seed {seed}")

    def test_hostile_calls(self):
        for seed in range(1, 7):
            self.assertGreater(sum("refused" in it for it in self.assert_agree(seed, "hostile")), CALLS // 20)


class Races(Case):
    def test_another_thread_gains_nothing(self):
        self.assert_prints(plain(WORK / "racer", "race"), 15)
        self.assert_prints(protected(WORK / "racer", "race", "protected", protect=[WORK / "ledger.toml"]), 0)
