"""A stand-in for resctrl, by the rules of the kernel's documentation: two caches of twelve ways.

It knows only the threads of the process that starts it, and of that one's descendants.

usage: resctrl.py DIRECTORY CLASSES
"""

import contextlib
import errno
import os
import pathlib
import stat
import sys

from fusepy import FUSE, FuseOSError, Operations

ALL, SHAREABLE, LEAST, CACHES = 0xfff, 0xc00, 2, (0, 1)
FILES = ("schemata", "mode", "tasks", "cpus_list")
TESTER, GONE = os.getppid(), (FileNotFoundError, ProcessLookupError)


def birth(thread):
    """It tells a thread from an earlier one with the same id."""
    return pathlib.Path(f"/proc/{thread}/task/{thread}/stat").read_text().rpartition(")")[2].split()[19]


def family(process):
    with contextlib.suppress(*GONE):
        for thread in os.listdir(f"/proc/{process}/task"):
            yield int(thread)
            with contextlib.suppress(*GONE):
                for child in pathlib.Path(f"/proc/{process}/task/{thread}/children").read_text().split():
                    yield from family(child)


class Resctrl(Operations):
    def __init__(self, classes):
        self.classes, self.status = classes, "ok"
        self.groups = {"": dict(masks=dict.fromkeys(CACHES, ALL), mode="shareable", cpus_list="")}
        self.members, self.info = {}, ["info", "info/L3"]

    def refuse(self, number, status):
        self.status = status
        raise FuseOSError(number)

    def group_of(self, thread):
        """A new thread is in the group of the one that made it, which is taken to be its process or its parent."""
        key = thread, birth(thread)
        if key not in self.members:
            status = pathlib.Path(f"/proc/{thread}/status").read_text()
            fields = dict(line.split(":\t", 1) for line in status.splitlines())
            maker = int(fields["Tgid"] if int(fields["Tgid"]) != thread else fields["PPid"])
            self.members[key] = self.group_of(maker) if maker and thread != TESTER else ""
        return self.members[key]

    def threads(self):
        """Those already known count too, since a list of children may skip one while another ends."""
        found = {}
        for thread in {*family(TESTER), *(thread for thread, _ in self.members)}:
            with contextlib.suppress(*GONE):
                found[thread] = self.group_of(thread)
        self.members = {key: name for key, name in self.members.items() if key[0] in found}
        return found

    def contents(self, path):
        name, _, file = path[1:].rpartition("/")
        info = dict(cbm_mask=f"{ALL:x}", min_cbm_bits=LEAST, shareable_bits=f"{SHAREABLE:x}", num_closids=self.classes)
        if name == "info/L3" and file in info:
            return lambda: info[file]
        if path == "/info/last_cmd_status":
            return lambda: self.status
        if name not in self.groups or file not in FILES:
            raise FuseOSError(errno.ENOENT)
        group = self.groups[name]
        return {
            "schemata": lambda: "    L3:" + ";".join(f"{id}={mask:03x}" for id, mask in group["masks"].items()),
            "tasks": lambda: "\n".join(str(thread) for thread, its in self.threads().items() if its == name),
        }.get(file, lambda: group[file])

    def getattr(self, path, fh=None):
        if path[1:] in (*self.groups, *self.info):
            return dict(st_mode=stat.S_IFDIR | 0o755, st_nlink=2)
        self.contents(path)
        return dict(st_mode=stat.S_IFREG | 0o644, st_nlink=1)

    def readdir(self, path, fh):
        return [".", "..", *FILES, *([*filter(None, self.groups), "info"] if path == "/" else [])]

    def read(self, path, size, offset, fh):
        if offset == 0:
            self.text = {**getattr(self, "text", {}), path: f"{self.contents(path)()}\n".encode()}
        return self.text[path][offset:offset + size]

    def truncate(self, path, length, fh=None):
        pass

    def used(self, cache, name, modes):
        others = [it["masks"][cache] for each, it in self.groups.items() if each != name and it["mode"] in modes]
        return sum(1 << way for way in range(12) if any(mask >> way & 1 for mask in others))

    def mkdir(self, path, mode):
        # So a test gives it a second level, where all groups overlap.
        if path == "/info/L2":
            return self.info.append(path[1:])
        if len(self.groups) == self.classes:
            self.refuse(errno.ENOSPC, "Out of CLOSIDs")
        masks = {cache: ALL & ~self.used(cache, None, ["exclusive"]) for cache in CACHES}
        self.groups[path[1:]], self.status = dict(masks=masks, mode="shareable", cpus_list=""), "ok"

    def rmdir(self, path):
        del self.groups[path[1:]]
        self.members = {key: "" if name == path[1:] else name for key, name in self.members.items()}

    def check(self, name, masks, mode):
        for cache, mask in masks.items():
            if mask & ~ALL or "0" in f"{mask:b}".rstrip("0") or mask.bit_count() < LEAST:
                self.refuse(errno.EINVAL, f"The mask {mask:x} is not a run of at least {LEAST} bits")
            if mask & self.used(cache, name, ["exclusive"]):
                self.refuse(errno.EINVAL, "Overlaps with exclusive group")
            shared = ALL if "info/L2" in self.info else self.used(cache, name, ["shareable"]) | SHAREABLE
            if mode == "exclusive" and mask & shared:
                self.refuse(errno.EINVAL, "Schemata overlaps")

    def write(self, path, data, offset, fh):
        (name, _, file), text = path[1:].rpartition("/"), data.decode().strip()
        group = self.groups[name]
        if file == "tasks":
            # Its earlier children stay where they are.
            self.threads()
            try:
                self.members[int(text), birth(int(text))] = name
            except GONE:
                self.refuse(errno.ESRCH, f"No task {text}")
        elif file == "schemata":
            if not data.endswith(b"\n"):
                self.refuse(errno.EINVAL, "No end of line")
            items = (it.split("=") for it in text.removeprefix("L3:").split(";"))
            masks = {int(id): int(mask, 16) for id, mask in items}
            self.check(name, masks, group["mode"])
            group["masks"] |= masks
        else:
            self.check(name, group["masks"], text if file == "mode" else group["mode"])
            group[file] = text
        self.status = "ok"
        return len(data)


if __name__ == "__main__":
    options = dict(foreground=True, nothreads=True, direct_io=True, entry_timeout=0, attr_timeout=0)
    FUSE(Resctrl(int(sys.argv[2])), sys.argv[1], **options)
