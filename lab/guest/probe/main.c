#include <err.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

#include "probe.h"

sigjmp_buf recovery;

static void recover(int signal, siginfo_t *info, void *context)
{
	siglongjmp(recovery, signal);
}

void catch(int signal, void (*handler)(int, siginfo_t *, void *))
{
	struct sigaction action = { .sa_sigaction = handler, .sa_flags = SA_SIGINFO };

	if (sigaction(signal, &action, NULL))
		err(2, "sigaction");
}

void recover_from(int signal)
{
	catch(signal, recover);
}

long null_syscall(void)
{
	long result;

	asm volatile("syscall" : "=a"(result) : "a"(SYS_getppid) : "rcx", "r11");
	return result;
}

static int do_nothing(long unused)
{
	return 0;
}

static const struct {
	const char *name;
	int (*run)(long count);
} commands[] = {
	{ "exposure", show_exposure },
	{ "vmfunc", try_vmfunc },
	{ "syscalls", make_syscalls },
	{ "faults", make_faults },
	{ "processes", make_processes },
	{ "instructions", count_instructions },
	{ "load", run_load },
	{ "progress", await_progress },
	{ "rounds", show_rounds },
	{ "crossings", cross_oddly },
	{ "vsyscall", use_vsyscall },
	{ "nothing", do_nothing },
};

int main(int argc, char **argv)
{
	for (size_t i = 0; argc > 1 && i < sizeof(commands) / sizeof(*commands); i++)
		if (!strcmp(argv[1], commands[i].name))
			return commands[i].run(argc > 2 ? atol(argv[2]) : 1);
	errx(2, "usage: probe COMMAND [COUNT]");
}
