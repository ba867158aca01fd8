"""A variable of the guest's has its usual effect on a ghost, or refuses the launch."""

from harness import Case

MANIFEST = """version = 1
name = "tools"
programs = { date = "/usr/bin/date", wc = "/usr/bin/wc", ls = "/usr/bin/ls" }
[[use]]
programs = ["date", "wc", "ls"]
channels = ["stdin", "stdout", "stderr", "read"]
flags = ["-*"]
operands = "text"
"""


class Environment(Case):
    def outputs(self, command, *settings, **rest):
        expected = [self.assert_ok(self.native(*command, env=it, **rest)) for it in settings]
        self.assertEqual([self.assert_ok(self.ghost(*command, env=it, **rest)) for it in settings], expected)
        return expected

    def enroll_tools(self, more=""):
        self.host.must("enroll", "vm", self.write("tools.toml", MANIFEST + more))

    def test_zones_and_locales_are_passed_by_name(self):
        self.enroll_tools()
        zones = [dict(TZ=it) for it in ("Asia/Tokyo", ":America/Lima", "XYZ-3", "/usr/share/zoneinfo/Asia/Tokyo", "")]
        self.assertEqual(self.outputs(["date", "-d@0", "+%H"], *zones), ["09\n", "19\n", "03\n", "09\n", "00\n"])
        locales = dict(LANG="C.UTF-8"), dict(LANG="C.UTF-8", LC_ALL="C"), dict(LC_CTYPE="C.utf8"), dict(LANG="xx_XX")
        self.assertEqual(self.outputs(["wc", "-m"], *locales, input="é"), ["1\n", "2\n", "1\n", "2\n"])
        for name, value in (("TZ", f"{self.home}/zone"), ("TZ", "../../../etc/passwd"), ("LC_ALL", "../x")):
            self.assert_says(self.ghost("date", env={name: value}), 1, f'"{name}" is .* only the names of installed')

    def test_a_variable_that_the_program_reads_is_passed_or_refused(self):
        self.enroll_tools()
        for name in ("QUOTING_STYLE", "BLOCK_SIZE", "TZDIR"):
            self.assert_says(self.ghost("ls", env={name: "c"}), 1, f'"{name}" would change')
        self.assertNotEqual(*self.outputs(["ls", "-aC"], dict(COLUMNS="1"), dict(COLUMNS="80")))
        self.assertEqual(self.outputs(["ls"], dict(EDITOR="vi", SHELL="/bin/sh")), ["tools.toml\n"])
        self.enroll_tools('variables = ["QUOTING_STYLE"]')
        self.assertEqual(self.outputs(["ls"], dict(QUOTING_STYLE="c")), ['"tools.toml"\n'])

    def test_gpg_never_answers_from_another_keyring_than_is_named(self):
        self.host.must("enroll", "vm", "gpg")
        self.assert_says(self.ghost("gpg", "-k", env=dict(GNUPGHOME=self.home / "other")), 1,
                         '"GNUPGHOME" would change')
        for own in (self.home / ".gnupg", ".gnupg/", "~/.gnupg", ""):
            self.assert_ok(self.ghost("gpg", "-k", env=dict(GNUPGHOME=own)))

    def test_a_compiler_gets_its_search_paths(self):
        self.host.must("enroll", "vm", "cc")
        self.assert_ok(self.shell("mkdir i; echo found __DATE__ >i/a.h; echo '#include <a.h>' >a.c"))
        settings = dict(CPATH="i", SOURCE_DATE_EPOCH="0")
        self.assertEqual(self.outputs(["cc", "-E", "-P", "a.c"], settings), ['found "Jan  1 1970"\n'])
        self.assert_says(self.ghost("cc", "-c", "sealed-cc/a.c", "-o", "sealed-cc/a.o", env=settings), 1,
                         '"CPATH" would')
