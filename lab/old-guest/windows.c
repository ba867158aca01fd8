/*
 * What sets Windows apart: each root maps itself and has a kernel entry of its
 * own, code runs from a writable pool, and the kernel checks its text and IDT.
 * Its GDT also shares a page with its IDT, until it is told to keep them apart as the BSDs do.
 */
#include "kernel.h"

#define CHECK_INTERVAL	16

int has_chores = 1, keeps_gdt_apart;

void shape_root(u64 *root)
{
	u64 *session = new_page();

	*session = (u64)root;
	map(root, SESSION, physical(session) | KERNEL_PAGE);
	root[SELF_MAP_SLOT] = physical(root) | PRESENT | WRITABLE;
}

/* Where the entry that maps @address appears, through the root's link to itself. */
static volatile u64 *entry_of(u64 address)
{
	return (u64 *)(SELF_MAP | (address >> 9 & 0x7ffffffff8));
}

static void use_own_tables(void)
{
	u64 *root = current()->root;
	volatile u64 *self = entry_of((u64)entry_of((u64)entry_of((u64)entry_of(SELF_MAP))));

	if ((*self & ADDRESS) != physical(root) || *(volatile u64 *)SESSION != (u64)root)
		fail("on the wrong root: ", *self);
	/* As when working sets are aged. The processor must set the flag again. */
	self[-SELF_MAP_SLOT] &= ~ACCESSED_DIRTY;
}

/* Writes `mov $value, %eax; ret` and runs it. Then the code counts in its own page. */
static void run_from_pool(uint32_t value)
{
	u64 address = POOL + (this_cpu() - cpus) * PAGE;
	volatile u64 *code = (u64 *)address;
	static int lock;

	while (__atomic_exchange_n(&lock, 1, __ATOMIC_ACQUIRE))
		asm volatile("pause");
	if (!this_cpu()->has_pool)
		map(reference_root, address, physical(new_page()) | KERNEL_PAGE);
	this_cpu()->has_pool = 1;
	__atomic_store_n(&lock, 0, __ATOMIC_RELEASE);

	code[0] = 0xc300000000b8 | (u64)value << 8;
	if (((uint32_t (*)(void))address)() != value)
		fail("the pool ran wrong code: ", value);
	code[0] = 0xc30000000205ff;	/* incl 2(%rip); ret */
	code[1] = value;
	((void (*)(void))address)();
	if (code[1] != value + 1UL)
		fail("the pool counted wrong: ", code[1]);
}

static void check_self(void)
{
	struct cpu *cpu = this_cpu();
	u64 sum = checksum_self();

	if (cpu->checksum && cpu->checksum != sum)
		fail("text or IDT is wrong: ", sum);
	cpu->checksum = sum;
}

/* At each tick from user mode. */
void do_windows_chores(void)
{
	u64 tick = this_cpu()->ticks++;

	if (keeps_gdt_apart && !this_cpu()->has_gdt_apart)
		move_gdt_apart();
	if (!has_chores)
		return;
	use_own_tables();
	run_from_pool(tick);
	if (tick % CHECK_INTERVAL == 0)
		check_self();
}
