"""The whole interfaces of SQLite and LMDB, through clients in C."""

from harness import LIBRARY_USER, WORK, Case, directory, plain, protected

SQLITE, LMDB = WORK / "whole_sqlite", WORK / "whole_lmdb"
MISUSE = 21
# What only a trusted caller may do, and the last line of each case when it is refused.
TRUSTING = {
    "sessions": ("sqlite3session_create: it could harm the library", -1),
    "linked_extension": ("sqlite3_auto_extension: it could harm the library", MISUSE),
    "extensions_from_files": ("sqlite3_enable_load_extension: it could harm the library", MISUSE),
    "writable_schema": ("sqlite3_db_config: it could harm the library", MISUSE),
    "closed_before_its_blob": ("a guarded_blob of this db is still in use", MISUSE),
    "dropped_module": ("must not start with fts5", MISUSE),
}


def guarded(*command, protect="sqlite", **rest):
    """The library has a user and a directory of its own."""
    return protected(*command, protect=[protect], options=["--data", directory(LIBRARY_USER)], as_root=True, **rest)


class Sqlite(Case):
    def test_each_part_works_at_both_levels(self):
        for case, sign in {
            "blobs": "b=ONe",
            "backup": "a=2 b=two",
            "hooks": "was two",
            "collations": "destroyed a collation",
            "windows": "sum=5''",
            "destructors": "secondpointednone",
            "utf16": "61 4e00 100 0 ",
            "whole_table": "a=3 b=null",
            "mutexes": "count(*)=3",
            "virtual_table": "error 19: row 2 stays",
        }.items():
            with self.subTest(case):
                lines = self.assert_same(SQLITE, case, protect=["sqlite"])
                self.assertIn(sign, lines)
                result = guarded(SQLITE, case)
                self.assert_says(result, 0, "resists a hostile caller")
                self.assert_prints(result, *lines)

    def test_variables(self):
        self.assertIn("temp_store_directory=/var/tmp", self.assert_same(SQLITE, "variables", protect=["sqlite"]))

    def test_only_the_second_level_refuses_what_could_harm_the_library(self):
        for case, (reason, status) in TRUSTING.items():
            with self.subTest(case):
                self.assertEqual(self.assert_same(SQLITE, case, protect=["sqlite"])[-1], "0")
                result = guarded(SQLITE, case)
                self.assert_says(result, 0, reason)
                self.assert_prints(result, status)

    def test_hostile_callers_virtual_table_runs_no_sql(self):
        self.assertIn("from within: 0", self.assert_same(SQLITE, "sql_in_a_virtual_table", protect=["sqlite"]))
        result = guarded(SQLITE, "sql_in_a_virtual_table")
        self.assert_says(result, 0, "the callback `filter` may not call it")
        self.assertIn(f"from within: {MISUSE}", result.stdout)

    def test_hostile_caller_resets_a_statement_whose_bindings_it_has_cleared(self):
        self.assertEqual(self.assert_same(SQLITE, "cleared_under_way", protect=["sqlite"]), ["100", "100"])
        self.assert_prints(guarded(SQLITE, "cleared_under_way"), MISUSE, 100)

    def test_hostile_caller_starts_no_backup_under_another_call(self):
        self.assert_same(SQLITE, "backup_in_a_callback", protect=["sqlite"])
        self.assertIn("its result needs a handle to itself", guarded(SQLITE, "backup_in_a_callback").stderr)

    def test_callers_pointer_is_none_of_the_librarys_own(self):
        self.assert_prints(plain(SQLITE, "librarys_own_pointer"), 100, 1)
        self.assert_prints(guarded(SQLITE, "librarys_own_pointer"), 100, 0)


class Lmdb(Case):
    def run_case(self, *words):
        data = directory(LIBRARY_USER)
        return protected(LMDB, words[0], data, *words[1:], protect=["lmdb"], options=["--data", data], as_root=True)

    def test_each_part_works(self):
        for case, sign in {
            "comparators": ["-3", "z y", "aaa z", "aaa aa"],
            "reserved": ["first", "-30799 later", "a last", "b Later"],
            "many_at_once": ["3 aabbcc"],
            "renewed_cursor": ["a b", "a b", "1"],
            "copied_to_a_descriptor": ["0 16384"],
        }.items():
            with self.subTest(case):
                lines = plain(LMDB, case, directory()).stdout.splitlines()
                self.assertEqual(lines[:len(sign)], sign)
                self.assert_prints(self.run_case(case), *lines)

    def test_cursor_without_a_transaction_can_only_be_renewed_or_closed(self):
        result = self.run_case("renewed_cursor", "at once")
        self.assert_says(result, 0, "mdb_cursor_get: ")
        self.assert_prints(result, "a b", 22)
