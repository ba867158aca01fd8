"""The owner's say: rates, approvals, and the upkeep of sealed files."""

import concurrent.futures
import json
import re

from agents import CLIENTS, AgentCase
from harness import USER, eventually, proc_unless_gone


class Limits(AgentCase):
    def set_approver(self, group, script, *options):
        approver = self.top / "approver"
        approver.write_text(
            f'#!/bin/sh\necho "$LOUVER_VM $LOUVER_GROUP $LOUVER_UID $LOUVER_ACTION" >>$0.log\n{script}\n'
        )
        approver.chmod(0o755)
        self.host.must("limit", "vm", group, "--approver", approver, *options)

    def questions(self):
        return (self.top / "approver.log").read_text().splitlines()

    def test_each_agent_keeps_to_a_rate_over_all_its_clients(self):
        for agent in CLIENTS:
            with self.subTest(agent):
                self.make_keys(agent)
                path = self.serve(agent)
                clients = [self.connect(agent, path) for _ in range(4)]
                self.host.must("limit", "vm", agent, "--rate", 2)
                self.assertEqual([it.sign() for it in clients], [True, True, False, False])
                self.assertIn(f"the host allows {agent} 2 uses a minute", self.proxy.stderr.readline())
                self.host.must("limit", "vm", agent, "--no-rate")
                self.assertEqual([it.sign() for it in clients], [True] * 4)
        self.assertEqual([self.host.audit().count(f"event={it} ") for it in ("used", "denied")], [18, 6])

    def test_approval_is_for_once_or_for_minutes(self):
        self.make_keys("ssh-agent")
        client = self.connect("ssh-agent", self.serve("ssh-agent"))
        for script, outcome, questions in ("exit 1", False, 2), ("", True, 4), ("echo 5", True, 5):
            self.set_approver("ssh-agent", script)
            self.assertEqual(([client.sign(), client.sign()], len(self.questions())), ([outcome] * 2, questions))
        self.assertEqual(set(self.questions()), {f"vm ssh-agent {USER} sign"})

    def test_approver_that_hangs_is_ended_and_holds_up_nothing_else(self):
        self.make_keys("gpg-agent")
        path = self.serve("gpg-agent")
        clients = [self.connect("gpg-agent", path) for _ in range(8)]
        self.set_approver("gpg-agent", "sleep 999 & echo $! >$0.pid; wait", "--timeout", 1)
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            outcomes = pool.map(lambda it: it.sign(), clients)
            self.connect("gpg-agent", path)
            self.assertEqual(list(outcomes), [False] * 8)
        self.assertEqual(self.host.audit().count("has not answered in time"), 8)
        eventually(lambda: not proc_unless_gone((self.top / "approver.pid").read_text().strip(), "cmdline"))

    def test_launch_on_sealed_files_is_a_use(self):
        self.host.must("enroll", "vm", "ssh")
        make = "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f"
        self.set_approver("ssh", "test ! -e $0.no", "--rate", 2)
        self.assert_ok(self.ghost(*make, ".ssh/a"))
        (self.top / "approver.no").touch()
        self.assert_says(self.ghost(*make, ".ssh/b"), 1, "approver has refused")
        self.assert_says(self.ghost(*make, ".ssh/b"), 1, "2 uses a minute")
        self.assertEqual(self.questions(), [f"vm ssh {USER} run"] * 2)

    def test_limits_that_cannot_be_applied_refuse(self):
        self.make_keys("ssh-agent")
        client = self.connect("ssh-agent", self.serve("ssh-agent"))
        self.assert_says(
            self.host.louver("limit", "vm", "ssh-agent", "--approver", "true"), 1, "whole path of a program"
        )
        self.assert_says(self.host.louver("limit", "vm", "other", "--rate", 1), 1, "not enrolled")
        self.set_approver("ssh-agent", "")
        (self.top / "approver").unlink()
        self.assertFalse(client.sign())
        (self.host.store / "vms/vm/groups/ssh-agent/limits.json").write_text("{")
        self.assertFalse(client.sign())


