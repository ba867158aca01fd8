"""The library has its caller's time zone, locale, rounding and stdout, and no file of its caller's choice."""

import shutil

from harness import LIBRARY_USER, PROGRAM_USER, PYTHON, WORK, Case, directory, plain, protected

SCRIBE = WORK / "scribe.toml"
START = f"""
import ctypes, locale, os, sys, threading, time
scribe, libc = ctypes.CDLL('{WORK}/libscribe.so'), ctypes.CDLL(None)
scribe.scribe_locale.restype = scribe.scribe_variable.restype = ctypes.c_char_p
libc.newlocale.restype = ctypes.c_void_p
"""
ZONES = """
for zone in sys.argv[1:]:
    os.environ.pop("TZ") if zone == "unset" else os.environ.update(TZ=zone)
    time.tzset()
    print(scribe.scribe_hour(ctypes.c_long(0)))
"""
LOCALES = """
def show():
    print(scribe.scribe_longest_character() > 1, scribe.scribe_locale())
def with_its_own():
    libc.uselocale(ctypes.c_void_p(libc.newlocale(1, b"C.UTF-8", None)))
    show()
for name in "C.UTF-8", "C":
    locale.setlocale(locale.LC_ALL, name)
    show()
thread = threading.Thread(target=with_its_own)
thread.start()
thread.join()
show()
os.environ["LANG"] = "nb_NO"
print(scribe.scribe_variable(b"LANG"))
"""
BUSY_END = """
def keep_calling():
    while True:
        scribe.scribe_count()
scribe.scribe_leave_last_words()
threading.Thread(target=keep_calling, daemon=True).start()
libc.exit(0)
"""
LOG = """
scribe.scribe_log(b"log")
libc.fflush(None)
"""
AFTER_LOG = {"exec": "os.execv('/bin/true', ['true'])", "_exit": "os._exit(0)",
             "fork": "os.wait() if os.fork() else libc.exit(0)"}
PRINTING = """
libc.puts(b"program 0")
scribe.scribe_say_around(ctypes.CFUNCTYPE(None)(lambda: libc.puts(b"program 2")))
libc.puts(b"program 4")
libc.freopen(b"elsewhere", b"w", ctypes.c_void_p.in_dll(libc, "stdout"))
scribe.scribe_say(5)
"""
ROUNDING = """
libm = ctypes.CDLL("libm.so.6")
scribe.scribe_divide.restype, scribe.scribe_divide.argtypes = ctypes.c_double, [ctypes.c_double] * 2
upward, to_nearest, division_by_zero = 0x800, 0, 4
for mode in upward, to_nearest:
    libm.fesetround(mode)
    print(scribe.scribe_divide(1, 3).hex())
libm.feclearexcept(division_by_zero)
scribe.scribe_divide(1, 0)
print(libm.fetestexcept(division_by_zero))
"""
SQLITE = """
import os, sqlite3, time
db = sqlite3.connect(":memory:")
for zone in "UTC", "Asia/Tokyo":
    os.environ["TZ"] = zone
    time.tzset()
    print(*db.execute("select datetime(0, 'unixepoch', 'localtime')").fetchone())
"""


def edited(old, new):
    path = directory(mode=0o755) / "edited.toml"
    path.write_text(SCRIBE.read_text().replace(old, new).replace("./lib", f"{WORK}/lib"))
    return path


