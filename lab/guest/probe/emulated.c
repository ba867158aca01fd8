/*
 * Runs each instruction that Louver emulates or steps for a process, under each flag, breakpoint
 * and fault that bears on it. A debugger prints all that can be seen of each case, on a line.
 * The lines must be the same with protection and without.
 */
#define _GNU_SOURCE
#include <asm/ldt.h>
#include <err.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/io.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

#include "probe.h"

#ifdef __x86_64__

#define COUNT(array)	(sizeof(array) / sizeof(*(array)))

#define TRAP_FLAG	0x100
#define DIRECTION_FLAG	0x400
#define ALIGNMENT_CHECK	0x40000

/* QEMU ignores the first, KVM's own PIC has the second, and the process may not use the third. */
#define QEMU_PORT	0x80
#define KERNEL_PORT	0x4d0
#define REFUSED_PORT	0x90

#define USER_DATA	0x2b
#define LDT_SELECTOR	7
#define MAX_STOPS	8

/* DR7 for DR0, over one byte. */
#define ON_FETCH	0x00001
#define ON_WRITE	0x10001
#define ON_ACCESS	0x30001

/* At the same addresses in every run. The page after the data is absent. */
#define CODE		((uint8_t *)0x10000000)
#define DATA		(CODE + PAGE)
#define READ_ONLY	(CODE + 3 * PAGE)
#define OPERAND		(DATA + 64)

#define BYTES(text)	{ text, sizeof(text) - 1 }

enum uses { MEMORY = 1, PORT = 2, SELECTOR = 4 };

/* Memory is at RDI or RSI, the port in DX, and a selector in DX too. */
static const struct instruction {
	const char *name;
	struct {
		const char *bytes;
		size_t length;
	};
	enum uses uses;
} instructions[] = {
	{ "in-immediate", BYTES("\xe4\x80") },
	{ "out-immediate", BYTES("\xe6\x80") },
	{ "inb", BYTES("\xec"), PORT },
	{ "inw", BYTES("\x66\xed"), PORT },
	{ "outb", BYTES("\xee"), PORT },
	{ "outw", BYTES("\x66\xef"), PORT },
	{ "insb", BYTES("\x6c"), PORT | MEMORY },
	{ "outsb", BYTES("\x6e"), PORT | MEMORY },
	{ "rep-insw", BYTES("\xf3\x66\x6d"), PORT | MEMORY },
	{ "rep-outsw", BYTES("\xf3\x66\x6f"), PORT | MEMORY },
	{ "lock-out", BYTES("\xf0\xee"), PORT },
	{ "sgdt", BYTES("\x0f\x01\x07"), MEMORY },
	{ "sidt", BYTES("\x0f\x01\x0f"), MEMORY },
	{ "sldt-memory", BYTES("\x0f\x00\x07"), MEMORY },
	{ "str-memory", BYTES("\x0f\x00\x0f"), MEMORY },
	{ "sldt", BYTES("\x48\x0f\x00\xc0") },
	{ "str", BYTES("\x66\x0f\x00\xc8") },
	{ "smsw", BYTES("\x0f\x01\xe0") },
	{ "lgdt", BYTES("\x0f\x01\x17"), MEMORY },
	{ "lidt", BYTES("\x0f\x01\x1f"), MEMORY },
	{ "lldt", BYTES("\x0f\x00\xd2") },
	{ "ltr", BYTES("\x0f\x00\xda") },
	{ "mov-to-cr3", BYTES("\x0f\x22\xd8") },
	{ "lsl", BYTES("\x0f\x03\xc2"), SELECTOR },
	{ "lar", BYTES("\x0f\x02\xc2"), SELECTOR },
	{ "verw", BYTES("\x0f\x00\xea"), SELECTOR },
	{ "mov-to-es", BYTES("\x8e\xc2"), SELECTOR },
	/* MOV SS holds its debug traps back until after the next instruction. */
	{ "mov-ss-sidt", BYTES("\x8e\xd3\x0f\x01\x0f"), MEMORY },
	{ "mov-ss-out", BYTES("\x8e\xd3\xee"), PORT },
};

static const struct condition {
	const char *name;
	enum uses needs;
	unsigned long flags, breakpoint;
	uint8_t *operand;
	int dx;
} conditions[] = {
	{ "plain" },
	{ "stepped", .flags = TRAP_FLAG },
	{ "breakpoint", .breakpoint = ON_FETCH },
	{ "stepped-breakpoint", 0, TRAP_FLAG, ON_FETCH },
	{ "backwards", MEMORY, DIRECTION_FLAG },
	{ "write-watchpoint", MEMORY, .breakpoint = ON_WRITE },
	{ "access-watchpoint", MEMORY, .breakpoint = ON_ACCESS },
	{ "stepped-watchpoint", MEMORY, TRAP_FLAG, ON_ACCESS },
	{ "misaligned", MEMORY, ALIGNMENT_CHECK, .operand = OPERAND + 1 },
	{ "absent", MEMORY, .operand = DATA + PAGE },
	{ "partly-absent", MEMORY, .operand = DATA + PAGE - 3 },
	{ "stepped-absent", MEMORY, TRAP_FLAG, .operand = DATA + PAGE },
	{ "read-only", MEMORY, .operand = READ_ONLY },
	{ "not-canonical", MEMORY, .operand = (uint8_t *)(1UL << 62) },
	{ "kernel-address", MEMORY, .operand = (uint8_t *)0xffffffff81000000 },
	{ "kernel-port", PORT, .dx = KERNEL_PORT },
	{ "stepped-kernel-port", PORT, TRAP_FLAG, .dx = KERNEL_PORT },
	{ "refused-port", PORT, .dx = REFUSED_PORT },
	{ "stepped-refused-port", PORT, TRAP_FLAG, .dx = REFUSED_PORT },
	{ "half-refused-port", PORT, .dx = QEMU_PORT + 1 },
	{ "ldt", SELECTOR, .dx = LDT_SELECTOR },
	{ "past-the-gdt", SELECTOR, .dx = 0xff3 },
};

