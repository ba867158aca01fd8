/* Small programs for the tests of ghosts. Each case prints its result last. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <sys/auxv.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>
#include <x86intrin.h>

#include "../../lab/guest/probe/counts.h"
#include "../lib/fixtures/cases.h"
#include "../lib/fixtures/blocked.h"

#define PAGE 4096L
#define RW (PROT_READ | PROT_WRITE)
#define SHOW(value) printf("%s: %ld\n", #value, (long)(value))
/* Fixed, so that an observer knows where to look. */
#define TABLE ((char *)0x600000000000)

static char *new_memory(void *place, long size)
{
	char *memory = mmap(place, size, RW, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (memory == MAP_FAILED)
		exit(9);
	return memory;
}

static int read_file(const char *path, void *bytes, int most)
{
	int file = open(path, O_RDONLY), count = read(file, bytes, most);

	close(file);
	return count;
}

/* Returns the first byte of the next line, or 0 at the end. */
static char await_line(void)
{
	char line[64] = "";

	return fgets(line, sizeof(line), stdin) ? *line : 0;
}

static char take_turn(void)
{
	puts("ready");
	return await_line();
}

/* Makes a secret, keeps it in a file, and leaves it wherever careless marshalling would pick it up. */
CASE(canary)
{
	uint64_t *canary = (uint64_t *)new_memory(NULL, PAGE);
	struct sockaddr_in address = { AF_INET, htons(atoi(arguments[1])), { htonl(INADDR_LOOPBACK) }, {} };
	int file = open(arguments[0], O_WRONLY | O_CREAT, 0600), peer = socket(AF_INET, SOCK_STREAM, 0);
	char path[64] = "plain";

	if (getrandom(canary, 16, 0) != 16)
		return -1;
	/* A small number is spelt in so few bytes that they turn up by chance. */
	canary[0] |= 1u << 31;
	canary[1] |= 1u << 31;
	if (write(file, canary, 16) != 16 || fsync(file))
		return -1;
	memcpy(path + 8, canary, 16);
	memcpy(address.sin_zero, canary, 8);
	close(syscall(SYS_openat, AT_FDCWD, path, O_RDONLY, canary[0], canary[0], canary[1]));
	utimensat(AT_FDCWD, path, (struct timespec[]){ { canary[0], UTIME_OMIT }, { canary[1], UTIME_NOW } }, 0);
	if (connect(peer, &address, sizeof(address)) || write(peer, path, 5) != 5)
		return -1;
	if (arguments[2] && (write(file = creat(arguments[2], 0600), canary, 16) != 16 || close(file)))
		return -1;
	return !!take_turn();
}

/* Touches one page for each digit of a secret, and keeps the digit in a register over each call. */
CASE(look_up)
{
	volatile char *table = new_memory(TABLE, 16 * PAGE);
	char secret[64], line[2];
	int count = read_file(arguments[0], secret, sizeof(secret));

	for (int i = 0; i <= count; i++) {
		long digit = i ? secret[i - 1] & 15 : 0;

		if (i)
			table[digit * PAGE]++;
		if (syscall(SYS_write, 1, "ready\n", 6, digit) != 6 || syscall(SYS_read, 0, line, 2, digit) <= 0)
			return -1;
	}
	return 0;
}

CASE(random)
{
	uint64_t words[2];

	if (getrandom(words, 8, 0) != 8 || read_file("/dev/urandom", words + 1, 8) != 8)
		return -1;
	printf("%lx %lx %lx\n", words[0], words[1], *(uint64_t *)getauxval(AT_RANDOM));
	return 0;
}

CASE(read_16)
{
	char bytes[16];

	return pread(open(arguments[0], O_RDONLY), bytes, sizeof(bytes), 0);
}

CASE(open_twice) { return open(arguments[0], O_RDONLY) == open(arguments[0], O_RDONLY); }
CASE(can_read) { return open(arguments[0], O_RDONLY) >= 0; }
CASE(can_write) { return open(arguments[0], O_WRONLY | O_CREAT, 0600) >= 0; }
CASE(can_signal) { return !kill(atoi(arguments[0]), 0); }
CASE(can_trace_parent) { return !ptrace(PTRACE_SEIZE, getppid(), 0, 0); }
CASE(can_unshare) { return !unshare(CLONE_NEWUSER); }
CASE(can_make_netlink) { return socket(AF_NETLINK, SOCK_RAW, 0) >= 0; }
CASE(can_make_tcp) { return socket(AF_INET, SOCK_STREAM, 0) >= 0; }
CASE(can_make_link) { return !symlink("/", arguments[0]); }
CASE(can_make_code) { return !mprotect(new_memory(NULL, PAGE), PAGE, PROT_EXEC); }
CASE(can_map_new_code) { return mmap(NULL, PAGE, PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED; }
CASE(can_map_code) { return mmap(NULL, PAGE, PROT_EXEC, MAP_PRIVATE, open(arguments[0], O_RDONLY), 0) != MAP_FAILED; }
CASE(can_share) { return mmap(NULL, PAGE, RW, MAP_SHARED, open(arguments[0], O_RDWR), 0) != MAP_FAILED; }
CASE(can_merge) { return !madvise(new_memory(NULL, PAGE), PAGE, MADV_MERGEABLE); }
CASE(has_variable) { return !!getenv(arguments[0]); }
CASE(execute) { return execl(arguments[0], "toy", "has_variable", "PATH", NULL) >= 0; }

CASE(can_reach_abstract)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };

	strncpy(address.sun_path + 1, arguments[0], 64);
	return !connect(socket(AF_UNIX, SOCK_STREAM, 0), &address, 3 + strlen(arguments[0]));
}

