/* The basic operations, and what a protected library costs a program. */
#define _GNU_SOURCE
#include <lmdb.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include "../../tests/lib/fixtures/cases.h"
#include "../../tests/lib/fixtures/vault.h"
#include "measure.h"

#define MANY repeats(100000)

static __attribute__((aligned(16))) char other_stack[1 << 16];

static int show(const char *name, long value) { return printf("%s=%ld\n", name, value) < 0; }

static void call(void) { vault_add(1, 2); }

CASE(call) { return measure(call, MANY, 1); }

static struct box *box;

static void call_with_handle(void) { vault_box_label(box); }

/* A handle goes in, and a short string comes back. */
CASE(message)
{
	box = vault_box_new("label");
	return measure(call_with_handle, MANY, 1);
}

/* What every gate does, with no isolation. */
static void call_on_other_stack(void)
{
	__asm__ volatile("mov %%rsp, %%rbx; mov %0, %%rsp; call *%1; mov %%rbx, %%rsp"
			 :
			 : "r"(other_stack + sizeof(other_stack)), "r"(call)
			 : "rax", "rbx", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11", "memory");
}

CASE(stack_switch) { return vault_add(0, 0) || measure(call_on_other_stack, MANY, 1); }

static void call_kernel(void) { getppid(); }

CASE(system_call) { return !vault_count() || measure(call_kernel, MANY, 1); }

static ucontext_t contexts[2];

static void switch_back(void)
{
	for (;;)
		swapcontext(&contexts[1], &contexts[0]);
}

static void switch_context(void) { swapcontext(&contexts[0], &contexts[1]); }

CASE(context_switch)
{
	getcontext(&contexts[1]);
	contexts[1].uc_stack = (stack_t){ .ss_sp = other_stack, .ss_size = sizeof(other_stack) };
	makecontext(&contexts[1], switch_back, 0);
	return measure(switch_context, MANY / 10, 2);
}

static sem_t *turns;

static void switch_process(void)
{
	sem_post(&turns[1]);
	sem_wait(&turns[0]);
}

/* On one processor, so that each is a real switch. */
CASE(semaphore)
{
	cpu_set_t here;
	pid_t other;
	int failed;

	CPU_ZERO(&here);
	CPU_SET(sched_getcpu(), &here);
	turns = mmap(NULL, 2 * sizeof(*turns), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (sched_setaffinity(0, sizeof(here), &here) || sem_init(&turns[0], 1, 0) || sem_init(&turns[1], 1, 0))
		return 1;
	other = fork();
	while (!other)
		sem_post(&turns[sem_wait(&turns[1])]);
	failed = other < 0 || measure(switch_process, MANY / 10, 2);
	return failed || kill(other, SIGKILL);
}

static int there[2], back[2];

static void relay(int from, int to)
{
	long word;

	if (read(from, &word, sizeof(word)) <= 0 || write(to, &word, sizeof(word)) <= 0)
		_exit(0);
}

static void through_pipes(void) { relay(back[0], there[1]); }

CASE(pipe)
{
	if (pipe(there) || pipe(back) || write(back[1], there, sizeof(long)) <= 0)
		exit(1);
	if (!fork())
		for (close(there[1]);;)
			relay(there[0], back[1]);
	return measure(through_pipes, MANY / 10, 1);
}

static char **command;

static void start(void)
{
	pid_t child;
	int status;

	if (posix_spawnp(&child, command[0], NULL, NULL, command, environ) || waitpid(child, &status, 0) < 0 || status)
		exit(1);
}

CASE(start)
{
	command = arguments;
	return measure(start, is_counted() ? 1 : 5, 1);
}

CASE(once) { return vault_add(1, 2) + (mdb_version(NULL, NULL, NULL) == NULL); }

/* Microseconds of processor time that the library takes in an idle second. */
CASE(idle)
{
	clockid_t clock;
	long before;

	if (clock_getcpuclockid(vault_pid(), &clock))
		exit(1);
	before = now(clock);
	sleep(1);
	return show("microseconds", (now(clock) - before) / 1000);
}

static int status_field(int pid, const char *name)
{
	char line[256];
	int value = 0;
	FILE *file;

	snprintf(line, sizeof(line), "/proc/%d/status", pid);
	file = fopen(line, "r");
	if (!file)
		exit(1);
	while (fgets(line, sizeof(line), file))
		if (!strncmp(line, name, strlen(name)))
			value = atoi(line + strlen(name));
	fclose(file);
	return value;
}

/* In the lab every file is on tmpfs, so its pages would pass for shared memory. */
static int kib_of(int pid)
{
	return status_field(pid, "RssAnon:") + status_field(pid, "VmPTE:") +
	       (is_counted() ? 0 : status_field(pid, "RssShmem:"));
}

/* With the library's processes. A page that two of them share counts twice. */
CASE(memory)
{
	int library = vault_pid(), own = kib_of(getpid());

	return show("kib", library == getpid() ? own : own + kib_of(library) + kib_of(status_field(library, "PPid:")));
}

static pthread_barrier_t all_have_called;

static void *call_and_wait(void *unused)
{
	vault_count();
	pthread_barrier_wait(&all_have_called);
	return unused;
}

CASE(threads)
{
	pthread_t threads[1000];
	const int count = sizeof(threads) / sizeof(*threads);

	pthread_barrier_init(&all_have_called, NULL, count);
	for (int i = 0; i < count; i++)
		if (pthread_create(&threads[i], NULL, call_and_wait, NULL))
			exit(1);
	for (int i = 0; i < count; i++)
		pthread_join(threads[i], NULL);
	return show("threads", vault_count() - 1);
}
