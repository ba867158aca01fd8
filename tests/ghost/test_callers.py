"""Other programs call the gpg and ssh ghosts, through links with their names."""

import os
import re

import sshd
from harness import PROXY, USER, Case

GIT = """
git config --global user.name a; git config --global user.email a@example.org
git init -q work; cd work; git commit -qS --allow-empty -m first; git log --format=%G?
"""


class Callers(Case):
    manifests = ["gpg", "ssh"]

    def setUp(self):
        super().setUp()
        for program in "gpg", "ssh", "ssh-keygen":
            (self.home / program).symlink_to(PROXY)

    def script(self, text):
        return self.shell(f"set -e; PATH=$HOME:$PATH\n{text}")

    def make_gpg_key(self):
        self.assert_ok(self.script("gpg --batch --passphrase '' --quick-gen-key 'a <a@example.org>' ed25519"))
        return re.search(r"fpr:+(\w+)", self.assert_ok(self.script("gpg -K --with-colons")))[1]

    def test_git_signs_by_gpg(self):
        self.make_gpg_key()
        self.assert_prints(self.script(GIT), "G")

    def test_subkeys_are_made_and_extended(self):
        key = self.make_gpg_key()
        listing = self.assert_ok(
            self.script(
                f"""
            gpg --batch --passphrase '' --quick-add-key {key} cv25519 encr
            gpg --quick-set-expire {key} 2040-01-01; gpg --quick-set-expire {key} 2039-01-01 '*'
            echo text | gpg -er a@example.org | gpg -qd; gpg -k"""
            )
        )
        self.assertRegex(listing, r"(?s)^text\n.*expires: 2040-01-01.*cv25519 .* \[E\] \[expires: 2039-01-01")

    def test_command_lines_of_packagers_password_managers_and_mail_clients(self):
        self.make_gpg_key()
        self.assert_prints(
            self.script(
                """
            echo text >a
            gpg --batch --passphrase '' --quick-addkey $(gpg -K | sed -n 's/^   *//p') cv25519
            gpg --no-auto-check-trustdb --utf8-strings --local-user a@example.org --clearsign \\
                --list-options no-show-policy-urls --armor --textmode --output a.asc a
            gpg -o a.sig --digest-algo SHA256 --armor --yes --no-tty --batch --pinentry-mode loopback --detach-sign a
            gpg -e -r a@example.org -o a.gpg --quiet --yes --compress-algo=none --no-encrypt-to --batch --use-agent <a
            gpg -v --no-secmem-warning --no-permission-warning --decrypt --list-only --keyid-format long a.gpg
            gpg --status-fd=2 --no-verbose --quiet --batch --output - --verify a.sig a
            gpg --decrypt --out=- --home ~/.gnupg a.gpg"""
            ),
            "text",
        )

    def test_descriptors_above_two(self):
        self.write("a", "text\n")
        self.assert_prints(
            self.script(
                """
            gpg -c --enable-special-filenames --passphrase-fd 7 --output '-&3' -- '-&200' 7<<<sesame 3>a.gpg 200<a
            gpg -qd --batch --passphrase-fd 9 --status-fd 4 a.gpg 9< <(echo sesame) 4>status
            grep -c DECRYPTION_OKAY status
        """
            ),
            "text",
            1,
        )
        # It would be one of gpg's own.
        self.assert_says(self.script("gpg --status-fd 3 -k"), 1, "cannot pass the descriptor 3")

    def test_git_scp_and_sftp_by_ssh(self):
        public = self.assert_ok(
            self.script("ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/id_ed25519; ssh-keygen -yf ~/.ssh/id_ed25519")
        )
        login = self.enterContext(sshd.serving(self.top / "sshd", public))
        remote = self.top / "remote"
        remote.mkdir()
        os.chown(remote, 65531, USER)
        place = f"tester@localhost:{login[1]}"
        self.assert_prints(
            self.script(
                f"""
            ssh {" ".join(login)} git init -q --bare {remote}/bare
            seq 9999 >a; scp -S ssh a scp://{place}/{remote}
            scp -OS ssh -P {login[1]} tester@localhost:{remote}/a b; cmp a b
            echo get {remote}/a c | sftp -qb - -S ssh sftp://{place} >/dev/null; cmp a c
            git config --global gpg.format ssh; git config --global user.signingKey ~/.ssh/id_ed25519
            echo "a@example.org {public}" >signers; git config --global gpg.ssh.allowedSignersFile ~/signers
            {GIT} git push -q ssh://{place}{remote}/bare HEAD; git clone -q ssh://{place}{remote}/bare ../copy
            git -C ../copy log --format=%s"""
            ),
            "G",
            "first",
        )
        self.assert_says(self.script("ssh-keygen -Y sign -n a -f .ssh/id_ed25519 a b"), 1, "at most 1")
        self.assert_says(self.script("ssh-keygen -Y sign -n a -f .ssh/id_ed25519 .ssh/id_ed25519"), 1, "is sealed")