class Upkeep(AgentCase):
    def files(self, *words, input=""):
        return self.host.louver("files", "vm", "ssh-agent", "--uid", USER, *words, input=input)

    def upkeep(self, group, *command, input=""):
        return self.host.louver("upkeep", "vm", group, "--uid", USER, "--", *command, input=input)

    def test_one_file_at_a_time(self):
        self.host.must("enroll", "vm", "ssh-agent")
        self.assertIn("LOUVER_GHOST_CLAIM=", self.assert_ok(self.files("--add", "a/b", input="first")))
        self.assert_ok(self.files("--add", "c", input="other"))
        for words, input, problem in [
            (["--add", "a/b"], "x", "is there already"),
            (["--add", "c/d"], "x", "is a file"),
            (["--add", "../d"], "x", "is not the path"),
            (["--replace", "d"], "x", "no sealed file"),
            (["--replace", "c"], "", "must have the file's contents"),
            (["--remove", "a"], "", "is a directory"),
        ]:
            self.assert_says(self.files(*words, input=input), 1, problem)
        self.assertIn("backup", self.assert_ok(self.files("--replace", "a/b", input="second")))
        self.assert_ok(self.files("--remove", "c"))
        self.assertEqual(json.loads(self.assert_ok(self.files("--json"))), [{"path": "a/b", "bytes": 6}])
        self.assertEqual(self.unsealed("ssh-agent"), {"a/b": b"second"})
        self.assertFalse(any(b"second" in it.read_bytes() for it in self.host.store.rglob("vms/**/*") if it.is_file()))

    def test_running_agent_gets_a_key_whose_passphrase_is_taken_off(self):
        self.make_keys("ssh-agent")
        env = dict(SSH_AUTH_SOCK=self.serve("ssh-agent"))
        self.assert_ok(self.native("ssh-keygen", "-q", "-t", "ecdsa", "-N", "sesame", "-f", "new"))
        self.assert_ok(self.files("--add", "new", input=(self.home / "new").read_text()))
        self.assertNotIn("ECDSA", eventually(lambda: self.native("ssh-add", "-l", env=env).stdout))
        eventually(lambda: "the key new needs a passphrase" in self.proxy.stderr.readline())
        self.assert_says(
            self.upkeep("ssh-agent", "ssh-keygen", "-p", "-P", "sesame", "-N", "", "-f", "new"), 0, 'replaced "new"'
        )
        self.assertIn("ECDSA", eventually(lambda: self.native("ssh-add", "-l", env=env).stdout))

    def test_gpg_extends_and_revokes(self):
        self.make_keys("gpg-agent")
        fingerprint = re.search(r"fpr:+(\w+)", self.assert_ok(self.upkeep("gpg-agent", "gpg", "-K", "--with-colons")))[
            1
        ]
        self.assert_ok(self.upkeep("gpg-agent", "gpg", "--quick-set-expire", fingerprint, "2040-01-01"))
        self.assertIn("expires: 2040-01-01", self.assert_ok(self.upkeep("gpg-agent", "gpg", "-k")))
        revoke = "gpg", "--no-tty", "--command-fd=0", "--gen-revoke", fingerprint
        self.assertIn("revocation certificate", self.assert_ok(self.upkeep("gpg-agent", *revoke, input="y\n0\n\ny\n")))
        self.assert_says(self.upkeep("gpg-agent", "gpg", "--wrong"), 2, "invalid option")
        self.assert_says(self.upkeep("gpg-agent", "sh"), 1, "is none of the programs")

    def test_only_a_change_needs_a_claim(self):
        self.host.must("enroll", "vm", "ssh")
        make = "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f"
        self.assert_ok(self.ghost(*make, ".ssh/a"))
        record = self.host.store / f"vms/vm/groups/ssh/users/{USER}/record.json"
        for command, is_changed in (["ssh-keygen", "-lf", "a"], False), ([*make, "b"], True):
            self.assertEqual("LOUVER_GHOST_CLAIM" in self.upkeep("ssh", *command).stderr, is_changed)
            self.assertEqual(json.loads(record.read_text())["is_self_made"], not is_changed)

    def test_token_is_made_from_standard_input(self):
        self.host.must("enroll", "vm", "p11-kit")
        key = self.assert_ok(self.native("openssl", "genpkey", "-algorithm", "rsa"))
        self.assert_ok(
            self.upkeep("p11-kit", *"softhsm2-util --init-token --free --label web --pin 1234 --so-pin 5678".split())
        )
        words = "softhsm2-util --import /dev/stdin --token web --label tls --id 01 --pin 1234".split()
        self.assert_ok(self.upkeep("p11-kit", *words, input=key))
        self.assertTrue(self.connect("p11-kit", self.serve("p11-kit")).sign())

    def test_planted_file_reaches_nothing_of_the_hosts(self):
        self.host.must("enroll", "vm", "gpg")
        victim, secret = self.top / "victim", self.top / "secret"
        secret.write_text("secret")
        self.seal("gpg", {"gpg.conf": f"log-file {victim}\nverbose\n".encode()})
        self.assertEqual(self.upkeep("gpg", "gpg", "--batch", "--enarmor", "-o", "-", secret).returncode, 2)
        self.assertFalse(victim.exists())
        self.top.chmod(0o777)
        self.write("gpg.conf", f"log-file {victim}\nverbose\n")
        self.assert_ok(self.native("gpg", "--homedir", self.home, "--batch", "--enarmor", "-o", "-", secret))
        self.assertTrue(victim.exists())
