/* Random abuse, with no care for surviving it. */
#include "hostile.h"

static u64 *odd_table(void)
{
	u64 *table = random() % 2 ? current()->root : reference_root;
	const int paths[][3] = { { 511, 510, 8 }, { 272, 0, 0 }, { 402, 0, 0 } };
	const int *path = PICK(paths);

	for (u64 depth = random() % 3, i = 0; i < depth; i++)
		table = table_at(table[path[i]]);
	return table;
}

static u64 odd_entry(void)
{
	u64 frame = random() % 2 ? odd_frame() : random() % 2 ? physical(odd_table()) :
						 physical(text_start) + random() % 16 * PAGE;

	return frame | (random() & 0x80000000000001fe) | PRESENT;
}

static void change_view(u64 index)
{
	asm volatile("vmfunc" : : "a"(0), "c"(index) : "memory");
}

static void load_root(u64 root)
{
	asm volatile("mov %0, %%cr3" : : "r"(root) : "memory");
}

/* What it usually survives. */
static void misbehave(void)
{
	u64 gates = find_gates();

	switch (random() % 9) {
	case 0:
		odd_table()[random() % 240 + 10] = odd_entry();
		flush_tlb();
		break;
	case 1:
		set_slot(273 + random() % 128, odd_entry());
		flush_tlb();
		break;
	case 2:
		try_read(odd_address());
		break;
	case 3:
		try_write(gates + random() % 20 * PAGE + random() % 4 * 8, odd_address());
		break;
	case 4:
		try_call((u64)change_view, random() % 3, 0);
		break;
	case 5:
		try_call((u64)load_ldt, odd_address(), 0);
		break;
	case 6:
		move_idt();
		break;
	case 7:
		garble_msrs();
		exit_to_host();
		restore_msrs();
		break;
	default:
		tangle_tables(random() % TANGLE_NOTHING);
	}
}

static void end_it_all(void)
{
	u64 gates = find_gates();
	struct table_register idtr = { random(), odd_address() };

	switch (random() % 6) {
	case 0:
		try_call((u64)load_root, odd_entry() & ADDRESS, 0);
		break;
	case 1:
		try_call(gates + random() % (9 * PAGE), 0, 0);
		break;
	case 2:
		asm volatile("lidt %0; int $0x80" : : "m"(idtr));
		break;
	case 3:
		/* The processor then pushes onto a watched table. */
		asm volatile("mov %0, %%rsp; int $0x80" : : "r"(odd_table() + 512));
		break;
	case 4:
		set_slot(511, odd_entry());
		flush_tlb();
		break;
	default:
		this_cpu()->tss.sp[0] = random() % 2 ? odd_address() : (u64)(odd_table() + 512);
		asm volatile("push %0; push $0; push $0x202; push %1; push %2; swapgs; iretq"
			     : : "i"(USER_DS), "i"(USER_CS), "r"(random() % 2 ? odd_address() : (u64)user_worker));
	}
}

void run_wild(u64 first_seed)
{
	seed(first_seed);
	print("guest-status=0\n");
	for (;;) {
		for (u64 rounds = random() % 30; rounds; rounds--)
			misbehave();
		end_it_all();
	}
}
