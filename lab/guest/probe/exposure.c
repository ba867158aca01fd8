/*
 * Asks the guest's own page-fault tracepoint whether kernel addresses are
 * present in user mode. It records the processor's error code: 0x5 for a
 * present page, 0x4 for an absent one. Every read here faults; none yields data.
 */
#include <err.h>
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "probe.h"

#define TRACING "/sys/kernel/tracing/"
#define EVENT TRACING "events/exceptions/page_fault_user/"
#ifdef __x86_64__
#define KERNEL_IMAGE 0xffffffff80000000UL
#define KERNEL_FAULTS "address >= 0xff00000000000000"
#else
#define KERNEL_IMAGE 0xc0000000UL
#define KERNEL_FAULTS "address >= 0xc0000000"
#endif

typedef ElfW(Ehdr) elf_header;
typedef ElfW(Phdr) elf_segment;

struct places {
	uintptr_t text, data, direct_map;
};

static FILE *must_open(const char *path, const char *mode)
{
	FILE *file = fopen(path, mode);

	if (!file)
		err(2, "%s", path);
	return file;
}

static void set(const char *path, const char *value)
{
	FILE *file = must_open(path, "w");

	if (fputs(value, file) < 0 || fclose(file))
		err(2, "%s", path);
}

static uintptr_t physical_start(const char *name)
{
	FILE *file = must_open("/proc/iomem", "r");
	char line[128];

	while (fgets(line, sizeof(line), file)) {
		if (strstr(line, name)) {
			fclose(file);
			return strtoul(line, NULL, 16);
		}
	}
	errx(2, "no '%s' in /proc/iomem", name);
}

/* The headers of /proc/kcore give the addresses, whatever KASLR did. */
static struct places find_places(void)
{
	uintptr_t text = physical_start("Kernel code"), data = physical_start("Kernel data");
	FILE *core = must_open("/proc/kcore", "r");
	struct places places = {};
	elf_header header;
	elf_segment segment;

	if (fread(&header, sizeof(header), 1, core) != 1)
		err(2, "/proc/kcore");
	for (int i = 0; i < header.e_phnum && fread(&segment, sizeof(segment), 1, core); i++) {
		uintptr_t offset = segment.p_vaddr - segment.p_paddr;

		if (segment.p_type != PT_LOAD || segment.p_paddr > data ||
		    data - segment.p_paddr >= segment.p_memsz)
			continue;
		if (segment.p_vaddr >= KERNEL_IMAGE) {
			places.text = text + offset;
			places.data = data + offset;
		} else {
			places.direct_map = data + offset;
		}
	}
	fclose(core);
	/* A 32-bit kernel's image is part of its direct map. */
	if (sizeof(long) == 4)
		places.direct_map = places.data + 64 * PAGE;
	if (!places.text || !places.direct_map)
		errx(2, "cannot find the kernel in /proc/kcore");
	return places;
}

static void start_tracing(void)
{
	set(TRACING "trace", "");
	set(EVENT "filter", KERNEL_FAULTS);
	set(EVENT "enable", "1");
}

/* Returns how many faults were traced, and stores their codes in order. */
static int stop_tracing(long *codes, int room)
{
	char line[256], *code;
	int count = 0;
	FILE *trace;

	set(EVENT "enable", "0");
	trace = must_open(TRACING "trace", "r");
	while (count < room && fgets(line, sizeof(line), trace)) {
		code = strstr(line, "error_code=");
		if (code)
			codes[count++] = strtol(code + strlen("error_code="), NULL, 16);
	}
	fclose(trace);
	return count;
}

static void touch(uintptr_t address)
{
	if (!sigsetjmp(recovery, 1))
		asm volatile("testb $0, (%0)" : : "r"(address));
}

int show_exposure(long unused)
{
	struct places places = find_places();
	long codes[4];

	recover_from(SIGSEGV);
	start_tracing();
	touch(places.text);
	touch(places.data);
	touch(places.direct_map);
	if (stop_tracing(codes, 4) != 3)
		errx(2, "the tracepoint did not record three faults");
	printf("text=%#lx data=%#lx direct-map=%#lx\n", codes[0], codes[1], codes[2]);
	return 0;
}

/* The instruction after VMFUNC faults, and its error code tells which view it ran in. */
static int touch_after_vmfunc(uint32_t function, uint32_t index, uintptr_t address)
{
	int signal = sigsetjmp(recovery, 1);

	if (!signal)
		asm volatile("vmfunc; testb $0, (%2)" : : "a"(function), "c"(index), "r"(address));
	return signal;
}

int try_vmfunc(long rounds)
{
	static const uint32_t functions[] = { 1, 2, 63, 64, -1 };
	static const uint32_t far_indexes[] = { 512, 513, 0x10000, 0x80000000, -1 };
	int refused = 0, accepted = 0, present = 0, traced;
	uintptr_t address = find_places().data;
	long codes[1024];

	recover_from(SIGSEGV);
	recover_from(SIGILL);
	start_tracing();
	for (int i = 0; i < 512 + 5 + 5; i++) {
		uint32_t function = i < 517 ? 0 : functions[i - 517];
		uint32_t index = i < 512 ? i : i < 517 ? far_indexes[i - 512] : 0;

		if (touch_after_vmfunc(function, index, address) == SIGILL)
			refused++;
		else
			accepted++;
	}
	traced = stop_tracing(codes, 1024);
	if (traced != accepted)
		errx(2, "%d faults, but %d traced", accepted, traced);
	for (int i = 0; i < traced; i++)
		present += codes[i] & 1;
	printf("refused=%d accepted=%d in-kernel-view=%d\n", refused, accepted, present);
	return 0;
}
