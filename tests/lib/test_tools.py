"""`louver lib scan` and `louver lib manifest`."""

import json

from harness import CALLS, HERE, LOUVER, WORK, Case, directory, protected, run


def assemble(path, text):
    source = f".intel_syntax noprefix\n.text\n{text}\n"
    built = run("cc", "-shared", "-nostdlib", "-x", "assembler", "-o", path, "-", input=source, stdin=None)
    assert built.returncode == 0, built.stderr


class Scan(Case):
    def test_finds_intended_and_accidental_bytes_in_code_alone(self):
        tree = directory()
        code = "wrpkru; lfence; mov eax, 0xef010f; xrstor64 [rax]; fxrstor [rax]; vmfunc; .data; wrpkru"
        assemble(tree / "with\x1b.so", code)
        assemble(tree / "without.so", "lfence; ret")
        (tree / "text").write_bytes(b"\x0f\x01\xef")
        (tree / "cut.so").write_bytes((tree / "without.so").read_bytes()[:200])
        result = run(LOUVER, "lib", "scan", "--json", tree)
        scan = json.loads(result.stdout)
        sites = [(site["kind"], site["intended"]) for file in scan["files"] for site in file["sites"]]
        self.assertEqual(sites, [("wrpkru", True), ("wrpkru", False), ("xrstor", True), ("vmfunc", True)])
        self.assertEqual((result.returncode, scan["scanned"], len(scan["errors"])), (1, 2, 1))
        self.assertNotIn("\x1b", run(LOUVER, "lib", "scan", tree).stdout)
        self.assert_prints(run(LOUVER, "lib", "scan", tree / "without.so"), "0 sites in 0 of 1 files")
        self.assert_says(run(LOUVER, "lib", "scan", tree / "text"), 1, "not an ELF file")


class Draft(Case):
    def test_draft_runs_and_marks_its_guesses(self):
        result = run(LOUVER, "lib", "manifest", WORK / "libvault.so", "--header", HERE / "fixtures/vault.h")
        for line in [
            'vault_large = "(before: i32, value: large, after: i32) -> large"',
            '# DECIDE box: does the call free it?\nvault_box_free = "(box: frees box) -> i32"',
            "# DECIDE vault_variadic is left out: it is variadic",
            "# DECIDE vault_init is left out: no header declares it",
        ]:
            self.assertIn(line, result.stdout, result.stderr)
        draft = WORK / "draft.toml"
        draft.write_text(result.stdout)
        self.assert_same(CALLS, "callbacks", protect=[draft])
        self.assert_says(protected(CALLS, "add", protect=[draft]), 0, "contains stray accesses; its manifest")

    def test_drafts_of_real_libraries_load(self):
        for library, header in [("liblmdb.so.0", "lmdb.h"), ("libsqlite3.so.0", "sqlite3.h")]:
            draft = WORK / f"{header}.toml"
            draft.write_text(run(LOUVER, "lib", "manifest", library, "--header", f"/usr/include/{header}").stdout)
            self.assertGreater(draft.read_text().count(' = "('), 30)
            self.assert_prints(protected("true", protect=[draft]))

    def test_header_that_does_not_compile(self):
        (WORK / "wrong.h").write_text("int f(")
        self.assert_says(run(LOUVER, "lib", "manifest", "liblmdb.so.0", "--header", WORK / "wrong.h"), 1, "castxml")
