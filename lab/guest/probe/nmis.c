/* A storm of NMIs, made as the old watchdog did: from the PIT, through each processor's LINT0. */
#define _LARGEFILE64_SOURCE 1
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/io.h>
#include <sys/mman.h>
#include <unistd.h>

#include "probe.h"

#define MSR_APIC_LINT0	0x835
#define APIC_BASE	0xfee00000
#define APIC_LINT0	0x350
#define AS_NMI		0x400
#define MASKED		0x10000
#define PIT		0x40
#define PIT_HZ		1193182

/* A 32-bit kernel leaves the APIC in memory, where a process reaches only its own processor's. */
static int set_own_lint0(uint32_t value)
{
	volatile uint32_t *apic = mmap64(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, open("/dev/mem", O_RDWR | O_SYNC), APIC_BASE);

	if (apic == MAP_FAILED)
		err(2, "/dev/mem");
	apic[APIC_LINT0 / sizeof(*apic)] = value;
	return 0;
}

/* A rate of zero ends it. This needs the msr module, or in a 32-bit guest iomem=relaxed. */
int set_nmi_rate(long per_second)
{
	uint64_t lint0 = per_second ? AS_NMI : MASKED;
	long period = per_second ? PIT_HZ / per_second : 0;

	if (ioperm(PIT, 4, 1))
		err(2, "ioperm");
	outb(0x34, PIT + 3);
	outb(period % 256, PIT);
	outb(period / 256, PIT);

	if (sizeof(long) == 4)
		return set_own_lint0(lint0);
	for (int cpu = 0; cpu < sysconf(_SC_NPROCESSORS_ONLN); cpu++) {
		char path[32];

		snprintf(path, sizeof(path), "/dev/cpu/%d/msr", cpu);
		if (pwrite(open(path, O_WRONLY), &lint0, sizeof(lint0), MSR_APIC_LINT0) < 0)
			err(2, "%s", path);
	}
	return 0;
}
