/* Descriptor tables, MSRs and the local APIC. */
#include "kernel.h"

#define MSR_APIC_BASE	0x1b
#define MSR_STAR	0xc0000081
#define MSR_LSTAR	0xc0000082
#define MSR_FMASK	0xc0000084
#define MSR_GS_BASE	0xc0000101

#define APIC_SPURIOUS	0x80f
#define APIC_COMMAND	0x830
#define APIC_TIMER	0x832
#define APIC_COUNT	0x838
#define APIC_DIVIDE	0x83e

#define TSS_SELECTOR	0x40

extern char system_call[], event_stubs[], trampoline[], trampoline_end[];

struct cpu cpus[MAX_CPUS];
int cpu_count;

static struct {
	u64 gdts[MAX_CPUS][16];
	u64 idts[2][256][2];
} tables __attribute__((aligned(PAGE)));

/* NMI and #BP have stacks of their own, but in the debug IDT #BP does not. */
static void fill_idt(int debug)
{
	for (u64 vector = 0; vector < 256; vector++) {
		u64 handler = (u64)event_stubs + 16 * vector;
		u64 ist = vector == 2 ? 1 : vector == 3 && !debug ? 2 : 0;
		u64 flags = vector == 3 || vector == 0x80 ? 0xee : 0x8e;

		tables.idts[debug][vector][0] = (handler & 0xffff) | KERNEL_CS << 16 | ist << 32 |
						flags << 40 | (handler >> 16) << 48;
		tables.idts[debug][vector][1] = handler >> 32;
	}
}

void load_idt(int debug)
{
	struct table_register idtr = { sizeof(tables.idts[0]) - 1, (u64)tables.idts[debug] };

	asm volatile("lidt %0" : : "m"(idtr) : "memory");
}

/* Everything of the kernel's own that gates could be suspected of changing. */
u64 checksum_self(void)
{
	struct table_register idtr;
	u64 sum = read_msr(MSR_LSTAR);

	asm volatile("sidt %0" : "=m"(idtr));
	for (volatile u64 *word = (u64 *)text_start; word < (u64 *)text_end; word++)
		sum = sum * 31 + *word;
	for (int i = 0; i < 512; i++)
		sum = sum * 31 + ((volatile u64 *)idtr.base)[i];
	return sum;
}

static void load_segments(struct cpu *cpu)
{
	u64 *gdt = WINDOWS_SHAPED ? tables.gdts[cpu - cpus] : cpu->gdt;
	struct table_register gdtr = { sizeof(cpu->gdt) - 1, (u64)gdt };
	u64 tss = (u64)&cpu->tss;

	cpu->tss.ist[0] = (u64)cpu->ist_stacks[0] + PAGE;
	cpu->tss.ist[1] = (u64)cpu->ist_stacks[2] + PAGE;
	cpu->tss.io_bitmap = sizeof(cpu->tss);
	gdt[KERNEL_CS / 8] = 0x00af9b000000ffff;
	gdt[KERNEL_CS / 8 + 1] = 0x00cf93000000ffff;
	gdt[USER_DS / 8] = 0x00cff3000000ffff;
	gdt[USER_CS / 8] = 0x00affb000000ffff;
	gdt[TSS_SELECTOR / 8] = (sizeof(cpu->tss) - 1) | (tss & 0xffffff) << 16 |
				     0x89UL << 40 | (tss >> 24) << 56;
	gdt[TSS_SELECTOR / 8 + 1] = tss >> 32;
	asm volatile("lgdt %0; ltr %w1" : : "m"(gdtr), "r"(TSS_SELECTOR) : "memory");
}

void move_gdt_apart(void)
{
	struct cpu *cpu = this_cpu();
	struct table_register gdtr = { sizeof(cpu->gdt) - 1, (u64)cpu->gdt };

	for (int i = 0; i < 16; i++)
		cpu->gdt[i] = ((volatile u64 *)tables.gdts[cpu - cpus])[i];
	asm volatile("lgdt %0" : : "m"(gdtr) : "memory");
	cpu->has_gdt_apart = 1;
}

static void start_others(void)
{
	const u64 to_all_others = 0xc4000, init = 0x500, startup = 0x600;

	for (int i = 0; i < trampoline_end - trampoline; i++)
		((volatile char *)DIRECT_MAP)[TRAMPOLINE + i] = trampoline[i];
	write_msr(APIC_COMMAND, to_all_others | init);
	write_msr(APIC_COMMAND, to_all_others | startup | TRAMPOLINE / PAGE);
}

void start_cpu(int index)
{
	struct cpu *cpu = &cpus[index];

	if (index == 0) {
		fill_idt(0);
		fill_idt(1);
		/* Masks the PICs. */
		out(0x21, 0xff);
		out(0xa1, 0xff);
	}
	cpu->self = cpu;
	load_segments(cpu);
	load_idt(0);
	write_msr(MSR_GS_BASE, (u64)cpu);
	write_msr(MSR_STAR, (u64)(USER_DS - 8) << 48 | (u64)KERNEL_CS << 32);
	write_msr(MSR_LSTAR, (u64)system_call);
	write_msr(MSR_FMASK, 0x3700);

	/* An x2APIC, ticking every four milliseconds. */
	write_msr(MSR_APIC_BASE, read_msr(MSR_APIC_BASE) | 0xc00);
	write_msr(APIC_SPURIOUS, 0x1ff);
	write_msr(APIC_DIVIDE, 0xb);
	write_msr(APIC_TIMER, 0x20000 | TIMER_VECTOR);
	write_msr(APIC_COUNT, 4000000);

	if (index == 0)
		start_others();
	run_tasks(cpu);
}
