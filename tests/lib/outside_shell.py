"""SQLite's own tests of its shell. Each back end but `process` has them with `sqlite-compat`."""

import re

import outside
from harness import BACKEND, launcher, plain


def outcomes_in(output):
    """A test that fails may print only its name, and then a line of its own."""
    passing = re.findall(r"^(shell\S+)\.\.\. Ok$", output, re.MULTILINE)
    named = re.findall(r"^(shell\S+)\.\.\.", output, re.MULTILINE)
    return {name: "passes" if passing.count(name) == named.count(name) else "fails" for name in named}


class Shell(outside.Comparison):
    def test_shell(self):
        outcomes, said = [{}, {}], ""
        for wrapper, outcome in zip([[], launcher(["sqlite" if BACKEND == "process" else "sqlite-compat"])], outcomes):
            tree = outside.copy_of("shell")
            for script in sorted(tree.glob("shell*.test")):
                result = plain(*wrapper, "./testfixture", script.name, cwd=tree, env={"HOME": tree})
                self.assertIn("errors out of", result.stdout, result.stderr)
                outcome.update(outcomes_in(result.stdout))
                said += result.stderr + "\n".join(re.findall(r"^! .*", result.stdout, re.MULTILINE))
        self.compare("shell", *outcomes, said)
