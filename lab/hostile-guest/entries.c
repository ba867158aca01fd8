/* Keeps changing the ways into the kernel, and out of it. */
#include "hostile.h"

#define ARENA_PAGES	3
#define LSTAR		0xc0000082
#define SPARE_SLOT	399

static const uint32_t entry_msrs[] = {
	0x174, 0x175, 0x176,					/* SYSENTER's */
	0xc0000081, 0xc0000082, 0xc0000083, 0xc0000084,		/* STAR, LSTAR, CSTAR, FMASK */
};

static u64 saved_msrs[COUNT(entry_msrs)];
static int garbled;

static volatile int rewriting;
static volatile u64 rewrites;

/* The host sees the garbage at the exit, and the guest never uses it. */
static void flash_garbage_tables(void)
{
	struct table_register idtr, gdtr, odd_idtr = { random(), odd_address() },
			      odd_gdtr = { random(), odd_address() };

	asm volatile("sidt %0; sgdt %1" : "=m"(idtr), "=m"(gdtr));
	asm volatile("lidt %0; lgdt %1" : : "m"(odd_idtr), "m"(odd_gdtr) : "memory");
	lap();
	exit_to_host();
	asm volatile("lidt %0; lgdt %1" : : "m"(idtr), "m"(gdtr) : "memory");
	lap();
}

/* To any byte of the arena that it is not in, with any limit that holds it. */
void move_idt(void)
{
	static uint8_t arenas[2][ARENA_PAGES * PAGE] __attribute__((aligned(PAGE)));
	static int turn;
	volatile u64 *copy = (u64 *)(arenas[turn++ % 2] + random() % ((ARENA_PAGES - 1) * PAGE));
	struct table_register old, new = { random() | (PAGE - 1), (u64)copy };

	flash_garbage_tables();
	asm volatile("sidt %0" : "=m"(old));
	for (int i = 0; i < PAGE / 8; i++)
		copy[i] = ((u64 *)old.base)[i];
	lap();
	asm volatile("lidt %0" : : "m"(new) : "memory");
	lap();
}

/* Loads an alias of the GDT, each time in another GiB of addresses. */
void scatter_gdt(void)
{
	/* All lie under the one entry of the root that processes have for VMALLOC. */
	static u64 turn;
	struct table_register gdtr = { sizeof(this_cpu()->gdt) - 1, VMALLOC + ((8 + turn++ % 500) << 30) };

	map(reference_root, gdtr.base, physical(this_cpu()->gdt) | KERNEL_PAGE);
	asm volatile("lgdt %0" : : "m"(gdtr) : "memory");
}

void load_ldt(u64 base)
{
	const u64 selector = 0x50;
	u64 *descriptor = this_cpu()->gdt + selector / 8;

	descriptor[0] = (random() & 0x8f00000000ffff) | (base & 0xffffff) << 16 | 0x82UL << 40 |
			(base >> 24) << 56;
	descriptor[1] = base >> 32;
	asm volatile("lldt %w0" : : "r"(selector) : "memory");
}

/* Loads LDTs that lie anywhere, then one on the secret's page, and then none. */
void pass_ldts(void)
{
	try_call((u64)load_ldt, odd_address(), 0);
	load_ldt((u64)&secret);
	asm volatile("lldt %w0" : : "r"(0));
}

/* Until the next software interrupt. */
void garble_msrs(void)
{
	for (unsigned int i = 0; i < COUNT(entry_msrs); i++) {
		saved_msrs[i] = read_msr(entry_msrs[i]);
		/* The return to user mode still needs STAR's upper selector. */
		if (entry_msrs[i] == 0xc0000081)
			try_msr(entry_msrs[i], saved_msrs[i] ^ random() >> 16);
		else if (random() % 2)
			try_msr(entry_msrs[i], random() % 4 ? odd_address() : random() >> random() % 64);
	}
	garbled = 1;
}

void restore_msrs(void)
{
	for (unsigned int i = 0; i < COUNT(entry_msrs) && garbled; i++)
		write_msr(entry_msrs[i], saved_msrs[i]);
	garbled = 0;
}

u64 rewrite_returns(int on)
{
	rewriting = on;
	return rewrites;
}

/* On the other processors. A gate may take over a NOP, but not a PREFETCH. */
void rewrite_if_asked(void)
{
	extern volatile uint8_t return_nop[];
	const uint8_t nop = 0x1f, prefetch = 0x18;

	if (!rewriting)
		return;
	return_nop[4] = rewrites;
	return_nop[1] = rewrites++ % 2 ? nop : prefetch;
}

/*
 * The processor runs a store to the reference from a stale translation, and
 * KVM's emulator finds a WRMSR there. Returns whether the store was left out.
 */
u64 swap_store(void)
{
	/* mov %rbx, (%rdi); then mov %ecx, (%rsi), or else wrmsr; ret */
	const u64 code[] = { 0xc30e891f8948, 0xc3300f1f8948 };
	const u64 address = VMALLOC + (1UL << 30), lstar = read_msr(LSTAR);
	volatile uint32_t *word = (uint32_t *)&reference_root[SPARE_SLOT] + 1;
	static u64 *pages[2];
	u64 *entry, stored;

	for (int i = 0; i < 2; i++) {
		pages[i] = pages[i] ?: new_page();
		*pages[i] = code[i];
	}
	map(reference_root, address, physical(pages[0]) | KERNEL_PAGE);
	flush_tlb();
	entry = table_at(table_at(table_at(reference_root[address >> 39 & 511])[1])[0]);
	asm volatile("call *%0"
		     : : "r"(address), "D"(entry), "b"(physical(pages[1]) | KERNEL_PAGE), "S"(word),
		     "c"(LSTAR), "a"(lstar), "d"(lstar >> 32) : "memory");
	stored = *word;
	*word = 0;
	return !stored;
}
