"""GPGME's own tests of gpg: unshielded, and with each ghost. docs/ghost/agents.md explains the differences."""

import re
import shutil

from agents import AgentCase
from harness import PROXY, STAGE, USER

SUITE = STAGE / "gpgme"
# In the order of its Makefile, since each leaves keys for the next. That leaves two out, for their time.
LISTS = re.search(r"(?s)tests_unix = t(.*)c_tests =(.*?)TESTS =", (SUITE / "tests/gpg/Makefile.am").read_text())
NAMES = re.findall(r"\bt-[\w-]+", f"{LISTS[2]} t{LISTS[1]}")
SET_UP = f"""set -e; mkdir -pm 700 .gnupg .gnupg/private-keys-v1.d; cd {SUITE}/tests/gpg
for key in [0-9A-F]*; do cp $key ~/.gnupg/private-keys-v1.d/$key.key; done
{{ cat gpg.conf.in; echo pinentry-mode loopback; }} >~/.gnupg/gpg.conf
gpg -q --batch --import pubdemo.asc; gpg -q --batch --passphrase abc --import secdemo.asc; gpgconf --kill all
"""
# GPGME asks gpgconf where gpg is.
GPGCONF = """#!/bin/sh
case $* in
*--list-components*) /usr/bin/gpgconf "$@" | sed "s|:/usr/bin/gpg$|:$HOME/gpg|" ;;
*) exec /usr/bin/gpgconf "$@" ;;
esac
"""


class Gpgme(AgentCase):
    def setUp(self):
        super().setUp()
        self.addCleanup(self.native, "gpgconf", "--kill", "all")
        self.assert_ok(self.shell(SET_UP))

    def failures(self):
        env = dict(srcdir=SUITE / "tests/gpg", LC_ALL="C", PATH=f"{self.home}:/usr/bin")
        results = {name: self.native("timeout", 20, SUITE / "tests/gpg" / name, env=env) for name in NAMES}
        self.assertEqual(len(results), 25)
        return {name: it.stderr for name, it in results.items() if it.returncode}

    def refusals(self, pattern):
        return set(re.findall(pattern, self.host.audit()))

    def seal_keys(self, group):
        self.host.must("enroll", "vm", group)
        self.host.must("import", "vm", group, "--uid", USER, "--from", self.home / ".gnupg")
        shutil.rmtree(self.home / ".gnupg/private-keys-v1.d")

    def test_unshielded(self):
        self.assertEqual(self.failures(), {})

    def test_agent(self):
        self.seal_keys("gpg-agent")
        self.serve("gpg-agent", self.assert_ok(self.native("gpgconf", "--list-dirs", "agent-socket")).strip())
        self.assertEqual(list(self.failures()), ["t-import"])
        self.assertEqual(self.refusals("may not ask this agent for (\\w+)"), {"KEYWRAP_KEY"})

    def test_direct(self):
        self.seal_keys("gpg")
        (self.home / "gpg").symlink_to(PROXY)
        self.write("gpgconf", GPGCONF).chmod(0o755)
        self.assertEqual(list(self.failures()), ["t-edit-sign"])
        self.assertEqual(self.refusals(r'(--[\w-]+)\\" is not allowed'), {"--edit-key", "--no-ask-cert-expire"})
