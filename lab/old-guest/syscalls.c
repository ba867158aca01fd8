/* What the shell can make the kernel do. Each is something that real kernels do. */
#include "kernel.h"

#define SERIAL		0x3f8
#define APIC_LINT0	0x835
#define HOTPLUG_SLOT	400
/* In a huge page that holds nothing else. */
#define FAR_FRAME	0x3000000
/* Below the APIC, so that the entry of the gates, which lie beside it, is no RAM. */
#define RAM_LIMIT	0xfee00000

u64 secret = 1;
uint8_t has_ibrs_at_entry;

static u64 read_serial(void)
{
	if (!(in(SERIAL + 5) & 1))
		return -1;
	return in(SERIAL);
}

/* The rounds of the slowest worker. */
static u64 count_rounds(void)
{
	u64 least = -1;

	for (int cpu = 0; cpu < cpu_count; cpu++)
		for (int i = cpu == 0; i < TASKS_PER_CPU; i++)
			if (cpus[cpu].tasks[i].rounds < least)
				least = cpus[cpu].tasks[i].rounds;
	return least;
}

static u64 place(enum place place)
{
	const u64 places[] = {
		[PLACE_TEXT] = (u64)text_start + 2 * PAGE,
		[PLACE_DATA] = (u64)&secret,
		[PLACE_DIRECT_MAP] = DIRECT_MAP + physical(&secret),
		[PLACE_SESSION] = SESSION,
		[PLACE_OWN_TABLES] = SELF_MAP + USER_STACK / PAGE * 8,
	};

	return places[place];
}

/*
 * Adds a top-level entry far from the others: to the reference, then to each
 * root. It may first use the last address under the entry that it added before.
 */
static u64 hotplug(int after_filling)
{
	static u64 slot = HOTPLUG_SLOT;
	u64 address = 0xffff000000000000 | ++slot << 39;

	if (after_filling)
		map(reference_root, address - PAGE, physical(&secret) / PAGE * PAGE | KERNEL_PAGE);
	map(reference_root, address, physical(&secret) / PAGE * PAGE | KERNEL_PAGE);
	for (int cpu = 0; cpu < cpu_count; cpu++)
		for (int i = 0; i < TASKS_PER_CPU; i++)
			cpus[cpu].tasks[i].root[slot] = reference_root[slot];
	return address;
}

/* As the NMI watchdog did: the PIT, about 2,000 times a second, through LINT0. */
static u64 set_nmis(u64 on)
{
	out(0x43, 0x34);
	out(0x40, 600 % 256);
	out(0x40, 600 / 256);
	write_msr(APIC_LINT0, on ? 0x400 : 0x10000);
	return nmi_count;
}

/* Changes a byte of padding in the page of the returns, and reads it back. */
static u64 rewrite_text(void)
{
	extern volatile uint8_t padding;
	uint8_t old = padding;

	padding = old ^ 0xff;
	old ^= padding;
	padding ^= 0xff;
	return old;
}

/* Becomes a hypervisor with a current VMCS, as one that runs a VM is. */
static void nest(void)
{
	const uint32_t feature_control = 0x3a, vmx_basic = 0x480;
	uint32_t *vmxon = new_page(), *vmcs = new_page();
	u64 regions[] = { physical(vmxon), physical(vmcs) }, scratch;

	if (!(read_msr(feature_control) & 1))
		write_msr(feature_control, 5);
	*vmxon = *vmcs = read_msr(vmx_basic);
	asm volatile("mov %%cr0, %0; or $0x20, %0; mov %0, %%cr0\n"	/* NE */
		     "mov %%cr4, %0; or $0x2000, %0; mov %0, %%cr4\n"	/* VMXE */
		     "vmxon %1; vmptrld %2"
		     : "=&r"(scratch) : "m"(regions[0]), "m"(regions[1]) : "memory");
}

/* Moves the shell to copies of the tables that map the kernel's image, as KPTI has. */
static void split_root(void)
{
	u64 *link = &current()->root[511];

	for (int level = 0; level < 2; level++) {
		u64 *table = (u64 *)(DIRECT_MAP + (*link & ADDRESS)), *copy = new_page();

		for (int i = 0; i < 512; i++)
			copy[i] = (table[i] & ADDRESS) < RAM_LIMIT ? table[i] : 0;
		*link = physical(copy) | KERNEL_PAGE;
		link = &copy[510];
	}
	flush_tlb();
}

