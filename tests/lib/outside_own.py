"""The tests and tools in the sources of libsodium, zlib and LMDB, with the shipped manifests."""

import outside
from harness import LIBRARY_USER, WORK, crossings, directory, launcher, plain, protected

SUITES = WORK / "suites"
ROWS = "".join(f" key{number}\n {'v' * number}\n" for number in range(2000))
DUMP = f"VERSION=3\nformat=print\ntype=btree\nmapsize=10485760\nHEADER=END\n{ROWS}DATA=END\n"
LMDB_TOOLS = """mdb_load -s table "$0" && mdb_stat -aefr "$0" | grep -v '^ *[0-9]' && mdb_dump -a "$0" | cksum &&
mdb_copy "$0" | wc -c && mdb_copy -c "$0" | cksum && mkdir copy -m 777 && mdb_copy "$0" copy && mdb_stat copy"""
ZLIB_TOOLS = """example && zpipe <$0 | zpipe -d | cksum && minigzip <$0 | gun | cksum &&
minigzip <$0 | minigzip -d | cksum"""


class Own(outside.Comparison):
    def test_libsodium(self):
        outcomes, said = [{}, {}], ""
        for wrapper, outcome in zip([[], launcher(["sodium"])], outcomes):
            tree = outside.copy_of("sodium")
            for expected in sorted(tree.glob("*.exp")):
                result = plain(*wrapper, expected.with_suffix(""), cwd=tree)
                outcome[expected.stem] = "fails" if result.returncode else "passes"
                said += result.stderr
        self.compare("sodium", *outcomes, said)

    def test_zlib(self):
        command, env = ["sh", "-c", ZLIB_TOOLS, WORK / "redis-server"], {"PATH": f"{SUITES}/zlib:/usr/bin"}
        expected = plain(*command, cwd=directory(), env=env)
        self.assertIn("inflate with dictionary: hello, hello!", expected.stdout)
        result = protected(*command, protect=["zlib"], cwd=directory(), env=env)
        self.assert_prints(result, *expected.stdout.splitlines())
        self.assertGreater(crossings(result.stderr), 100)

    def test_lmdbs_tools(self):
        data, shared = directory(LIBRARY_USER), directory(mode=0o777)
        rest = {"input": DUMP, "stdin": None, "env": {"PATH": f"{SUITES}/mdb:/usr/bin"}}
        expected = plain("sh", "-c", LMDB_TOOLS, directory(), cwd=directory(), **rest)
        self.assertIn("Entries: 2000", expected.stdout, expected.stderr)
        result = protected(
            "sh",
            "-c",
            LMDB_TOOLS,
            data,
            protect=["lmdb"],
            options=["--data", data, "--share", shared],
            as_root=True,
            cwd=shared,
            **rest,
        )
        self.assert_prints(result, *expected.stdout.splitlines())
        self.assertGreater(crossings(result.stderr), 4000)