static pid_t child;

static long trace(enum __ptrace_request request, size_t address, const void *data)
{
	long result = ptrace(request, child, address, data);

	if (result == -1)
		err(2, "ptrace %d", request);
	return result;
}

static size_t debug_register(int number)
{
	return offsetof(struct user, u_debugreg[number]);
}

static int run_until_stopped(void)
{
	int status;

	trace(PTRACE_CONT, 0, NULL);
	if (waitpid(child, &status, 0) < 0 || !WIFSTOPPED(status))
		errx(2, "the process has ended");
	return WSTOPSIG(status);
}

static void start_child(void)
{
	struct user_desc segment = { .limit = 0xffff, .useable = 1 };

	if (mmap(CODE, 4 * PAGE, PROT_READ | PROT_WRITE | PROT_EXEC,
		 MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED | MAP_POPULATE, -1, 0) != CODE ||
	    munmap(DATA + PAGE, PAGE) || mprotect(READ_ONLY, PAGE, PROT_READ))
		err(2, "mmap");
	child = fork();
	if (!child) {
		if (ioperm(QEMU_PORT, 2, 1) || ioperm(KERNEL_PORT, 2, 1) ||
		    syscall(SYS_modify_ldt, 1, &segment, sizeof(segment)) || mlockall(MCL_CURRENT) ||
		    ptrace(PTRACE_TRACEME, 0, 0, 0))
			err(2, "the process's rights");
		/* No case may meet a page for the first time. */
		*(volatile uint8_t *)DATA = *(volatile uint8_t *)READ_ONLY + *(volatile uint8_t *)CODE;
		raise(SIGSTOP);
	}
	waitpid(child, NULL, 0);
}

/* Returns whether the process can go on from this stop. */
static int show_stop(int signal)
{
	struct user_regs_struct now;
	siginfo_t info;

	trace(PTRACE_GETREGS, 0, &now);
	trace(PTRACE_GETSIGINFO, 0, &info);
	printf(" [signal=%d,%d,%p rip=%lld flags=%llx rax=%llx rcx=%llx rsi=%llx rdi=%llx dr6=%lx]",
	       signal, info.si_code, info.si_addr, now.rip - (uintptr_t)CODE, now.eflags, now.rax, now.rcx,
	       now.rsi, now.rdi, trace(PTRACE_PEEKUSER, debug_register(6), NULL) & 0x400f);
	trace(PTRACE_POKEUSER, debug_register(6), NULL);
	return signal == SIGTRAP;
}

static void run_case(const struct instruction *instruction, const struct condition *condition)
{
	const uint8_t nop = 0x90, ud2[] = { 0x0f, 0x0b };
	uint8_t *operand = condition->operand ?: OPERAND;
	struct user_regs_struct start;
	uint32_t sum = 0;

	memset(CODE, nop, 16);
	memcpy(CODE + 1, instruction->bytes, instruction->length);
	memcpy(CODE + 2 + instruction->length, ud2, sizeof(ud2));
	/* The PIC's port keeps what is written to it, so every case writes it zeros. */
	memset(DATA, 0, PAGE);

	trace(PTRACE_GETREGS, 0, &start);
	start.rip = (uintptr_t)CODE;
	start.eflags = 0x202 | condition->flags;
	start.orig_rax = -1;
	start.rax = 0x123456789abc0000;
	start.rbx = USER_DATA;
	start.rcx = 3;
	start.rdx = condition->dx ?: instruction->uses & PORT ? QEMU_PORT : USER_DATA;
	start.rsi = start.rdi = (uintptr_t)operand;
	trace(PTRACE_SETREGS, 0, &start);
	trace(PTRACE_POKEUSER, debug_register(7), NULL);
	trace(PTRACE_POKEUSER, debug_register(0), condition->breakpoint == ON_FETCH ? CODE + 1 : OPERAND);
	trace(PTRACE_POKEUSER, debug_register(7), (void *)condition->breakpoint);

	printf("%s %s:", instruction->name, condition->name);
	for (int stops = 0; stops < MAX_STOPS && show_stop(run_until_stopped()); stops++)
		;
	for (int i = 0; i < PAGE; i++)
		sum = sum * 31 + DATA[i];
	printf(" memory=%x\n", sum);
}

static int bears_on(const struct condition *condition, const struct instruction *instruction)
{
	/* Stock KVM never gets past a breakpoint on INS or OUTS, so there is nothing to compare with. */
	if (instruction->uses == (PORT | MEMORY) && condition->breakpoint == ON_FETCH)
		return 0;
	return !(condition->needs & ~instruction->uses);
}

int show_emulated(long unused)
{
	start_child();
	for (size_t i = 0; i < COUNT(instructions); i++)
		for (size_t c = 0; c < COUNT(conditions); c++)
			if (bears_on(&conditions[c], &instructions[i]))
				run_case(&instructions[i], &conditions[c]);
	return kill(child, SIGKILL);
}

#endif