CASE(descriptors)
{
	int count = 0;

	for (int number = 0; number < 512; number++)
		count += fcntl(number, F_GETFD) >= 0;
	return count;
}

CASE(files)
{
	struct stat about = {};
	struct dirent **names;
	char bytes[16] = "";
	int file;

	umask(027);
	SHOW(mkdir("d", 0777) || chdir("d"));
	file = open("a", O_RDWR | O_CREAT | O_EXCL, 0666);
	SHOW(pwrite(file, "world", 5, 6) + write(file, "hello ", 6));
	SHOW(fstat(file, &about) ? -1 : about.st_size);
	SHOW(close(dup(file)) || ftruncate(file, 10) || futimens(file, (struct timespec[]){ { 1, 2 }, { 3, 4 } }) || close(file));
	SHOW(stat("../d/./a", &about) ? -1 : about.st_mtim.tv_nsec << 16 | about.st_mode);
	SHOW(open("a", O_WRONLY | O_CREAT | O_EXCL, 0666) < 0 ? errno : 0);
	SHOW((file = open("a", O_WRONLY | O_APPEND)) < 0 || write(file, "d", 1) != 1 || close(file));
	SHOW((file = open("a", O_WRONLY)) < 0 || write(file, "J", 1) != 1 || close(file));
	SHOW(link("a", "b") || rename("b", "c") || chmod("c", 0604) || access("c", R_OK));
	SHOW(read_file("c", bytes, 15));
	puts(bytes);
	SHOW(*(char *)mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, openat(open("..", O_RDONLY), "d/c", O_RDONLY), 0));
	for (int count = scandir(".", &names, NULL, alphasort); count > 0; count--)
		printf("%s %d\n", names[count - 1]->d_name, names[count - 1]->d_type);
	SHOW(rmdir("../d") ? errno : 0);
	SHOW(!unlink("a") && unlink("a") ? errno : 0);
	/* It is never closed. */
	return write(creat("last", 0600), "words", 5);
}

static void *add_one(void *number) { return (char *)number + 1; }

CASE(family)
{
	int ends[2], status = 0;
	pthread_t thread;
	void *result;

	pthread_create(&thread, NULL, add_one, (void *)41);
	SHOW(pthread_join(thread, &result) || pipe(ends) ? -1 : (long)result);
	if (!fork()) {
		dup2(ends[1], 1);
		_exit(execl(arguments[0], "toy", "has_variable", "PATH", NULL));
	}
	SHOW(wait(&status) > 0 && read(ends[0], &status, 1) ? status : -1);
	if (!fork())
		abort();
	return wait(&status) > 0 ? WTERMSIG(status) : -1;
}

static volatile int after_syscall = -1;

