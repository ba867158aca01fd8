"""Only the user for whom keys were imported gets them, and no log shows a passphrase."""

from harness import PROXY, USER, Case
from wiretap import Wiretap

READ_KEY = "sealed-toy", "can_read", "sealed/key"


class Claims(Case):
    manifests = ["toy"]

    def from_afar(self, code="", **rest):
        """Through a relay, which hides the caller's user as vsock does."""
        return self.ghost(*READ_KEY, env=Wiretap(self).env | dict(LOUVER_GHOST_CLAIM=code), **rest)

    def test_an_import_is_claimed_once_by_its_code(self):
        thief = self.new_home("thief")
        for words in ("--from", "--resend"):
            if words == "--from":
                self.seal("toy", {"key": b"precious"})
            else:
                (self.home / ".louver-toy.sealed").unlink()
                self.host.must("import", "vm", "toy", "--uid", USER, words)
            code = self.host.claims[-1]
            for wrong in ("", code[::-1]):
                self.assert_says(self.from_afar(wrong, home=thief), 1, "has not been claimed.*LOUVER_GHOST_CLAIM")
            self.assert_prints(self.from_afar(code), 1)
            self.assert_says(self.from_afar(code, home=thief), 1, "is missing")
            self.assert_prints(self.from_afar(), 1)
            self.assertNotIn(code, self.host.audit() + self.host.journal())
        self.seal("toy", {"second": b"needs no code"})
        self.assertEqual(len(self.host.claims), 2)
        self.assert_prints(self.from_afar(), 1)

    def test_a_launch_before_the_import_gives_no_right_to_it(self):
        self.assert_prints(self.from_afar(), 0)
        self.seal("toy", {"key": b"precious"})
        self.assert_says(self.from_afar(), 1, "has not been claimed")
        self.assert_prints(self.from_afar(self.host.claims[-1], home=self.new_home("owner")), 1)
        self.assert_says(self.from_afar(), 1, "rolled back")

    def test_a_unix_socket_tells_who_calls(self):
        self.seal("toy", {"key": b"precious"})
        self.host.socket().chmod(0o666)
        as_the_user = "unshare", f"--map-user={USER}", f"--map-group={USER}", PROXY, "--quiet", "--", *READ_KEY
        self.assert_says(self.native(*as_the_user, user=USER - 1), 1, "has not been claimed")
        self.assert_prints(self.native(*as_the_user), 1)


class Disclosure(Case):
    manifests = ["gpg", "ssh"]

    def test_no_log_has_a_passphrase(self):
        commands = [
            "ssh-keygen -q -t ed25519 -N sesame -C shown -f .ssh/key", "ssh-keygen -yPsesame -f .ssh/key",
            "ssh-keygen -p -P sesame -Nsesame", "gpg --batch --passphrase sesame -k", "gpg --passphrase=sesame --wrong",
            "gpg --passphrase -sesame -s", "gpg --passphras sesame", "sshpass -p sesame",
        ]
        statuses = [self.ghost(*it.split()).returncode for it in commands]
        self.assertEqual(statuses[:3], [0, 0, 1])
        for log in (self.host.audit(), self.host.journal()):
            self.assertNotIn("esame", log)
            self.assertIn('"-N", "…", "-C", "shown"', log)
            self.assertEqual(log.count(" command="), len(commands))

    def test_the_banner_owns_up_to_the_guests_own_keys(self):
        def banner():
            return self.native(PROXY, "--", "gpg", "-k").stderr

        self.assertIn(f'its memory and "{self.home}/.gnupg"; not hidden: its', banner())
        self.assert_ok(self.shell("mkdir .gnupg; echo key >.gnupg/secring.gpg"))
        self.assertIn(f'its sealed files; not hidden: the guest\'s own files in "{self.home}/.gnupg"', banner())
