/* The rarer ways between user and kernel. Each must act as it does unprotected. */
#define _GNU_SOURCE
#include <asm/ldt.h>
#include <err.h>
#include <sys/io.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include "probe.h"

#ifdef __x86_64__

#define LDT_SELECTOR 7
#define UNUSED_PORT 0x80

#define expect_signal(expected, code) do {			\
	int got = sigsetjmp(recovery, 1);			\
								\
	if (!got)						\
		asm volatile(code : : : "rax", "rcx", "rdx", "memory");	\
	if (got != (expected))					\
		errx(1, "'%s' gave signal %d", code, got);	\
} while (0)

static void raise_exceptions(void)
{
	recover_from(SIGTRAP);
	recover_from(SIGFPE);
	recover_from(SIGILL);
	recover_from(SIGSEGV);
	expect_signal(SIGTRAP, "int3");
	expect_signal(SIGFPE, "xor %%ecx, %%ecx; div %%ecx");
	expect_signal(SIGILL, "ud2");
	expect_signal(SIGSEGV, "hlt");
	expect_signal(SIGSEGV, "int $0x21");
	expect_signal(SIGSEGV, "int $14");
	expect_signal(SIGSEGV, "movb $0, 0");
}

static void use_io_bitmap(void)
{
	if (ioperm(UNUSED_PORT, 1, 1))
		err(2, "ioperm");
	expect_signal(0, "outb %%al, $0x80");
	expect_signal(SIGSEGV, "outb %%al, $0x81");
	ioperm(UNUSED_PORT, 1, 0);
}

/* Runs until killed, so that an OUT is the first thing that it does under new views. */
int keep_using_port(long unused)
{
	if (ioperm(UNUSED_PORT, 1, 1))
		err(2, "ioperm");
	for (;;)
		outb(0, UNUSED_PORT);
}

/* A 16-bit stack segment from the LDT sends the return through espfix. */
static void use_ldt(void)
{
	struct user_desc segment = { .limit = 0xffff, .useable = 1 };
	uint32_t limit = 0;

	if (syscall(SYS_modify_ldt, 1, &segment, sizeof(segment)))
		err(2, "modify_ldt");
	asm volatile("lsl %1, %0" : "+r"(limit) : "r"(LDT_SELECTOR));
	if (limit != segment.limit)
		errx(1, "the LDT is not the process's own");
	expect_signal(SIGTRAP, "mov $7, %%eax; mov %%eax, %%ss; nop; int3");
}

static void return_to_bad_segment(int signal, siginfo_t *info, void *context)
{
	((ucontext_t *)context)->uc_mcontext.gregs[REG_CSGSFS] ^= 0xf00;
}

/* Linux recognises a faulting IRET by its address, and oopses at any other. */
static void fault_in_iret(void)
{
	catch(SIGTRAP, return_to_bad_segment);
	expect_signal(SIGSEGV, "int3");
}

static sig_atomic_t steps;

static void count_step(int signal, siginfo_t *info, void *context)
{
	steps++;
}

static void step_over_syscall(void)
{
	long number = SYS_getppid;

	steps = 0;
	catch(SIGTRAP, count_step);
	asm volatile("sub $128, %%rsp; pushf; pushf; orl $0x100, (%%rsp); popf\n"
		     "nop; syscall; nop; popf; add $128, %%rsp"
		     : "+a"(number) : : "rcx", "r11", "memory");
	/* SYSCALL clears the trap flag, so only the other three trap. */
	if (steps != 3)
		errx(1, "%d single steps, not 3", steps);
}

/* A page of the kernel's half that user mode may read, with vsyscall=emulate. */
int use_vsyscall(long unused)
{
	const uint64_t time_entry = 0xffffffffff600400;

	if (*(volatile uint8_t *)time_entry != 0x48 || ((long (*)(long *))time_entry)(NULL) <= 0)
		errx(1, "the vsyscall page is wrong");
	return 0;
}

int cross_oddly(long rounds)
{
	while (rounds--) {
		raise_exceptions();
		make_int80_calls(1);
		use_io_bitmap();
		use_ldt();
		fault_in_iret();
		step_over_syscall();
	}
	return 0;
}

#endif
