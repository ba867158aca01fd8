"""The suites in Debian's source packages, with and without Louver. It prints each skip and each difference."""

import json
import re
import shutil
import tomllib

from harness import BACKEND, HERE, PYTHON, WORK, Case, crossings, directory, launcher, plain, protected, run

KNOWN = tomllib.loads((HERE / "differences.toml").read_text())
# It takes a directory and a pattern, or a module's name.
RUNNER = """
import json, sys, test, unittest
from multiprocessing.process import BaseProcess
# py-lmdb gives one child five seconds, so in an emulator the machine's speed would decide that test.
if sys.argv[1].endswith("/lmdb"):
    BaseProcess.join = lambda child, timeout=None, join=BaseProcess.join: join(child)
if len(sys.argv) > 2:
    test.__path__.append(sys.argv[1])
    suite = unittest.defaultTestLoader.discover(sys.argv[1], sys.argv[2])
else:
    suite = unittest.defaultTestLoader.loadTestsFromName(sys.argv[1])
assert not unittest.defaultTestLoader.errors, unittest.defaultTestLoader.errors
def flat(tests):
    return [leaf for each in tests for leaf in (flat(each) if isinstance(each, unittest.TestSuite) else [each])]
outcomes = {test.id(): "passes" for test in flat(suite)}
result = unittest.TextTestRunner().run(suite)
for word, tests in [("skips", result.skipped), ("fails", result.failures + result.errors)]:
    outcomes.update({getattr(test, "test_case", test).id(): word for test, _ in tests})
print("\\n" + json.dumps(outcomes))
"""


def pkcs11_without_data():
    """Each test makes a token of its own, beside files that its program reads."""
    manifest = WORK / "pkcs11.toml"
    manifest.write_text('version = 1\nname = "pkcs11"\nextends = "pkcs11"\ndata = []\n')
    return manifest


def copy_of(suite, *new_directories):
    tree = shutil.copytree(WORK / "suites" / suite, directory() / suite, symlinks=True)
    for name in new_directories:
        (tree / name).mkdir()
    run("chown", "-hR", "nobody", tree)
    return tree


class Comparison(Case):
    least_crossings = 1

    def compare(self, suite, theirs, ours, said):
        known = {**KNOWN.get(suite, {}), **KNOWN.get(f"{suite}-{BACKEND}", {})}
        self.assertEqual(list(theirs), list(ours))
        self.assertGreaterEqual(crossings(said), self.least_crossings * len(ours))
        differing = {name for name in ours if ours[name] != theirs[name]}
        # Where one of these fails unprotected too, it is a difference all the same.
        by_machine = KNOWN["by-machine"].get(suite, {})
        self.assertEqual({name: ours[name] for name in by_machine}, dict.fromkeys(by_machine, "fails"))
        differing |= set(by_machine)
        known |= by_machine
        passing = [name for name in ours if ours[name] == theirs[name] == "passes"]
        self.assertGreater(len(passing), len(ours) / 2, suite)
        print(f"\n{suite}: of {len(ours)} tests, {len(passing)} pass both ways, in {crossings(said)} calls")
        for name in ours:
            if name not in passing:
                print(f"  {name} {theirs[name]} unprotected, and {ours[name]} protected. {known.get(name, '')}")
        if undecided := sum(theirs[name] != "passes" for name in ours):
            print(f"not run: {undecided} tests of {suite} skip or fail unprotected too, and the log names them")
        self.assertEqual(differing, set(known), re.findall(r"louver: \w+: \w+: .*", said))


class Outside(Comparison):
    def compare_python(self, suite, pattern):
        command = [PYTHON, "-B", "-c", RUNNER, WORK / "suites" / suite, pattern]
        theirs, ours = plain(*command, cwd=directory()), protected(*command, protect=[suite], cwd=directory())
        self.assertEqual((theirs.returncode, ours.returncode), (0, 0), ours.stderr[-2000:])
        self.compare(suite, *(json.loads(it.stdout.splitlines()[-1]) for it in (theirs, ours)), ours.stderr)

    def test_pythons_sqlite3(self):
        self.compare_python("sqlite", "test_*.py")

    def test_pythons_lmdb(self):
        self.compare_python("lmdb", "*_test.py")

    def test_softhsm(self):
        """Each runs by itself, since the children of some would go on with the rest."""
        outcomes, said = [{}, {}], ""
        for wrapper, outcome in zip([[], launcher([pkcs11_without_data()])], outcomes):
            for name in (WORK / "suites/softhsm/names").read_text().splitlines():
                tree = copy_of("softhsm", "tokens")
                result = plain(*wrapper, "./p11test", name, cwd=tree, env={"SOFTHSM2_CONF": "./softhsm2.conf"})
                outcome[name] = "passes" if result.returncode == 0 and "OK (1" in result.stdout else "fails"
                said += result.stderr
        self.compare("softhsm", *outcomes, said)

    def test_libp11(self):
        manifest, tree = pkcs11_without_data(), copy_of("libp11")
        outcomes, said = [{}, {}], ""
        for wrapper, outcome in zip(["", " ".join(launcher([manifest]))], outcomes):
            for script in sorted(tree.glob("tests/*.softhsm")):
                env = {"srcdir": ".", "WRAPPER": wrapper, "LD_LIBRARY_PATH": tree / "src/.libs"}
                env["PKG_CONFIG_PATH"] = "/absent"  # Without one, the scripts replace LD_LIBRARY_PATH.
                result = plain("bash", script, cwd=script.parent, env=env)
                outcome[script.stem] = {0: "passes", 77: "skips"}.get(result.returncode, "fails")
                if wrapper and not crossings(result.stderr):
                    outcome[script.stem] = "makes no call"
                said += result.stderr
        self.compare("libp11", *outcomes, said)
