/* What each kind of crossing costs, in the guest's instructions. No other vCPU may be busy. */
#include <err.h>
#include <errno.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/personality.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "counts.h"
#include "probe.h"

static char *page;

static void call(void)
{
	null_syscall();
}

static void interrupt(void)
{
	int80_getpid();
}

/* A read, so that the kernel allocates nothing. */
static void fault_and_call(void)
{
	asm volatile("testb $0, (%0)" : : "r"(page));
	if (madvise(page, PAGE, MADV_DONTNEED))
		err(2, "madvise");
}

/* This stores one word. A longer copy would fault twice. */
static void call_and_fault_in_kernel(void)
{
	if (syscall(SYS_time, PAGE) != -1 || errno != EFAULT)
		errx(2, "the kernel did not fault");
}

static uint64_t instructions(void)
{
	uint64_t kernel, user;

	if (!read_count(INSTRUCTIONS, GUEST_KERNEL, &kernel) || !read_count(INSTRUCTIONS, GUEST_USER, &user))
		errx(2, "there is no tracer");
	return kernel + user;
}

/* Of the guest and the host together. */
uint64_t all_instructions(void)
{
	uint64_t sum = 0, count;

	for (enum mode mode = 0; mode < MODES; mode++) {
		if (!read_count(INSTRUCTIONS, mode, &count))
			errx(2, "there is no tracer");
		sum += count;
	}
	return sum;
}

/* The cheapest batch is one that no interrupt disturbed. */
static long cost_of(void (*cross)(void))
{
	const int batch = 100;
	uint64_t least = -1;

	for (int round = 0; round < 20; round++) {
		uint64_t start = instructions(), spent;

		for (int i = 0; i < batch; i++)
			cross();
		spent = instructions() - start;
		if (spent < least)
			least = spent;
	}
	return (least + batch / 2) / batch;
}

/*
 * Callers compare the counts of two runs. A fault looks its address up in the tree of the process's mappings, and about
 * one random layout in 40 makes that 185 instructions cheaper. So this starts the probe again, with a fixed layout.
 */
static void fix_layout(void)
{
	int before = personality(ADDR_NO_RANDOMIZE);

	if (before < 0)
		err(2, "personality");
	if (before & ADDR_NO_RANDOMIZE)
		return;
	execl("/proc/self/exe", "probe", "instructions", NULL);
	err(2, "exec");
}

/* A null system call is taken off each fault, which so loses what a call gains. */
int count_instructions(long unused)
{
	long syscall_cost;

	fix_layout();
	syscall_cost = cost_of(call);
	page = mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (page == MAP_FAILED)
		err(2, "mmap");
	printf("syscall=%ld", syscall_cost);
	printf(" interrupt=%ld", cost_of(interrupt));
	printf(" user_fault=%ld", cost_of(fault_and_call) - syscall_cost);
	printf(" kernel_fault=%ld\n", cost_of(call_and_fault_in_kernel) - syscall_cost);
	return 0;
}
