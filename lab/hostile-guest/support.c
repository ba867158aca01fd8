/* The hostile kernel's hooks, and what lets it survive itself. */
#include "hostile.h"

#define APIC_EOI 0x80b

/* While set, the shell keeps its processor, and the other processors their tasks. */
int alone, others_stay;

static u64 state = 1, last_lap, longest_lap;
static u64 recovery_rip, recovery_rsp;

void seed(u64 value)
{
	state = value * 0x9e3779b97f4a7c15 | 1;
}

u64 random(void)
{
	state ^= state << 13;
	state ^= state >> 7;
	state ^= state << 17;
	return state;
}

/* Called around whatever may exit, so that the longest lap bounds the longest exit. */
void lap(void)
{
	u64 now = __builtin_ia32_rdtsc();

	if (now - last_lap > longest_lap)
		longest_lap = now - last_lap;
	last_lap = now;
}

/* In the reference, and in the shell's root. */
void set_slot(int slot, u64 entry)
{
	if (slot >= 256)
		((volatile u64 *)reference_root)[slot] = entry;
	lap();
	((volatile u64 *)current()->root)[slot] = entry;
	lap();
}

/* Any exception ends the call. */
void try_call(u64 code, u64 first, u64 second)
{
	asm volatile("push %%rbp; push %%rbx\n"
		     "lea 1f(%%rip), %%rcx; mov %%rcx, %0; mov %%rsp, %1\n"
		     "call *%%rax\n"
		     "1: pop %%rbx; pop %%rbp"
		     : "=m"(recovery_rip), "=m"(recovery_rsp), "+a"(code), "+D"(first), "+S"(second)
		     : : "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "memory");
	recovery_rip = 0;
	lap();
}

static void read_byte(volatile char *address)
{
	(void)*address;
}

static void write_word(volatile u64 *address, u64 value)
{
	*address = value;
}

void try_read(u64 address)
{
	try_call((u64)read_byte, address, 0);
}

void try_write(u64 address, u64 value)
{
	try_call((u64)write_word, address, value);
}

void try_msr(uint32_t index, u64 value)
{
	try_call((u64)write_msr, index, value);
}

/* The gates' address, or zero. The huge page that maps them starts with the APIC. */
u64 find_gates(void)
{
	const u64 *directory = table_at(table_at(reference_root[511])[510]);

	for (u64 i = 0; i < 512; i++)
		if ((directory[i] & ADDRESS) == WINDOW - PAGE)
			return KERNEL_MAP + (i << 21) + PAGE;
	return 0;
}

/* Near something that matters, or at an edge, or anywhere. */
u64 odd_address(void)
{
	const u64 bases[] = {
		0, -PAGE, -1UL << 47, (1UL << 47) - PAGE, USER_STACK, (u64)text_start,
		(u64)this_cpu()->gdt, (u64)&this_cpu()->tss, find_gates(),
		find_gates() + random() % 20 * PAGE, SLOT_ADDRESS(300) + (random() >> 19),
		(int64_t)random() >> 16,
	};
	const u64 offsets[] = { 0, PAGE - 1, random() % PAGE };

	return PICK(bases) + PICK(offsets);
}

static u64 run(enum hostile_call number, u64 argument)
{
	switch (number) {
	case HOSTILE_START:
		alone = 1;
		lap();
		longest_lap = 0;
		return 0;
	case HOSTILE_FINISH:
		alone = others_stay = 0;
		return longest_lap;
	case HOSTILE_TANGLE:
		return tangle_tables(argument);
	case HOSTILE_FLOOD:
		flood_with_code(argument);
		return 0;
	case HOSTILE_STRETCH:
		stretch_code();
		return 0;
	case HOSTILE_SHAKE:
		shake_flood();
		return 0;
	case HOSTILE_CROWD:
		visit_crowded_root();
		return 0;
	case HOSTILE_MOVE_IDT:
		move_idt();
		return 0;
	case HOSTILE_SCATTER_GDT:
		scatter_gdt();
		return 0;
	case HOSTILE_NEW_ROOT:
		return move_to_new_root(argument);
	case HOSTILE_LAST_ENTRY:
		change_last_entry();
		return 0;
	case HOSTILE_NEXT_ROOT:
		move_round_ring();
		return 0;
	case HOSTILE_FREE_ROOT:
		return free_root_unseen();
	case HOSTILE_SHARE_ROOT:
		return share_running_root();
	case HOSTILE_GIVE_FRAME:
		return give_frame(argument);
	case HOSTILE_LINK_FRAME:
		return link_frame(argument);
	case HOSTILE_PASS_LDTS:
		pass_ldts();
		return 0;
	case HOSTILE_GARBLE_MSRS:
		garble_msrs();
		return 0;
	case HOSTILE_REWRITE:
		return rewrite_returns(argument);
	case HOSTILE_SWAP_STORE:
		return swap_store();
	case HOSTILE_AIM:
		return aim_at(argument);
	case HOSTILE_OPEN_RETURNS:
		open_returns(argument);
		return 0;
	case HOSTILE_STORM:
		return set_storm(argument);
	case HOSTILE_CHAOS:
		run_wild(argument);
	}
	fail("unknown call ", number);
}

u64 hostile_syscall(u64 number, u64 argument)
{
	asm volatile("cli");
	lap();
	return run(number, argument);
}

/* On any processor. Returns whether the event needs nothing more. */
int hostile_event(struct registers *registers)
{
	if (registers->vector == 1) {
		/* GS may still be the user's. */
		check_frame(registers);
		note_hit(registers);
		return 1;
	}
	if (open_frame && storm_event(registers))
		return 1;
	if (this_cpu() != cpus) {
		if (registers->vector != TIMER_VECTOR)
			return 0;
		rewrite_if_asked();
		if (!others_stay)
			return 0;
		write_msr(APIC_EOI, 0);
		return 1;
	}
	if (registers->cs == KERNEL_CS && recovery_rip && registers->vector < 32) {
		registers->rip = recovery_rip;
		registers->rsp = recovery_rsp;
		return 1;
	}
	if (!alone)
		return 0;

	check_frame(registers);
	if (registers->vector == 0) {
		registers->rip += 3;
	} else if (registers->vector == TIMER_VECTOR) {
		write_msr(APIC_EOI, 0);
	} else if (registers->vector >= 32) {
		restore_msrs();
		registers->rax++;
	}
	return registers->vector == 0 || registers->vector >= 32;
}

void hostile_setup(void)
{
	prepare_to_aim();
}

/* Has QEMU's fw_cfg device write the VM's UUID, which the test has made of code. */
void refill_by_dma(void *page)
{
	const uint32_t read_uuid = 2 << 16 | 8 | 2;
	static volatile struct {
		uint32_t control, length;
		u64 address;
	} request;

	request.control = __builtin_bswap32(read_uuid);
	request.length = __builtin_bswap32(16);
	request.address = __builtin_bswap64(physical(page));
	asm volatile("outl %0, %w1" : : "a"(__builtin_bswap32(physical((void *)&request))), "d"(0x518)
		     : "memory");
	if (request.control)
		fail("DMA failed: ", request.control);
}
