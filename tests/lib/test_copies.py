"""What a call leaves in its caller's memory is what the library itself would have left there."""

import shutil
import signal

from harness import CALLS, LIBRARY_USER, PYTHON, WORK, Case, directory, plain, protected

SCRIBE = WORK / "scribe.toml"
START = f"from ctypes import *; scribe = CDLL('{WORK}/libscribe.so')\n"
PARTS = """
class Entry(Structure):
    _fields_ = [("number", c_long), ("name", c_char_p), ("size", c_ulong), ("bytes", c_char_p)]
for room in 3, 8:
    text, size = create_string_buffer(b"########", 8), c_ulong(room)
    print(scribe.scribe_name(text, byref(size)), size.value, text.raw)
for members, is_empty in (0, 0), (2, 0), (5, 0), (7, 1):
    entry = Entry(1, b"old", 5, b"older")
    scribe.scribe_fill(byref(entry), members, is_empty)
    print(entry.number, entry.name, entry.size, entry.bytes)
print(scribe.scribe_ask(CFUNCTYPE(c_int, c_void_p)(lambda _: 1)))
"""
CURSOR = """
import sys
text = create_string_buffer(b"####")
cursor = (c_ulong * 2)(addressof(text), 4)
results = [scribe.scribe_put(cursor, int(byte)) for byte in sys.argv[1:]]
print(results, cursor[0] - addressof(text), cursor[1], text.value)
"""
TEXT = "text = b''.join(b'%d ' % (n * n % 9973) for n in range(60000))\n"
ZLIB = """
import zlib
packer = zlib.compressobj(zdict=b"1 4 9 ")
start = b"".join(packer.compress(text[at:at + 7000]) for at in range(0, len(text), 7000))
twin = packer.copy()
packed = start + packer.flush()
unpacker, parts = zlib.decompressobj(zdict=b"1 4 9 "), []
while not unpacker.eof:
    parts.append(unpacker.decompress(unpacker.unconsumed_tail if parts else packed + b"rest", 50000))
print(zlib.crc32(packed), start + twin.flush() == packed, b"".join(parts) == text, unpacker.unused_data)
try:
    zlib.decompress(b"not zlib")
except zlib.error as error:
    print(error)
"""
LZMA = """
import lzma
packer = lzma.LZMACompressor(preset=1)
packed = packer.compress(text[:999]) + packer.compress(text[999:]) + packer.flush()
unpacker = lzma.LZMADecompressor()
print(len(packed), unpacker.decompress(packed + b"rest", 10) + unpacker.decompress(b"") == text, unpacker.unused_data)
"""
ZSTD = """
from ctypes import *
zstd = CDLL("libzstd.so.1")
zstd.ZSTD_createCCtx.restype = zstd.ZSTD_createDCtx.restype = c_void_p
def pump(function, context, data, *end):
    source, room, parts, left = create_string_buffer(data), create_string_buffer(9000), [], 1
    reading = (c_ulong * 3)(addressof(source), len(data), 0)
    while left:
        writing = (c_ulong * 3)(addressof(room), len(room), 0)
        left = function(c_void_p(context), writing, reading, *end)
        assert left >= 0
        parts.append(room.raw[:writing[2]])
    return b"".join(parts)
packed = pump(zstd.ZSTD_compressStream2, zstd.ZSTD_createCCtx(), text, 2)
print(len(packed), pump(zstd.ZSTD_decompressStream, zstd.ZSTD_createDCtx(), packed) == text)
"""
FORGED_STREAM = """
from ctypes import *
zlib, stream = CDLL("libz.so.1"), (c_ulong * 14)()
zlib.deflateInit_(stream, 6, b"1", 112)
token = stream[7]
print(zlib.inflateEnd(stream), zlib.deflateEnd(stream), stream[7])
stream[7] = token
print(zlib.deflateEnd(stream))
"""
SCAN = """
import lmdb, sys
def anonymous_mib():
    lines = [line.split() for line in open("/proc/self/status")]
    return sum(int(words[1]) for words in lines if words[0] in ("RssAnon:", "RssShmem:")) >> 10
value = lambda number: b"%8d" % number * 500
env = lmdb.open(sys.argv[1], map_size=1 << 30, sync=False)
for start in range(0, 12000, 100):
    with env.begin(write=True) as txn:
        for number in range(start, start + 100):
            txn.put(b"%08d" % number, value(number))
before = anonymous_mib()
with env.begin(buffers=True) as txn:
    lent = [data for _, data in txn.cursor()]
    print(len(lent), all(data == value(number) for number, data in enumerate(lent)))
    print(anonymous_mib() - before < 16)
"""
NESTED = """
from ctypes import *
import sys
mdb, env, table = CDLL("liblmdb.so.0"), c_void_p(), c_uint()
def begin(parent=None):
    txn = c_void_p()
    assert mdb.mdb_txn_begin(env, parent, 0, byref(txn)) == 0
    return txn
mdb.mdb_env_create(byref(env))
mdb.mdb_env_open(env, b".", 0, 0o600)
key = create_string_buffer(b"k")
value = (c_ulong * 2)(1, addressof(key))
for end in mdb.mdb_txn_abort, mdb.mdb_txn_commit:
    parent = begin()
    mdb.mdb_dbi_open(parent, None, 0, byref(table))
    grandchild = begin(begin(parent))
    mdb.mdb_put(grandchild, table, value, value, 0)
    mdb.mdb_cursor_open(grandchild, table, byref(c_void_p()))
    end(parent)
    txn = begin()
    print(mdb.mdb_get(txn, table, value, (c_ulong * 2)()))
    mdb.mdb_txn_abort(txn)
"""
LENT_AGAIN = """
from ctypes import *
sqlite, db, rows = CDLL("libsqlite3.so.0"), c_void_p(), c_void_p()
sqlite.sqlite3_column_text.restype = c_char_p
sqlite.sqlite3_open(b":memory:", byref(db))
query = b"select column1, printf('%.3000000c', 'x') from (values ('a'), ('b'))"
sqlite.sqlite3_prepare_v2(db, query, -1, byref(rows), None)
for columns in (1, 1), (0, 1):
    sqlite.sqlite3_step(rows)
    print(*(len(sqlite.sqlite3_column_text(rows, column)) for column in columns))
"""


