"""`louver lib scan` and `louver lib manifest`."""

import json
import signal

from harness import CALLS, HERE, LOUVER, WORK, Case, directory, protected, run

NOTES, NOTES_HEADER = WORK / "notes", HERE / "fixtures/notes.h"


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
            '# DECIDE box: may it be null?\nvault_box_free = "guessed (box: frees box?) -> i32"',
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
            self.assertGreater(draft.read_text().count(' = "guessed ('), 30)
            self.assert_prints(protected("true", protect=[draft]))

    def test_header_of_another_library(self):
        for words in ["liblmdb.so.0"], ["--check", "lmdb"]:
            self.assert_says(run(LOUVER, "lib", "manifest", *words, "--header", NOTES_HEADER), 1, "declare none")

    def test_header_that_does_not_compile(self):
        (WORK / "wrong.h").write_text("int f(")
        self.assert_says(run(LOUVER, "lib", "manifest", "liblmdb.so.0", "--header", WORK / "wrong.h"), 1, "castxml")


class Watched(Case):
    def setUp(self):
        result = run(LOUVER, "lib", "manifest", WORK / "libnotes.so", "--header", NOTES_HEADER, "--watch", "--", NOTES)
        self.assert_says(result, 0, "has called 3 of 7 functions")
        self.draft, self.manifest = result.stdout, WORK / "notes.toml"
        variable = 'notes_opened = { type = "i32", written_by = ["notes_open"] }'
        self.manifest.write_text(self.draft.replace("[variables]", f"[variables]\n{variable}"))

    def test_header_and_calls_settle_what_they_show(self):
        for line in [
            'notes_version = "constant"',
            'notes_sum = "(n: u64, numbers: in i32[n]) -> i32"',
            'notes_measure = "(data: in u8[data_size], data_size: u64) -> i32"',
            'notes_end = "(book: frees notes)"',
            'notes_seal = "(to: inout u8[amount + 8], from: in u8[amount], amount: u64, key: in u8[24]) -> i32"',
        ]:
            self.assertIn(line, self.draft)
        self.assertEqual(self.assert_same(NOTES, protect=[self.manifest]), ["1 1 1 1 1 1.0 1"])

    def test_guess_is_refused_only_at_the_second_level(self):
        self.assertEqual(self.assert_same(NOTES, "unused", protect=[self.manifest])[-1], "1")
        self.manifest.write_text(self.manifest.read_text().replace('= "stray-accesses"', '= "hostile-caller"'))
        result = protected(NOTES, "unused", protect=[self.manifest], as_root=True)
        self.assert_says(result, -signal.SIGABRT, "notes_unused: its signature is still a guess")

    def test_program_that_looks_inside_a_handle_is_told(self):
        self.assert_says(protected(NOTES, "look", "inside", protect=[self.manifest]), -signal.SIGSEGV, "only a token")

    def test_check_finds_what_an_upgrade_adds_removes_and_changes(self):
        def differences(header):
            result = run(LOUVER, "lib", "manifest", "--check", "--json", self.manifest, "--header", header)
            found = {it["name"]: it["problem"] for it in json.loads(result.stdout)["differences"]}
            self.assertEqual(result.returncode, int(bool(found)))
            return found

        self.assertEqual(differences(NOTES_HEADER), {})
        self.manifest.write_text(self.manifest.read_text().replace("notes_measure =", "notes_gone ="))
        changed = WORK / "changed.h"
        changed.write_text(
            NOTES_HEADER.read_text().replace("const int *", "const long *").replace("(void);", "(int how);")
        )
        self.assertEqual(
            differences(changed),
            {
                "notes_gone": "the library lacks it",
                "notes_measure": "the manifest lacks it",
                "notes_open": "the header has 1 arguments, and the manifest 0",
                "notes_sum": "`numbers`: it points to 8 bytes, and in the manifest to 4",
            },
        )


class Shipped(Case):
    def test_each_agrees_with_its_library_and_its_header(self):
        for name, header in {
            "sqlite": "sqlite3.h",
            "lmdb": "lmdb.h",
            "zlib": "zlib.h",
            "sodium": "sodium.h",
            "pkcs11": "p11-kit-1/p11-kit/pkcs11.h",
        }.items():
            with self.subTest(name):
                result = run(
                    LOUVER,
                    "lib",
                    "manifest",
                    "--check",
                    name,
                    "--header",
                    f"/usr/include/{header}",
                    "-DSQLITE_ENABLE_SESSION",
                    "-DSQLITE_ENABLE_PREUPDATE_HOOK",
                )
                self.assertRegex(result.stdout, r"^0 differences.*; \d{2,} of", result.stderr)
