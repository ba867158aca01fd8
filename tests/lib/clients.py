"""Debian's clients of SQLite and of PKCS #11, which the lab has no room for."""

import shlex

import shell
from harness import LIBRARY_USER, LOUVER, PROGRAM_USER, PYTHON, WORK, Case, crossings, directory, plain, protected, run
from test_programs import SOFTHSM

# Each takes a database, and adds a function, an aggregate or a collation of its own.
SCRIPTS = {
    "php": [
        "-r",
        """
        $db = new SQLite3($argv[1]);
        $db->createAggregate('joined', fn($all, $row, $it) => $all . $it, fn($all) => $all);
        $db->exec("create table t(a); insert into t values('b'), ('a')");
        echo $db->querySingle('select joined(a) from t'), fread($db->openBlob('t', 'a', 1), 9), "\\n";
        $pdo = new PDO("sqlite:$argv[1]");
        echo $pdo->query('select count(*), ' . $pdo->quote("'") . ' from t')->fetchColumn(), "\\n";""",
    ],
    "perl": [
        "-MDBI",
        "-le",
        """
        $db = DBI->connect("dbi:SQLite:$ARGV[0]", "", "", { RaiseError => 1 });
        $db->sqlite_create_collation(back => sub { $_[1] cmp $_[0] });
        $db->sqlite_update_hook(sub { print "row $_[3]" });
        $db->do($_) for "create table t(a)", "insert into t values('a'), ('b')";
        print @{ $db->selectcol_arrayref("select a from t order by a collate back") };""",
    ],
    "ruby": [
        "-rsqlite3",
        "-e",
        """
        db = SQLite3::Database.new(ARGV[0])
        db.create_function('twice', 1) { |call, it| call.result = it * 2 }
        db.execute_batch("create table t(a); insert into t values('a'), ('b')")
        p db.execute('select twice(a) from t where a > ?', 'a')""",
    ],
    "tclsh": [WORK / "client.tcl"],
}
TCL = """
package require sqlite3
sqlite3 db [lindex $argv 0]
db function twice {string repeat ab}
db transaction { db eval {create table t(a); insert into t values(twice(2))} }
puts [read [db incrblob t a 1]]
"""
PROVIDER = f"""
config_diagnostics = 1
openssl_conf = start
[start]
providers = providers
[providers]
default = usual
pkcs11 = pkcs11
[usual]
activate = 1
[pkcs11]
activate = 1
module = {WORK}/pkcs11-provider.so
pkcs11-module-token-pin = 1234
pkcs11-module-quirks = no-deinit
"""
CHECK_REQUEST = "openssl req -verify -noout -in request 2>&1"
# Each makes a signature with the token's key, has it checked, and then prints the words beside it.
SIGNERS = {
    "OpenSSL": (
        "OPENSSL_CONF=provider.cnf openssl req -new -subj /CN=web -key 'pkcs11:object=web;type=private' >request &&"
        + CHECK_REQUEST,
        "verify OK",
    ),
    "OpenSSH": (
        f"ssh-keygen -D {SOFTHSM} >web.pub && SSH_ASKPASS=./pin SSH_ASKPASS_REQUIRE=force ssh-agent sh -c"
        f" 'ssh-add -s {SOFTHSM} && ssh-keygen -Y sign -f web.pub -n file pin' &&"
        " ssh-keygen -Y check-novalidate -n file -s pin.sig <pin",
        'Good "file" signature',
    ),
    "GnuTLS": (
        f"echo cn=web >template && GNUTLS_PIN=1234 certtool --provider {SOFTHSM} --generate-request --template template"
        " --load-privkey 'pkcs11:token=web;object=web' --outfile request &&" + CHECK_REQUEST,
        "verify OK",
    ),
    "NSS": (
        f"certutil -N -d . --empty-password && modutil -dbdir . -force -add web -libfile {SOFTHSM} &&"
        " echo 1234 >word && certutil -R -d . -h web -f word -k 01 -s CN=web -a -o request &&" + CHECK_REQUEST,
        "verify OK",
    ),
    "Java": (
        f"printf 'name=web\\nlibrary={SOFTHSM}\\nslotListIndex=0' >java.cfg &&"
        " for work in '-genkeypair -keyalg EC -dname CN=web' '-certreq -file request';"
        " do keytool $work -alias java"
        " -keystore NONE -storetype PKCS11 -storepass 1234 -addprovider SunPKCS11 -providerarg java.cfg; done &&"
        + CHECK_REQUEST,
        "verify OK",
    ),
}