class Outputs(Case):
    def test_what_the_library_does_not_write_stays(self):
        self.assertEqual(self.assert_same(PYTHON, "-c", START + PARTS, protect=[SCRIBE]), [
            "1 3 b'########'", r"0 4 b'name\x00###'", "1 b'old' 5 b'older'", "1 b'seven' 5 b'older'",
            "7 b'old' 3 b'abc'", "0 None 0 None", "7",
        ])

    def test_narrow_length_that_it_does_not_write_stays(self):
        script = START + """
class Brief(Structure):
    _fields_ = [("bytes", c_char_p), ("length", c_ubyte)]
for old in 0, 1, 5:
    for size in -1, 0, 2, 1:
        brief = Brief(b"older", old)
        scribe.scribe_brief(byref(brief), size)
        print(brief.length, brief.bytes[:brief.length])
"""
        self.assertEqual(self.assert_same(PYTHON, "-c", script, protect=[SCRIBE])[-4:],
                         ["5 b'older'", "0 b''", "2 b'ab'", "1 b'a'"])

    def test_buffer_that_the_kernel_cannot_use(self):
        script = START + f"print(*[scribe.scribe_misuse(b'{directory()}/file', way) for way in range(7)])"
        self.assertEqual(self.assert_same(PYTHON, "-c", script, protect=[SCRIBE]), ["14 14 14 14 14 14 5"])

    def guarded(self):
        (WORK / "guarded.toml").write_text(SCRIBE.read_text().replace("stray-accesses", "hostile-caller"))
        return WORK / "guarded.toml"

    def test_hostile_caller_sees_nothing_of_a_callbacks_output(self):
        script = START + "print(scribe.scribe_ask(CFUNCTYPE(c_int, POINTER(c_int))(lambda it: print(it[0] == 7) or 0)))"
        self.assert_prints(protected(PYTHON, "-c", script, protect=[SCRIBE]), True, 7)
        self.assert_prints(protected(PYTHON, "-c", script, protect=[self.guarded()]), False, 7)

    def test_hostile_caller_cannot_move_the_librarys_pointer(self):
        script = START + "def move(cursor): cursor[0] += 8\n"
        script += "print(scribe.scribe_hand_over(CFUNCTYPE(None, POINTER(c_long))(move)))"
        self.assert_prints(protected(PYTHON, "-c", script, protect=[SCRIBE]), 8)
        result = protected(PYTHON, "-c", script, protect=[self.guarded()])
        self.assertIn("cannot move this pointer", result.stderr)
        self.assertNotIn("8", result.stdout)

    def test_variable_that_the_loader_allocates_for_a_thread(self):
        script = START + "print(scribe.scribe_count(), scribe.scribe_count())"
        self.assertEqual(self.assert_same(PYTHON, "-c", script, protect=[SCRIBE]), ["1 2"])

    def test_pointer_moves_along_its_buffer(self):
        lines = self.assert_same(PYTHON, "-c", START + CURSOR, 97, 98, protect=[SCRIBE])
        self.assertEqual(lines, ["[0, 0] 2 2 b'ab##'"])

    def test_pointer_into_the_library_is_refused(self):
        result = protected(PYTHON, "-c", START + CURSOR, -1, protect=[SCRIBE])
        self.assert_says(result, 0, "`cursor`: `next`: it now points outside the call's buffers")
        self.assert_prints(result, "[-2] 0 4 b'####'")


