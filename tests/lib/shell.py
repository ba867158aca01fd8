"""The sqlite3 shell with `sqlite-compat`, which needs a back end that shares its memory."""

from harness import AS_USER, LOUVER, Case, crossings, directory, plain, protected, run

SCRIPT = """
create table t(a integer primary key, b text, c blob, d real);
insert into t select value, 'row ' || value, zeroblob(value % 3), value / 4.0 from generate_series(1, 200);
create index by_b on t(b collate uint);
.mode box
select a, b, hex(c), d from t where a < 4;
.mode json
select count(*), decimal_sum(d), hex(sha3(group_concat(b))) from t where b regexp '1[0-9]$';
select a, decimal_sum(a) over (order by a rows 1 preceding) from t limit 3;
.mode list
select candidate from completion('sel');
select writefile('made.txt', 'text'), readfile('made.txt'), ieee754(2.5);
select name, data from fsdir('made.txt');
create virtual table temp.z using zipfile('made.zip');
insert into z(name, data) values('inner', 'contents');
select name, data from z;
.parameter set $limit 2
select b from t order by b collate uint desc limit $limit;
.eqp on
select b from t where a = 7;
.eqp off
select * from absent;
.tables
.schema
.indexes
.sha3sum
.mode csv
.once t.csv
select a, b from t limit 3;
.import t.csv imported
.dump imported
.backup copy.db
.open copy.db
select count(*) from t;
pragma integrity_check;
"""


class Shell(Case):
    maxDiff = None
    manifest = "sqlite-compat"

    def test_behaves_as_unprotected(self):
        expected = plain("sqlite3", "a.db", input=SCRIPT, stdin=None, cwd=directory())
        result = protected("sqlite3", "a.db", protect=[self.manifest], input=SCRIPT, stdin=None, cwd=directory())
        self.assertEqual(expected.stdout.splitlines()[-2:], ["200", "ok"], expected.stderr)
        said = [line for line in result.stderr.splitlines() if "back end" not in line and "served" not in line]
        self.assertEqual((said, result.returncode), (expected.stderr.splitlines(), expected.returncode))
        self.assertEqual(result.stdout, expected.stdout)
        self.assertGreater(crossings(result.stderr), 1000)


class Compat(Case):
    def test_is_refused_by_the_process_back_end(self):
        command = [LOUVER, "lib", "run", "--backend", "process", "--protect", "sqlite-compat", "--", "sqlite3"]
        self.assert_says(run(*command, **AS_USER), 3, "the process back end is not available")
