/* What a guest does so that the host's memory and pauses can be measured. */
#include <err.h>
#include <fcntl.h>
#include <inttypes.h>
#include <link.h>
#include <poll.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>
#include <x86intrin.h>

#include "bench.h"

#define PAGE		4096
#define HUGE_PAGE	(2 << 20)
#define SPARED		(24 << 20)
/* In ticks of the TSC. The guest's own interrupts are shorter. */
#define LEAST_PAUSE	100000

static void read_at(int file, void *data, size_t size, off_t offset)
{
	if (pread(file, data, size, offset) != (ssize_t)size)
		err(1, "/proc/kcore");
}

typedef ElfW(Ehdr) elf_header_t;
typedef ElfW(Phdr) elf_segment_t;

/* This reaches the kernel's own memory too. /proc/kcore has the kernel's word size, which is this program's. */
static void read_each_huge_page(void)
{
	int core = open("/proc/kcore", O_RDONLY);
	elf_header_t header;
	elf_segment_t segment;
	char byte;

	read_at(core, &header, sizeof(header), 0);
	for (int i = 0; i < header.e_phnum; i++) {
		read_at(core, &segment, sizeof(segment), header.e_phoff + i * sizeof(segment));
		if (segment.p_type != PT_LOAD || segment.p_paddr == -1)
			continue;
		for (size_t offset = 0; offset < segment.p_filesz; offset += HUGE_PAGE / 2)
			read_at(core, &byte, 1, segment.p_offset + offset);
	}
}

/* Has the host map nearly every page of the guest's memory, and some of each huge page. */
int touch_memory(void)
{
	struct sysinfo system;
	volatile char *memory;
	size_t size;

	if (sysinfo(&system) || system.freeram < 2 * SPARED)
		errx(1, "too little memory is free");
	size = system.freeram - system.freeram / 64 - SPARED;
	memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (memory == MAP_FAILED)
		err(1, "mmap");
	for (size_t offset = 0; offset < size; offset += PAGE)
		memory[offset] = 1;
	read_each_huge_page();
	return 0;
}

/* Standard output is the port to the host, which sends a byte to end this. */
int watch_for_pauses(void)
{
	struct pollfd port = { STDOUT_FILENO, POLLIN };
	uint64_t longest = 0, total = 0, first, last, began;
	char byte;

	puts("guest-status=0");
	fflush(stdout);
	began = nanoseconds();
	first = __rdtsc();
	last = first;
	while (!poll(&port, 1, 0)) {
		uint64_t gap = __rdtsc() - last;

		last += gap;
		longest = gap > longest ? gap : longest;
		total += gap > LEAST_PAUSE ? gap : 0;
	}
	if (read(port.fd, &byte, 1) != 1 || last == first)
		errx(1, "the host did not end the watch");
	printf("\"longest_pause\": %" PRIu64 ", \"all_pauses\": %" PRIu64 ", \"ticks_per_microsecond\": %" PRIu64 "\n",
	       longest, total, (last - first) * 1000 / (nanoseconds() - began));
	return 0;
}
