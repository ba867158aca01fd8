"""Debian's own programs, with the shipped manifests."""

import contextlib
import http.client
import os
import pathlib
import signal
import socket
import ssl
import subprocess
import time

from harness import (AS_USER, BACKEND, DEADLINE, LIBRARY_USER, PYTHON, WORK, Case, crossings, directory, eventually,
                     launcher, plain, protected, run, settings)

SOFTHSM = "/usr/lib/softhsm/libsofthsm2.so"
SQLITE = """
import os, sqlite3, sys
db = sqlite3.connect(sys.argv[1] + "/a.db")
db.create_function("twice", 1, lambda text: text * 2)
db.execute("pragma journal_mode = wal")
with db:
    db.execute("create table if not exists t(a, b)")
    db.executemany("insert into t values(?, ?)", [(n, bytes([n]) * n) for n in range(100)])
print(db.execute("select count(*), sum(length(b)), twice('x') from t").fetchone())
db.execute("delete from t")
print(os.path.exists(sys.argv[1] + "/a.db"), flush=True)
os.kill(os.getpid(), 9)
"""
FORK = """
import os, sqlite3
db = sqlite3.connect("a.db")
db.execute("create table t(a)")
db.execute("insert into t values(1)")
if not os.fork():
    print("forked", flush=True)
    os.read(0, 1)
    os._exit(0)
os.wait()
os.read(0, 1)
print(os.path.exists("a.db-journal"))
db.commit()
print(db.execute("select count(*) from t").fetchone())
"""
UTF16 = """
import sqlite3
db = sqlite3.connect(":memory:")
db.execute("pragma encoding = 'utf-16'")
print(db.execute("select ?", ["ab" * 999]).fetchone() == ("ab" * 999,))
"""
# Each breaks a rule of SQLite's, in a way that happens to do no harm.
RULES = {
    "the callback `authorize` may not call it": "db.set_authorizer(inside); db.execute('select 1')",
    "the callback `progress` may not call it": "db.set_progress_handler(inside, 1); db.execute('select 1')",
    "the callback `trace` may not call it": "db.set_trace_callback(inside); db.execute('select 1')",
    "the callback `collate` may not call it":
        "db.create_collation('c', inside); db.execute(\"select 'a' < 'b' collate c\")",
    "a backup has this db to itself": "other.backup(db, progress=inside)",
    "this db has been used": "db.execute('select 1'); attempt(lambda: db.deserialize(other.serialize()))",
}
RULE_BREAKER = """
import sqlite3, sys
db, other = sqlite3.connect(":memory:"), sqlite3.connect(":memory:")
other.execute("create table t(a)")
outcomes, numbers = set(), iter(range(1000))
def attempt(call):
    try:
        outcomes.add(call() or "done")
    except (sqlite3.Error, SystemError):
        outcomes.add("refused")
def inside(*_):
    attempt(lambda: db.create_function(f"f{next(numbers)}", 0, int))
    return 0
exec(sys.argv[1])
print(*outcomes)
"""
LMDB = """
import lmdb, os, sys
env = lmdb.open(sys.argv[1], create=False)
with env.begin(write=True) as txn:
    txn.put(b"count", txn.get(b"count", b"") + b"x")
with env.begin() as txn:
    print(list(txn.cursor()))
held = env.begin(write=True)
held.put(b"count", b"lost")
print(os.path.exists(sys.argv[1] + "/data.mdb"), flush=True)
os.kill(os.getpid(), 9)
"""
NGINX = """
daemon off;
worker_processes 2;
pid {place}/pid;
error_log stderr;
env SOFTHSM2_CONF;
events {{}}
http {{
    access_log off;
    {temporary}
    server {{
        listen unix:{place}/socket ssl;
        ssl_certificate {place}/certificate.pem;
        ssl_certificate_key "engine:pkcs11:pkcs11:token=web;object=tls;type=private;pin-value=1234";
        return 200 $pid;
    }}
}}
"""
ENGINE = f"""
openssl_conf = start
[start]
engines = engines
[engines]
pkcs11 = pkcs11
[pkcs11]
MODULE_PATH = {SOFTHSM}
"""


def holders(path):
    """The processes that have this file open."""
    found = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            for number in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(FileNotFoundError):
                    if os.readlink(f"/proc/{pid}/fd/{number}") == str(path):
                        found.add(pid)
    return found


