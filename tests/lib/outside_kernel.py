"""Python's own tests of what it asks of a kernel, in a cell and outside. It prints each that differs."""

import json

import outside
from harness import PYTHON, directory, plain, protected

MODULES = "signal threading thread mmap select poll epoll fcntl pty resource time posix os fork1 wait4 subprocess"


class Kernel(outside.Comparison):
    least_crossings = 0

    def test_pythons_own(self):
        outcomes = [{}, {}]
        for module in MODULES.split():
            command = [PYTHON, "-B", "-c", outside.RUNNER, f"test.test_{module}"]
            for how, outcome in zip([plain, protected], outcomes):
                result = how(*command, cwd=directory())
                self.assertEqual(result.returncode, 0, f"{module}: {result.stderr[-2000:]}")
                outcome.update(json.loads(result.stdout.splitlines()[-1]))
        self.compare("kernel", *outcomes, "")
