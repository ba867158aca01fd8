"""Random sequences of real calls give what they give unprotected, or a refusal by name. `make fuzz` runs more."""

import os
import shutil

from harness import LIBRARY_USER, PYTHON, WORK, Case, directory, plain, protected, run

FIRST_SEED, SEEDS, STEPS = (int(it) for it in os.environ.get("LOUVER_SEQUENCES", "1 2 200").split())


def copy_for_library(source):
    copy = directory(LIBRARY_USER)
    shutil.copytree(source, copy, dirs_exist_ok=True)
    run("chown", "-R", LIBRARY_USER.pw_name, copy)
    return copy


def token_settings(place):
    (place / "conf").write_text(f"directories.tokendir = {place}\n")
    return {"SOFTHSM2_CONF": place / "conf"}


class Sequences(Case):
    def compare(self, name, files, manifest=None):
        refusals = 0
        for seed in range(FIRST_SEED, FIRST_SEED + SEEDS):
            theirs = directory()
            if name == "pkcs11":
                words = "softhsm2-util --init-token --free --label a --pin 1234 --so-pin 1234".split()
                self.assertEqual(plain(*words, env=token_settings(theirs)).returncode, 0)
            ours, driver = copy_for_library(theirs), [PYTHON, WORK / "sequences.py", name]
            result = protected(*driver, ours, seed, STEPS, protect=[manifest or name], options=["--data", ours],
                               as_root=True, env=token_settings(ours))
            lines = result.stdout.splitlines()
            refused = [line.split()[1] for line in lines if line.startswith("refused ")]
            expected = plain(*driver, theirs, seed, STEPS, *refused, env=token_settings(theirs))
            for number, pair in enumerate(zip(lines, expected.stdout.splitlines())):
                self.assertEqual(*pair, f"seed {seed}, after {lines[max(0, number - 3):number]}")
            self.assertEqual((result.returncode, expected.returncode), (0, 0), result.stderr + expected.stderr)
            self.assertEqual(len(lines), len(expected.stdout.splitlines()))
            self.assertGreater(len(lines), STEPS)
            for file in files:
                self.assertTrue((ours / file).read_bytes() == (theirs / file).read_bytes(), f"seed {seed}: {file}")
            refusals += len(refused)
        self.assertTrue(0 < refusals < SEEDS * STEPS / 5, refusals)

    def test_sqlite(self):
        self.compare("sqlite", ["a.db"])

    def test_lmdb(self):
        self.compare("lmdb", ["data.mdb"])

    def test_pkcs11(self):
        self.compare("pkcs11", [])

    def test_manifests_of_the_first_format(self):
        self.compare("pkcs11", [], WORK / "formats/1/pkcs11.toml")
        manifests = [WORK / "formats/1/sqlite.toml", WORK / "formats/1/lmdb.toml"]
        script = "import lmdb, sqlite3; print(lmdb.version(), sqlite3.complete_statement('select 1;'))"
        self.assert_same(PYTHON, "-c", script, protect=manifests)