static void note_place(__attribute__((unused)) int signal, __attribute__((unused)) siginfo_t *about, void *context)
{
	after_syscall = *(uint16_t *)(((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP] - 2) == 0x050f;
}

/* Whether a handler starts at a system call, in a program that seldom makes one. */
CASE(interrupted_at_call)
{
	sigaction(SIGUSR1, &(struct sigaction){ .sa_sigaction = note_place, .sa_flags = SA_SIGINFO }, NULL);
	puts("ready");
	while (after_syscall < 0) {
		for (volatile long i = 0; i < 100000000; i++)
			;
		getppid();
	}
	return after_syscall;
}

CASE(spin)
{
	volatile int goes_on = puts("ready");

	while (goes_on)
		;
	return 0;
}

CASE(poll_input) { return poll(&(struct pollfd){ 0, POLLIN, 0 }, 1, 60000) == 1 ? await_line() : 0; }
/* In a call that any stop would interrupt, and with a mapping that reaches past its file. */
CASE(wait_calmly)
{
	struct epoll_event event = { .events = EPOLLIN };
	int waiter = epoll_create1(0);

	if (mmap(NULL, 16 * PAGE, RW, MAP_PRIVATE, open(arguments[0], O_RDONLY), 0) == MAP_FAILED)
		return -1;
	epoll_ctl(waiter, EPOLL_CTL_ADD, 0, &event);
	puts("ready");
	return epoll_wait(waiter, &event, 1, -1);
}

/* It has no effect, but wakes a thread that is traced. */
static void disturb(pthread_t victim) { pthread_kill(victim, SIGWINCH); }

CASE(blocked_calls) { return check_blocked_calls(); }
CASE(can_reserve) { return mmap(NULL, 64L << 30, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED; }
CASE(one_byte) { return read(0, &(char){ 0 }, 1); }

CASE(byte_between_turns)
{
	sigset_t turn;
	int count;

	sigemptyset(&turn);
	sigaddset(&turn, SIGUSR1);
	sigprocmask(SIG_BLOCK, &turn, NULL);
	count = read(0, &(char){ 0 }, 1);
	puts("ready");
	return sigwaitinfo(&turn, NULL) < 0 ? -1 : count;
}

static long faults(void)
{
	struct rusage usage;

	getrusage(RUSAGE_THREAD, &usage);
	return usage.ru_minflt + usage.ru_majflt;
}

static void touch(const char *what, volatile char *start, long size)
{
	long before = faults();

	for (long offset = 0; offset < size; offset += PAGE)
		start[offset] = 1;
	printf("%s %ld\n", what, faults() - before);
}

CASE(faults)
{
	static char data[64 * PAGE];
	char stack[64 * PAGE], *memory = new_memory(NULL, 64 * PAGE);
	char *reserved = mmap(NULL, 64 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	touch("data", data, sizeof(data));
	touch("stack", stack, sizeof(stack));
	touch("mmap", memory, 64 * PAGE);
	touch("brk", sbrk(64 * PAGE), 64 * PAGE);
	mprotect(reserved, 64 * PAGE, RW);
	touch("mprotect", reserved, 64 * PAGE);
	madvise(reserved, 64 * PAGE, MADV_DONTNEED);
	touch("madvise", reserved, 64 * PAGE);
	touch("mremap", mremap(reserved, 64 * PAGE, 128 * PAGE, MREMAP_MAYMOVE), 128 * PAGE);
	if (!fork())
		_exit((touch("child", memory, 64 * PAGE), 0));
	wait(NULL);
	touch("parent", memory, 64 * PAGE);
	return 0;
}

static void *keep_sleeping(void *count)
{
	while (!usleep(1000))
		++*(volatile long *)count;
	exit(8);
}

/* Holds so many KiB, of which it writes the first half, and checks them at each line. */
CASE(hold)
{
	long words = atol(arguments[0]) * 1024 / 8, naps = 0;
	volatile long *memory = (long *)new_memory(TABLE, words * 8);
	pthread_t thread;

	if (arguments[1])
		pthread_create(&thread, NULL, keep_sleeping, &naps);
	for (long i = 0; i < words / 2; i++)
		memory[i] = i ^ 0x5ec2e75ec2e70000;
	while (take_turn())
		for (long i = 0; i < words / 2; i++)
			if (memory[i] != (i ^ 0x5ec2e75ec2e70000))
				_exit(7);
	return 0;
}

/* What a guest can learn of its quota. At each line it asks for one more chunk, and says how many it has. */
CASE(measure_quota)
{
	int chunks = 0;

	for (char order = take_turn(); order; order = await_line()) {
		if (mmap(NULL, 64 * PAGE, RW, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == MAP_FAILED)
			puts(strerrorname_np(errno));
		else
			printf("%d\n", ++chunks);
	}
	return 0;
}

/* A parent that answers, and a child that spins. */
CASE(pair)
{
	static volatile unsigned spins;

	if (!fork()) {
		for (puts("ready");;)
			spins++;
	}
	while (await_line())
		puts("ready");
	return 0;
}

/* So many KiB at the table: its own, or a file's. */
static volatile char *new_table(char **arguments)
{
	long size = atol(arguments[0]) << 10;

	if (!arguments[1])
		return memset(new_memory(TABLE, size), 1, size);
	return mmap(TABLE, size, PROT_READ, MAP_PRIVATE | MAP_POPULATE, open(arguments[1], O_RDONLY), 0);
}

/* Returns how many of its reads miss the lab's model of the cache. */
static long walk(volatile char *table, long size)
{
	uint64_t before, after;
	long misses = 0;

	for (int mode = 0; mode < MODES; mode++)
		misses -= (read_count(CACHE_MISSES, mode, &before), before);
	for (long offset = 0; offset < size; offset += 64)
		(void)table[offset];
	for (int mode = 0; mode < MODES; mode++)
		misses += (read_count(CACHE_MISSES, mode, &after), after);
	return misses;
}

/* At each line: w walks the table and prints its hits, and f flushes it. Anything else leaves it alone. */
CASE(use_cache)
{
	volatile char *table = new_table(arguments);
	long size = atol(arguments[0]) << 10;

	for (char order = take_turn(); order; order = await_line()) {
		for (long offset = 0; order == 'f' && offset < size; offset += 64)
			_mm_clflush((char *)table + offset);
		printf("%ld\n", order == 'w' ? size / 64 - walk(table, size) : 0);
	}
	return 0;
}

/* How many of the other files are found, whole, in the first. */
CASE(find)
{
	int file = open(arguments[0], O_RDONLY), found = 0;
	long size = lseek(file, 0, SEEK_END);
	char *bytes = mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0), wanted[256];

	for (char **path = arguments + 1; *path; path++) {
		int count = read_file(*path, wanted, sizeof(wanted));

		if (bytes == MAP_FAILED || count < 16)
			return -1;
		found += !!memmem(bytes, size, wanted, count);
	}
	return found;
}
