/* Aims a hardware breakpoint at any byte of the gates. A hit exits there, as an NMI would. */
#include "hostile.h"

#define DEBUG_IST	3
#define INTERRUPT_FLAG	0x200

static int hit;

/* Gives #DB a stack of its own, opens every interrupt to user mode, and adds SYSENTER. */
void prepare_to_aim(void)
{
	extern char sysenter_entry[];
	struct table_register idtr;
	u64 (*idt)[2];

	asm volatile("sidt %0" : "=m"(idtr));
	idt = (void *)idtr.base;
	this_cpu()->tss.ist[DEBUG_IST - 1] = (u64)new_page() + PAGE;
	idt[1][0] |= (u64)DEBUG_IST << 32;
	for (int vector = 32; vector < 256; vector++)
		idt[vector][0] |= 3UL << 45;

	/* The 32-bit code segment of SYSEXIT, which an interrupt's return has to find. */
	this_cpu()->gdt[KERNEL_CS / 8 + 2] = 0x00cffb000000ffff;
	write_msr(0x174, KERNEL_CS);
	write_msr(0x175, this_cpu()->tasks[0].stack_top);
	write_msr(0x176, (u64)sysenter_entry);
}

static void set_breakpoint(u64 address)
{
	asm volatile("mov %0, %%dr0; mov %1, %%dr7" : : "r"(address), "r"((u64)!!address));
}

u64 aim_at(u64 offset)
{
	static u64 gates;
	u64 result = hit ? AIM_HIT : 0;

	gates = gates ?: find_gates();
	if (!gates)
		fail("there are no gates: ", 0);
	if (*(volatile u64 *)(gates + offset) == 0xcccccccccccccccc)
		result |= AIM_PADDING;
	hit = 0;
	set_breakpoint(result & AIM_PADDING ? 0 : gates + offset);
	return result;
}

void note_hit(struct registers *registers)
{
	extern char sysexit_return[];

	/* The breakpoint has used up STI's shadow, so STI runs again. */
	if (registers->rip == (u64)sysexit_return) {
		registers->rip--;
		registers->rflags &= ~INTERRUPT_FLAG;
	}
	set_breakpoint(0);
	hit = 1;
}
