/* Memory that is not a process's usual kind: huge pages, and a device's registers. */
#define _LARGEFILE64_SOURCE
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "probe.h"

#define HUGE_PAGE	(4 << 20)
/* KVM serves it without QEMU. The guest needs iomem=relaxed. */
#define IOAPIC		0xfec00000

static char *map_fresh(size_t size)
{
	char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (memory == MAP_FAILED)
		err(2, "mmap");
	return memory;
}

/* MADV_FREE clears a page's accessed and dirty flags, and the processor must set them again. */
int use_huge_pages(long count)
{
	char *page = (char *)(((uintptr_t)map_fresh(2 * HUGE_PAGE) + HUGE_PAGE - 1) & -HUGE_PAGE);

	for (; count; count--) {
		memset(page, count, HUGE_PAGE);
		if (((volatile char *)page)[HUGE_PAGE - 1] != count)
			errx(1, "a huge page has lost a write");
		if (madvise(page, HUGE_PAGE, MADV_FREE))
			err(2, "madvise");
	}
	return 0;
}

/* Prints the instructions of guest and host together for one read, from the cheapest batch. */
int read_device(long batches)
{
	const int reads = 20;
	volatile uint32_t *selector = mmap64(NULL, PAGE, PROT_READ, MAP_SHARED, open("/dev/mem", O_RDONLY), IOAPIC);
	uint64_t least = -1;

	if (selector == MAP_FAILED)
		err(2, "/dev/mem");
	while (batches--) {
		uint64_t start = all_instructions(), spent;

		for (int i = 0; i < reads; i++)
			if (*selector > 0xff)
				errx(1, "the device has not answered");
		spent = all_instructions() - start;
		least = spent < least ? spent : least;
	}
	printf("read=%ld\n", (long)(least / reads));
	return 0;
}