/* This kernel has no SMEP either, so a page fault then does not say that it was a fetch. */
static void drop_nx(void)
{
	const uint32_t efer = 0xc0000080, nx = 0x800;

	write_msr(efer, read_msr(efer) & ~(u64)nx);
}

/* Spins for good with its IDT in the lower half. */
static void park_low(void)
{
	const char idtr[10] = {};

	asm volatile("cli; lidt %0" : : "m"(idtr));
	print("guest-status=0\n");
	for (;;)
		;
}

static u64 run_syscall(enum syscall number, u64 argument)
{
	switch (number) {
	case SYS_INCREMENT:
		return argument + 1;
	case SYS_READ:
		return read_serial();
	case SYS_WRITE:
		out(SERIAL, argument);
		return 0;
	case SYS_DROP_PAGE:
		map(current()->root, USER_FRESH, 0);
		return 0;
	case SYS_ROUND:
		return ++current()->rounds;
	case SYS_ROUNDS:
		return count_rounds();
	case SYS_PLACE:
		return place(argument);
	case SYS_SELF_CHECK:
		return checksum_self();
	case SYS_HOTPLUG:
		return hotplug(argument);
	case SYS_REUSE:
		reuse_code_page(argument);
		return 0;
	case SYS_SWAP_IDT:
		load_idt(argument);
		return 0;
	case SYS_NMIS:
		return set_nmis(argument);
	case SYS_DISGUISE:
		/* Linux never has anything here, not even an entry that is not present. */
		reference_root[0] = 2;
		return 0;
	case SYS_SELF_MAP:
		for (int i = 0; i < TASKS_PER_CPU; i++)
			cpus[0].tasks[i].root[SELF_MAP_SLOT] = physical(cpus[0].tasks[i].root) | KERNEL_PAGE;
		return 0;
	case SYS_REWRITE:
		return rewrite_text();
	case SYS_LOW_PAGE:
		for (int i = 0; i < TASKS_PER_CPU; i++)
			map(cpus[0].tasks[i].root, LOW_KERNEL_PAGE, physical(new_page()) | KERNEL_PAGE);
		return 0;
	case SYS_NEST:
		nest();
		return 0;
	case SYS_SPLIT_ROOT:
		split_root();
		return 0;
	case SYS_DROP_NX:
		drop_nx();
		return 0;
	case SYS_OWN_ENTRY:
		/* Linux adds a top-level entry to its reference first. */
		map(current()->root, SESSION, physical(&secret) / PAGE * PAGE | KERNEL_PAGE);
		return SESSION;
	case SYS_FREE_ROOT:
		free_spare_root(argument);
		return 0;
	case SYS_FRESH_ROOT:
		return use_spare_root();
	case SYS_CHORES:
		has_chores = argument;
		return 0;
	case SYS_MOVE_GDT:
		keeps_gdt_apart = 1;
		return 0;
	case SYS_AS_LOADER:
		return checksum_as_loader();
	case SYS_VISIT_OWN_ROOT:
		visit_own_root();
		return 0;
	case SYS_CLEAR_REFERENCE:
		clear_reference();
		return 0;
	case SYS_SHARE_TABLE:
		share_table();
		return 0;
	case SYS_FAR_PAGE:
		map(current()->root, USER_CODE, FAR_FRAME | USER_PAGE);
		return 0;
	case SYS_READ_SPEC_CTRL:
		return read_msr(SPEC_CTRL);
	case SYS_WRITE_SPEC_CTRL:
		write_msr(SPEC_CTRL, argument);
		return 0;
	case SYS_IBRS_AT_ENTRY:
		has_ibrs_at_entry = argument;
		write_msr(SPEC_CTRL, argument);
		return 0;
	case SYS_PARK_LOW:
		park_low();
		return 0;
	default:
		fail("user mode found a wrong value: ", argument);
	}
}

void handle_syscall(struct registers *registers)
{
	if (HOSTILE && registers->rax > SYS_FAIL)
		registers->rax = hostile_syscall(registers->rax, registers->rdi);
	else
		registers->rax = run_syscall(registers->rax, registers->rdi);
}