class Python(Case):
    def assert_same_twice(self, name, script):
        """The first run is killed in a transaction, and the second finds what it had committed."""
        ours, theirs = directory(LIBRARY_USER), directory()
        for _ in range(2):
            expected = plain(PYTHON, "-c", script, theirs).stdout.splitlines()
            result = protected(PYTHON, "-c", script, ours, protect=[name], options=["--data", ours], as_root=True)
            self.assertEqual(expected[1], "True")
            self.assertEqual(result.stdout.splitlines(), expected, result.stderr)
            self.assertEqual(result.returncode, -signal.SIGKILL)

    def test_sqlite(self):
        self.assert_same_twice("sqlite", SQLITE)

    def test_lmdb(self):
        self.assert_same_twice("lmdb", LMDB)

    def test_child_leaves_its_parents_transaction_alone(self):
        place, command = directory(), [*launcher(["sqlite"]), PYTHON, "-c", FORK]

        def await_instances(count):
            """Only an instance in a process of its own outlasts its caller, and closes what that has left open."""
            eventually(lambda: BACKEND != "process" or len(holders(place / "a.db")) == count)

        with subprocess.Popen(command, **settings(cwd=place, stdin=subprocess.PIPE), **AS_USER) as parent:
            self.assertEqual(parent.stdout.readline(), "forked\n")
            await_instances(2)
            os.write(parent.stdin.fileno(), b"x")
            await_instances(1)
            output, said = parent.communicate("x", timeout=DEADLINE)
        self.assertEqual((parent.returncode, output.splitlines()), (0, ["True", "(1,)"]), said)

    def test_text_in_utf16_is_copied_whole(self):
        self.assertEqual(self.assert_same(PYTHON, "-c", UTF16, protect=["sqlite"]), ["True"])

    def test_rules_of_sqlite_are_kept(self):
        for refusal, code in RULES.items():
            with self.subTest(refusal):
                self.assert_prints(plain(PYTHON, "-c", RULE_BREAKER, code), "done")
                result = protected(PYTHON, "-c", RULE_BREAKER, code, protect=["sqlite"], as_root=True)
                self.assert_says(result, 0, refusal)
                self.assert_prints(result, "refused")

    def test_sqlite_maps_no_database(self):
        script = "import sqlite3; print(*sqlite3.connect('a.db').execute('pragma mmap_size = 4096').fetchone())"
        self.assert_prints(plain(PYTHON, "-c", script, cwd=directory()), 4096)
        self.assert_prints(protected(PYTHON, "-c", script, protect=["sqlite"], cwd=directory()), 0)

    def test_sql_reaches_nothing_outside(self):
        script = "import sqlite3, sys; sqlite3.connect(':memory:').execute(*sys.argv[1:2])"
        outside = directory(mode=0o777)
        for sql in [f"attach '{outside}/a' as a", f"vacuum into '{outside}/b'", "select fts3_tokenizer('simple')"]:
            result = protected(PYTHON, "-c", script, sql, protect=["sqlite"], options=["--data", directory()])
            self.assert_says(result, 1, "sqlite3.OperationalError")
            self.assert_prints(plain(PYTHON, "-c", script, sql))


def prepare_nginx():
    place, tokens = directory(mode=0o755), directory()
    (tokens / "conf").write_text(f"directories.tokendir = {tokens}\n")
    (place / "openssl.cnf").write_text(ENGINE)
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    temporary = " ".join(f"{kind}_temp_path {place};" for kind in kinds)
    (place / "nginx.conf").write_text(NGINX.format(place=place, temporary=temporary))
    env = {"SOFTHSM2_CONF": tokens / "conf", "OPENSSL_CONF": place / "openssl.cnf"}
    for command in [
        "openssl req -config /dev/null -x509 -newkey rsa -nodes -subj /CN=web -keyout key -out certificate.pem",
        "softhsm2-util --init-token --free --label web --pin 1234 --so-pin 1234",
        "softhsm2-util --import key --token web --label tls --id 01 --pin 1234",
        "rm key",
    ]:
        done = plain(*command.split(), cwd=place, env={"SOFTHSM2_CONF": tokens / "conf"})
        assert done.returncode == 0, done.stderr
    return place, tokens, env


class Nginx(Case):
    def ask(self, place):
        raw = socket.socket(socket.AF_UNIX)
        connection = http.client.HTTPConnection("web")
        context = ssl.create_default_context(cafile=place / "certificate.pem")
        with context.wrap_socket(raw, server_hostname="web") as connection.sock:
            connection.sock.settimeout(DEADLINE)
            connection.sock.connect(str(place / "socket"))
            connection.request("GET", "/")
            return int(connection.getresponse().read())

    def serve(self, words, place, env, **user):
        """Both workers must sign a handshake. Returns what was said."""
        command = [*words, WORK / "usr/sbin/nginx", "-e", "stderr", "-c", place / "nginx.conf"]
        with subprocess.Popen(command, **settings(env), **user) as nginx:
            try:
                while not (place / "pid").exists() and nginx.poll() is None:
                    time.sleep(0.02)
                first = self.ask(place)
                os.kill(first, signal.SIGSTOP)
                try:
                    # Until it has stopped, a connection may wake it alone.
                    while pathlib.Path(f"/proc/{first}/stat").read_text().split()[2] in "RSD":
                        time.sleep(0.02)
                    self.assertNotEqual(self.ask(place), first)
                finally:
                    os.kill(first, signal.SIGCONT)
            finally:
                nginx.terminate()
                said = nginx.communicate(timeout=DEADLINE)[1]
        self.assertEqual(nginx.returncode, 0, said)
        return said

    def test_two_workers_with_their_key_in_softhsm(self):
        place, tokens, env = prepare_nginx()
        self.assertEqual(self.serve([], place, env, **AS_USER), "")
        run("chown", "-R", LIBRARY_USER.pw_name, tokens)
        said = self.serve(launcher(["pkcs11"], ["--data", tokens], as_root=True), place, env)
        self.assertGreater(crossings(said), 10)
        # SoftHSM tries syslog, and a cell names what it lacks.
        usual = ("served", "resists", "does not support the system call socket")
        self.assertEqual([line for line in said.splitlines() if not any(it in line for it in usual)], [])