class Sqlite(Case):
    def test_languages(self):
        (WORK / "client.tcl").write_text(TCL)
        for program, words in SCRIPTS.items():
            with self.subTest(program):
                expected, data = plain(program, *words, directory() / "a.db"), directory(LIBRARY_USER)
                self.assertRegex(expected.stdout, "[ab]{2}", expected.stderr)
                result = protected(
                    program, *words, data / "a.db", protect=["sqlite"], options=["--data", data], as_root=True
                )
                self.assert_prints(result, *expected.stdout.splitlines())
                self.assertEqual(
                    [it for it in result.stderr.splitlines() if "resists" not in it and "served" not in it], []
                )
                self.assertGreater(crossings(result.stderr), 5)


class Shell(shell.Shell):
    manifest = "sqlite"


class Pkcs11(Case):
    def prepare(self, *commands, env=None):
        place = directory()
        (place / "provider.cnf").write_text(
            PROVIDER + "".join(f"{name} = {it}\n" for name, it in self.provider.items())
        )
        (place / "pin").write_text("#!/bin/sh\necho 1234\n")
        (place / "pin").chmod(0o755)
        for command in (
            "openssl req -config /dev/null -x509 -newkey rsa -nodes -subj /CN=web -keyout key -out cert",
            *commands,
        ):
            done = plain(*shlex.split(command), cwd=place, env=env)
            self.assertEqual(done.returncode, 0, done.stderr)
        (place / "key").unlink()
        return place

    def assert_signs(self, signer, manifest, data, **rest):
        script, sign = SIGNERS[signer]
        run("chown", "-R", LIBRARY_USER.pw_name, data)
        result = protected("sh", "-c", script, protect=[manifest], options=["--data", data], as_root=True, **rest)
        self.assertIn(sign, result.stdout, result.stderr)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertGreater(crossings(result.stderr), 10)
        # OpenSSL's provider tries to copy an operation, and does without if the module cannot.
        spared = "(?!GetOperationState: the manifest refuses)" if signer == "OpenSSL" else ""
        self.assertNotRegex(result.stderr, rf"louver: \w+: C_{spared}")
        return result

    def test_each_client_signs_with_softhsm(self):
        self.provider = {"pkcs11-module-path": SOFTHSM}
        for signer in SIGNERS:
            with self.subTest(signer):
                tokens = directory(PROGRAM_USER)
                (tokens / "conf").write_text(f"directories.tokendir = {tokens}\n")
                env = {"SOFTHSM2_CONF": tokens / "conf"}
                place = self.prepare(
                    "softhsm2-util --init-token --free --label web --pin 1234 --so-pin 1234",
                    "softhsm2-util --import key --token web --label web --id 01 --pin 1234",
                    env=env,
                )
                result = self.assert_signs(signer, "pkcs11", tokens, cwd=place, env=env)
                self.assertIn("resists a hostile caller", result.stderr)

    def test_openssl_signs_with_nsss_module_through_version_3(self):
        keys = directory()
        self.provider = {"pkcs11-module-path": "libsoftokn3.so", "pkcs11-module-init-args": f"configDir=sql:{keys}"}
        place = self.prepare(
            "openssl pkcs12 -export -inkey key -in cert -name web -passout pass: -out web.p12",
            f"certutil -N -d {keys} --empty-password",
            f"pk12util -i web.p12 -d {keys} -W ''",
        )
        self.assert_signs("OpenSSL", WORK / "nss.toml", keys, cwd=place)

    def test_module_that_is_only_named(self):
        module = "/usr/lib/x86_64-linux-gnu/pkcs11/p11-kit-trust.so"
        lines = self.assert_same("p11tool", "--provider", module, "--list-all-certs", protect=[f"pkcs11={module}"])
        self.assertIn("Object 0:", lines)


class Guide(Case):
    def test_draft_for_libmagic_runs_unedited(self):
        """As in docs/lib/new-library.md."""
        command = [PYTHON, "-c", 'import magic; print(magic.from_file("/etc/passwd"), magic.from_buffer(b"%PDF-1.4"))']
        draft = plain(
            LOUVER, "lib", "manifest", "libmagic.so.1", "--header", "/usr/include/magic.h", "--watch", "--", *command
        )
        (WORK / "magic.toml").write_text(draft.stdout)
        self.assertIn("PDF document", self.assert_same(*command, protect=[WORK / "magic.toml"])[0])
