/*
 * Makes the file calls that its input names, one a line, and answers each with its result or its error.
 * A line is the call's name, two paths and four numbers. The first number chooses a descriptor.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define SLOTS 8
#define IS(text) (!strcmp(name, text))

static int files[SLOTS] = { [0 ... SLOTS - 1] = -1 };
static char bytes[3 << 20], name[16], path[64], other[64];
static long slot, a, b, c;

/* A count of bytes that were read, with a digest of them. */
static long digest(const char *start, long count)
{
	unsigned int sum = 0;

	for (long i = 0; i < count; i++)
		sum = sum * 31 + start[i];
	return count < 0 ? count : count << 32 | sum;
}

/* Each write has bytes of its own. */
static char *filled(long count)
{
	static char next;

	return memset(bytes, 'a' + next++ % 26u, count);
}

static long summary(int failed, const struct stat *about)
{
	if (failed)
		return -1;
	return about->st_mode | (S_ISREG(about->st_mode) ? about->st_size << 24 | about->st_nlink << 16 : 0);
}

/* A directory's offsets are its file system's own affair, and mean nothing to a program. */
static long seek(int file, long distance, int whence)
{
	struct stat about;

	return !fstat(file, &about) && S_ISDIR(about.st_mode) ? 0 : lseek(file, distance, whence);
}

static long map(int file)
{
	long size = seek(file, 0, SEEK_END), sum;
	char *start = mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0);

	if (start == MAP_FAILED)
		return -1;
	sum = digest(start, size);
	return munmap(start, size) ?: sum;
}

/* A mapping that outlives its call, of a file's first page. */
static char *kept = MAP_FAILED;

static long keep_mapping(int file)
{
	kept = mmap(NULL, 1, PROT_READ, a, file, 0);
	return kept == MAP_FAILED ? -1 : 0;
}

static long rewrite_for_ever(void)
{
	for (int file; (file = open(path, O_WRONLY | O_TRUNC)) >= 0; close(file))
		if (write(file, filled(a), a) != a)
			break;
	return -1;
}

static long list(void)
{
	struct dirent **names;
	int count = scandir(path, &names, NULL, alphasort);
	char *end = bytes;

	for (int i = 0; i < count; i++)
		end = stpcpy(end, names[i]->d_name);
	return count < 0 ? -1 : digest(bytes, end - bytes);
}

/* `a` is the lock's type, and `b` and `c` its range. A test gives the type that stands in the way. */
static long lock(int file, int command)
{
	struct flock range = { .l_type = a, .l_start = b, .l_len = c };

	return fcntl(file, command, &range) ?: command == F_GETLK ? range.l_type != F_UNLCK : 0;
}

static long lock_in_child(int file)
{
	int status;

	if (!fork())
		_exit(lock(file, F_SETLK) ? errno : 0);
	if (wait(&status) > 0)
		errno = WEXITSTATUS(status);
	return errno ? -1 : 0;
}

static long replace(int file)
{
	if (file < 0)
		return -1;
	close(files[slot]);
	files[slot] = file;
	return 0;
}

static long call(int file)
{
	struct iovec halves[] = { { bytes, a / 2 }, { bytes + a / 2, a - a / 2 } };
	struct stat about;

	return IS("open") ? replace(open(path, a, 0600))
	     : IS("dup") ? replace(dup(files[a % SLOTS]))
	     : IS("close") ? (files[slot] = -1, close(file))
	     : IS("read") ? digest(bytes, read(file, bytes, a))
	     : IS("readv") ? digest(bytes, readv(file, halves, 2))
	     : IS("pread") ? digest(bytes, pread(file, bytes, a, b))
	     : IS("write") ? write(file, filled(a), a)
	     : IS("writev") ? (filled(a), writev(file, halves, 2))
	     : IS("pwrite") ? pwrite(file, filled(a), a, b)
	     : IS("seek") ? seek(file, a, b)
	     : IS("truncate") ? ftruncate(file, a)
	     : IS("allocate") ? fallocate(file, 0, b, a)
	     : IS("sync") ? fsync(file)
	     : IS("flags") ? fcntl(file, F_SETFL, a)
	     : IS("map") ? map(file)
	     : IS("keep_mapping") ? keep_mapping(file)
	     : IS("first_mapped") ? *kept
	     : IS("unmap") ? munmap(kept, 1)
	     : IS("rewrite") ? rewrite_for_ever()
	     : IS("fstat") ? summary(fstat(file, &about), &about)
	     : IS("fchmod") ? fchmod(file, a)
	     : IS("flock") ? flock(file, a)
	     : IS("lock") ? lock(file, F_SETLK)
	     : IS("await_lock") ? lock(file, F_SETLKW)
	     : IS("test_lock") ? lock(file, F_GETLK)
	     : IS("own_lock") ? lock(file, F_OFD_SETLK)
	     : IS("child_lock") ? lock_in_child(file)
	     : IS("stat") ? summary(stat(path, &about), &about)
	     : IS("list") ? list()
	     : IS("rename") ? rename(path, other)
	     : IS("link") ? link(path, other)
	     : IS("unlink") ? unlink(path)
	     : IS("mkdir") ? mkdir(path, 0700)
	     : IS("rmdir") ? rmdir(path)
	     : IS("lchown") ? lchown(path, -1, -1)
	     : IS("kill") ? raise(SIGKILL)
	     : (abort(), 0);
}

int main(void)
{
	setlinebuf(stdout);
	puts("ready");
	while (scanf("%15s %63s %63s %ld %ld %ld %ld", name, path, other, &slot, &a, &b, &c) == 7) {
		long result = call(files[slot %= SLOTS]);

		if (result < 0)
			puts(strerrorname_np(errno));
		else
			printf("%ld\n", result);
	}
	return 0;
}
