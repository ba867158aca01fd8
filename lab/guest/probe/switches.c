/* Two processes that take turns, of which one has an LDT, as under Wine. Both must be on one vCPU. */
#include <asm/ldt.h>
#include <err.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "probe.h"

#define LDT_SELECTOR	7
#define SEGMENT_LIMIT	0x1234

static void make_ldt(void)
{
	struct user_desc segment = { .limit = SEGMENT_LIMIT, .seg_32bit = 1 };

	if (syscall(SYS_modify_ldt, 1, &segment, sizeof(segment)))
		err(2, "modify_ldt");
}

/* The processor reads the LDT for this, in user mode. Zero if there is none. */
static unsigned int segment_limit(void)
{
	unsigned int limit = 0;

	asm volatile("lsl %1, %0" : "+r"(limit) : "r"(LDT_SELECTOR) : "cc");
	return limit;
}

static void echo_with_ldt(int from, int to)
{
	char byte;

	make_ldt();
	while (read(from, &byte, 1) == 1)
		if (segment_limit() != SEGMENT_LIMIT || write(to, &byte, 1) != 1)
			_exit(1);
	_exit(0);
}

/* Prints the instructions of guest and host together for one switch, from the cheapest batch. */
int switch_ldts(long batches)
{
	const int round_trips = 20;
	int there[2], back[2], status;
	uint64_t least = -1;
	char byte = 0;

	if (pipe(there) || pipe(back))
		err(2, "pipe");
	if (!fork()) {
		close(there[1]);
		echo_with_ldt(there[0], back[1]);
	}
	close(back[1]);
	while (batches--) {
		uint64_t start = all_instructions(), spent;

		for (int i = 0; i < round_trips; i++)
			if (write(there[1], &byte, 1) != 1 || read(back[0], &byte, 1) != 1 || segment_limit())
				errx(1, "a process had the wrong LDT");
		spent = all_instructions() - start;
		if (spent < least)
			least = spent;
	}
	close(there[1]);
	if (wait(&status) < 0 || status)
		errx(1, "the child failed");
	printf("switch=%ld\n", (long)(least / (2 * round_trips)));
	return 0;
}
