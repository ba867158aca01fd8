#include <err.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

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

/* A 32-bit C library enters by SYSENTER, through the vDSO. */
long null_syscall(void)
{
#ifdef __x86_64__
	long result;

	asm volatile("syscall" : "=a"(result) : "a"(SYS_getppid) : "rcx", "r11");
	return result;
#else
	return getppid();
#endif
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
	{ "int80", make_int80_calls },
	{ "faults", make_faults },
	{ "filter", use_filter },
	{ "processes", make_processes },
	{ "instructions", count_instructions },
	{ "ldt-switches", switch_ldts },
	{ "huge-pages", use_huge_pages },
	{ "mmio", read_device },
	{ "load", run_load },
	{ "progress", await_progress },
	{ "rounds", show_rounds },
#ifdef __x86_64__
	{ "crossings", cross_oddly },
	{ "emulated", show_emulated },
	{ "port", keep_using_port },
	{ "vsyscall", use_vsyscall },
#endif
	{ "nmis", set_nmi_rate },
	{ "nested", run_nested_vm },
	{ "nested-spec-ctrl", use_nested_spec_ctrl },
	{ "nothing", do_nothing },
};

int main(int argc, char **argv)
{
	for (size_t i = 0; argc > 1 && i < sizeof(commands) / sizeof(*commands); i++)
		if (!strcmp(argv[1], commands[i].name))
			return commands[i].run(argc > 2 ? atol(argv[2]) : 1);
	errx(2, "usage: probe COMMAND [COUNT]");
}
