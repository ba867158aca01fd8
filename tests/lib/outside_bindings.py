"""The suites of PHP's, Perl's and Ruby's bindings of SQLite, at both levels."""

import re

import outside
from harness import AS_USER, launcher, run

PHP_WORDS = {"PASSED": "passes", "SKIPPED": "skips"}
RUBY_WORDS = {".": "passes", "S": "skips"}


def php(launch):
    result = launch(
        "php", "run-tests.php", "-q", "-p", "/usr/bin/php", "-W", "results", "ext/sqlite3", "ext/pdo_sqlite"
    )
    lines = (line.split("\t") for line in launch("cat", "results").stdout.splitlines())
    return {name.split("/ext/")[-1]: PHP_WORDS.get(word, "fails") for word, name in lines}, result.stderr


def perl(launch):
    outcomes, said = {}, ""
    for name in launch("find", "t", "-name", "*.t").stdout.split():
        result = launch("perl", "-I.", name)
        outcomes[name] = "fails" if result.returncode else "skips" if "1..0 # SKIP" in result.stdout else "passes"
        said += result.stderr
    return dict(sorted(outcomes.items())), said


def ruby(launch):
    result = launch("ruby", "-Itest", "-e", "Dir['test/test_*.rb'].each { |it| load it }", "--", "-v", "--seed", "1")
    found = re.findall(r"^(\S+#\w+) = (?s:.*?)\d s = (.)$", result.stdout, re.MULTILINE)
    return {name: RUBY_WORDS.get(word, "fails") for name, word in sorted(found)}, result.stderr


class Bindings(outside.Comparison):
    def outcomes(self, suite, wrapper, user):
        tree = outside.copy_of(suite.__name__)
        # The program and the library may be two users.
        tree.parent.chmod(0o755)
        run("chmod", "-R", "a+w", tree)
        return suite(lambda *command: run(*wrapper, *command, cwd=tree, umask=0, **user))

    def compare_levels(self, suite):
        theirs, _ = self.outcomes(suite, [], AS_USER)
        with self.subTest("trusted"):
            self.compare(suite.__name__, theirs, *self.outcomes(suite, launcher(["sqlite"]), AS_USER))
        with self.subTest("hostile"):
            self.compare(
                f"{suite.__name__}-hostile", theirs, *self.outcomes(suite, launcher(["sqlite"], as_root=True), {})
            )

    def test_php(self):
        self.compare_levels(php)

    def test_perl(self):
        self.compare_levels(perl)

    def test_ruby(self):
        self.compare_levels(ruby)