class Surroundings(Case):
    def test_zone_in_sqlite(self):
        lines = self.assert_same(PYTHON, "-c", SQLITE, protect=["sqlite"], options=["--data", directory()])
        self.assertEqual(lines, ["1970-01-01 00:00:00", "1970-01-01 09:00:00"])

    def test_zone_reaches_a_function_of_plain_numbers(self):
        whole = SCRIBE.read_text()
        numbers = edited(whole[whole.index("optional"):],
                         'environment = []\n[functions]\nscribe_hour = "(a: i64) -> i32"')
        zones = ["Asia/Tokyo", "unset", "<-03>3", ":/usr/share/zoneinfo/Europe/Oslo", ""]
        lines = self.assert_same(PYTHON, "-c", START.replace("scribe.scribe_locale.r", "#") + ZONES, *zones,
                                 protect=[numbers])
        self.assertEqual(lines[:1] + lines[2:], ["9", "21", "1", "0"])

    def test_caller_cannot_choose_a_file(self):
        zone = shutil.copy("/usr/share/zoneinfo/Asia/Tokyo", directory(mode=0o755))
        for name in zone, f":{zone}", f"../../..{zone}":
            self.assert_prints(plain(PYTHON, "-c", START + ZONES, name), 9)
            result = protected(PYTHON, "-c", START + ZONES, name, "UTC", protect=[SCRIBE])
            self.assert_says(result, 0, "takes only the names of installed zones and locales")
            self.assert_prints(result, -2, 0)
        result = protected("env", f"TZDIR={WORK}", PYTHON, "-c", START + ZONES, "UTC", protect=[SCRIBE])
        self.assert_says(result, 0, f'the caller has set "TZDIR={WORK}"')

    def test_launcher_can_choose_a_file(self):
        zone = shutil.copy("/usr/share/zoneinfo/Asia/Tokyo", directory(mode=0o755))
        confined = {"protect": [SCRIBE], "options": ["--data", directory()], "env": {"TZ": zone}}
        self.assert_prints(protected(PYTHON, "-c", START + ZONES, zone, **confined), 9)

    def test_locale_of_the_process_and_of_a_thread(self):
        self.assertEqual(self.assert_same(PYTHON, "-c", START + LOCALES, protect=[SCRIBE]),
                         ["True b'C.UTF-8'", "False b'C'", "True b'C'", "False b'C'", "b'nb_NO'"])

    def test_variable_that_the_library_reads_must_be_the_launchers(self):
        manifest = edited("refusal =", "environment = ['BOOK']\nrefusal =")
        command, rest = [PYTHON, "-c", START + ZONES, "UTC"], {"protect": [manifest], "env": {"BOOK": "one"}}
        self.assert_prints(protected(*command, **rest), 0)
        result = protected("env", "BOOK=two", *command, **rest)
        self.assert_says(result, 0, 'the caller has set "BOOK=two", and the library has only the launcher')
        self.assert_prints(result, -2)
        self.assert_says(protected("env", "-u", "BOOK", *command, **rest), 0, "the caller has unset BOOK")

    def test_variables_are_found_in_a_library_whose_manifest_lists_none(self):
        script = START + "os.environ[sys.argv[1]] = 'x'; print(scribe.scribe_has_pen())"
        self.assertEqual(self.assert_same(PYTHON, "-c", script, "OTHER", protect=[SCRIBE]), ["0"])
        result = protected(PYTHON, "-c", script, "SCRIBE_PEN", protect=[SCRIBE])
        self.assert_says(result, 0, 'the caller has set "SCRIBE_PEN=x"')
        self.assert_prints(result, -2)

    def test_zones_that_the_caller_can_write_lower_the_level(self):
        rest = {"protect": ["sqlite"], "options": ["--data", directory(LIBRARY_USER)], "as_root": True}
        for owner, words in (LIBRARY_USER, "resists a hostile caller"), (PROGRAM_USER,
                                                                         "the program's user can replace"):
            self.assert_says(protected("true", env={"TZDIR": directory(owner, 0o755)}, **rest), 0, words)

    def test_exit_handlers_and_destructors_run(self):
        for script in "scribe.scribe_leave_last_words()", BUSY_END:
            self.assertEqual(self.assert_same(PYTHON, "-c", START + script, protect=[SCRIBE]),
                             ["handler", "destructor"])

    def test_buffered_writes_are_neither_lost_nor_doubled(self):
        for name, ending in AFTER_LOG.items():
            with self.subTest(name):
                home = directory()
                self.assert_prints(protected(PYTHON, "-c", START + LOG + ending, protect=[SCRIBE], cwd=home))
                self.assertEqual((home / "log").read_text(), "entry\n")

    def test_buffered_write_that_fails_is_reported(self):
        result = protected(PYTHON, "-c", START + "print(scribe.scribe_log(b'/dev/full'))", protect=[SCRIBE])
        self.assert_says(result, 0, "No space left on device")
        self.assert_prints(result, -2)

    def test_output_goes_where_the_programs_does_and_in_order(self):
        for launch, rest in (plain, {}), (protected, {"protect": [SCRIBE]}):
            home = directory()
            self.assert_prints(launch(PYTHON, "-c", START + PRINTING, cwd=home, **rest),
                               "program 0", "library 1", "program 2", "library 3", "program 4")
            self.assertEqual((home / "elsewhere").read_text(), "library 5\n")

    def test_rounding_and_its_flags(self):
        self.assertEqual(self.assert_same(PYTHON, "-c", START + ROUNDING, protect=[SCRIBE]),
                         ["0x1.5555555555556p-2", "0x1.5555555555555p-2", "4"])

    def test_home_must_be_the_launchers(self):
        script = START + "os.environ['HOME'] = '/other'; print(scribe.scribe_has_home())"
        result = protected(PYTHON, "-c", script, protect=[SCRIBE])
        self.assert_says(result, 0, 'the caller has set "HOME=/other"')
        self.assert_prints(result, -2)

    def test_generator_of_its_own_is_named_at_launch(self):
        self.assert_says(protected("true", protect=[SCRIBE]), 0, "it has a rand() of its own")