class Streams(Case):
    def test_zlib(self):
        whole, error = self.assert_same(PYTHON, "-c", TEXT + ZLIB, protect=["zlib"])
        self.assertEqual((whole.split()[1:], error[-22:]), (["True", "True", "b'rest'"], "incorrect header check"))

    def test_zlib_keeps_a_header_without_a_name(self):
        script = """if True:
            from ctypes import *
            zlib = CDLL("libz.so.1")
            stream, header, out = (c_long * 14)(), (c_int * 20)(0, 0, 0, 0, 0, 7), (c_char * 99)()
            zlib.deflateInit2_(stream, 6, 8, 31, 8, 0, b"1", 112)
            stream[3], stream[4] = addressof(out), 99
            print(zlib.deflateSetHeader(stream, header), zlib.deflate(stream, 4), out[9])"""
        self.assertEqual(self.assert_same(PYTHON, "-c", script, protect=["zlib"]), [r"0 1 b'\x07'"])

    def test_lzma(self):
        self.assertIn("True b'rest'", self.assert_same(PYTHON, "-c", TEXT + LZMA, protect=[WORK / "lzma.toml"])[0])

    def test_zstd(self):
        self.assertIn("True", self.assert_same(PYTHON, "-c", TEXT + ZSTD, protect=[WORK / "zstd.toml"])[0])

    def test_state_is_a_token_of_one_kind_that_ends(self):
        result = protected(PYTHON, "-c", FORGED_STREAM, protect=["zlib"])
        self.assert_prints(result, "-2 0 0", -2)
        for kind in "inflater", "deflater":
            self.assertIn(f"is not an open {kind}", result.stderr)


class Loans(Case):
    def test_value_that_was_lent_twice_before_its_handle_changed(self):
        self.assertEqual(self.assert_same(PYTHON, "-c", LENT_AGAIN, protect=["sqlite"]),
                         ["3000000 3000000", "1 3000000"])


class Lmdb(Case):
    def test_scan_takes_no_memory_that_cannot_be_reclaimed(self):
        # On a disk: a database on tmpfs would count as the process's own memory wherever the library lives there.
        data = directory(LIBRARY_USER, parent="/var/tmp")
        self.addCleanup(shutil.rmtree, data)
        result = protected(PYTHON, "-c", SCAN, data, protect=["lmdb"], options=["--data", data], as_root=True)
        self.assert_prints(result, "12000 True", True)

    def test_children_end_with_their_parent(self):
        not_found = -30798
        self.assert_prints(plain(PYTHON, "-c", NESTED, cwd=directory()), not_found, 0)
        self.assert_prints(protected(PYTHON, "-c", NESTED, protect=["lmdb"], cwd=directory()), not_found, 0)


class Undeclared(Case):
    def test_imports_that_the_manifest_lacks_are_named_before_the_program_starts(self):
        result = protected(CALLS, "undeclared", options=["--quiet"])
        self.assert_says(result, -signal.SIGABRT, f'"{CALLS}" imports what the manifest lacks')
        self.assertTrue(result.stderr.splitlines()[0].endswith("aborts if it calls that: vault_undeclared"))

    def test_module_that_is_loaded_later_is_checked_then(self):
        fewer = WORK / "fewer.toml"
        whole = (WORK / "share/louver/manifests/sqlite.toml").read_text()
        fewer.write_text(whole.replace("\nsqlite3_total_changes =", "\n#").replace('"sqlite3_total_changes"', "0"))
        result = protected(PYTHON, "-c", "import sqlite3", protect=[fewer], options=["--quiet"])
        self.assert_says(result, 0, "aborts if it calls that: sqlite3_total_changes\n")

    def test_launcher_says_what_no_import_shows(self):
        self.assert_says(protected("true"), 0, "; a call of any of the 5 functions that the manifest lacks aborts")
        self.assertNotIn("lacks", protected("true", protect=[SCRIBE]).stderr)

    def test_shipped_manifests_lack_nothing_that_python_imports(self):
        result = protected(PYTHON, "-c", "import sqlite3, lmdb", protect=["sqlite", "lmdb"], options=["--quiet"])
        self.assert_prints(result)
        self.assertNotIn("imports", result.stderr)
