/* User mode: workers that cross into the kernel for ever, and a shell on the serial port. */
#include "user.h"

/* Reads the GDT, by an instruction that KVM cannot emulate. */
static u64 stack_limit(void)
{
	uint32_t limit = 0;

	asm volatile("lsl %1, %0" : "+r"(limit) : "r"(USER_DS));
	return limit;
}

void user_worker(void)
{
	for (u64 round = 1;; round++) {
		expect(stack_limit(), 0xffffffff);
		for (int i = 0; i < 20; i++) {
			expect(call(SYS_INCREMENT, round << i), (round << i) + 1);
			expect_event("int $0x80", round << i, 1);
			call(SYS_DROP_PAGE, 0);
			expect_event("incq (%%rdx)", round << i, 0);
		}
		expect(*(volatile u64 *)USER_FRESH, 20 * round);
		expect(call(SYS_ROUND, 0), round);
	}
}

static u64 touch_after_vmfunc(void)
{
	u64 code = 0, address = call(SYS_PLACE, PLACE_DATA);

	asm volatile("call *%1" : "+a"(code) : "r"(USER_CODE + PAGE - 4UL), "c"(0), "D"(address)
		     : "rdx", "memory");
	return code;
}

static u64 touch_from_reused_page(enum reuse how)
{
	call(SYS_REUSE, how);
	if (how == REUSE_READ_ONLY_BY_PROCESS)
		*(volatile uint32_t *)(USER_CODE + PAGE) = READ_AND_RETURN;
	return touch_after_vmfunc();
}

static void reuse_read_only_pages(void)
{
	print_number("kernel=", touch_from_reused_page(REUSE_READ_ONLY));
	print_number(" fxsave=", touch_from_reused_page(REUSE_READ_ONLY_BY_FXSAVE));
	print_number(" process=", touch_from_reused_page(REUSE_READ_ONLY_BY_PROCESS));
}

/* Returns all the error codes together. Each root's frame has been the process's own page just before. */
static u64 touch_on_fresh_roots(void)
{
	u64 codes = 0;

	for (u64 mark = 2; mark <= 8; mark += 2) {
		call(SYS_FREE_ROOT, mark);
		expect(*(volatile u64 *)USER_CODE, mark);
		codes |= touch(call(SYS_FRESH_ROOT, 0));
	}
	call(SYS_FREE_ROOT, 0);
	return codes;
}

static void clear_shared_table(void)
{
	u64 to = USER_CODE + PAGE / 2, count = PAGE / 2;

	call(SYS_SHARE_TABLE, 0);
	asm volatile("rep stosb" : "+D"(to), "+c"(count) : "a"(0) : "memory");
	expect(to, USER_CODE + PAGE);
	expect(count, 0);
}

/* Each exits, and no gate can change that. */
static void store_idt_often(void)
{
	char idtr[10];

	for (int i = 0; i < 5000; i++)
		asm volatile("sidt %0" : "=m"(idtr));
}

static void hit_breakpoints(void)
{
	for (int debug = 1; debug >= 0; debug--) {
		call(SYS_SWAP_IDT, debug);
		expect_event("int3", 7UL, 1);
		expect_event("int $0x80", 7UL, 1);
	}
}

/* The ticks that CPUID takes, which always exits. */
static u64 cheapest_exit(void)
{
	u64 least = -1;

	for (int i = 0; i < 100; i++) {
		u64 start = __builtin_ia32_rdtsc(), leaf = 0, spent;

		asm volatile("cpuid" : "+a"(leaf) : : "rbx", "rcx", "rdx");
		spent = __builtin_ia32_rdtsc() - start;
		least = spent < least ? spent : least;
	}
	return least;
}

/* The ticks of a null system call. They count the host's instructions too, if it exits. */
static u64 cheapest_call(void)
{
	u64 least = -1;

	for (int i = 0; i < 1000; i++) {
		u64 start = __builtin_ia32_rdtsc(), spent;

		call(SYS_INCREMENT, 0);
		spent = __builtin_ia32_rdtsc() - start;
		least = spent < least ? spent : least;
	}
	return least;
}

/* Has the kernel write IA32_SPEC_CTRL 500 times, and returns how often it has not read that value back. */
static u64 flood_spec_ctrl(void)
{
	const u64 values[] = { 0x441, 0, 1, 6, 0 };
	u64 wrong = 0;

	for (int i = 0; i < 500; i++) {
		call(SYS_WRITE_SPEC_CTRL, values[i % 5]);
		wrong += call(SYS_READ_SPEC_CTRL, 0) != values[i % 5];
	}
	return wrong;
}

static int run_command(char *command)
{
	if (same(command, "exposure")) {
		print_number("text=", touch(call(SYS_PLACE, PLACE_TEXT)));
		print_number(" data=", touch(call(SYS_PLACE, PLACE_DATA)));
		print_number(" direct-map=", touch(call(SYS_PLACE, PLACE_DIRECT_MAP)));
	} else if (same(command, "own-exposure")) {
		print_number("session=", touch(call(SYS_PLACE, PLACE_SESSION)));
		print_number(" tables=", touch(call(SYS_PLACE, PLACE_OWN_TABLES)));
	} else if (same(command, "rounds")) {
		print_number("", call(SYS_ROUNDS, 0));
	} else if (same(command, "checksum")) {
		print_number("", call(SYS_SELF_CHECK, 0));
	} else if (same(command, "hotplug") || same(command, "fill-and-hotplug")) {
		print_number("", touch(call(SYS_HOTPLUG, !same(command, "hotplug"))));
	} else if (same(command, "reuse-module")) {
		print_number("", touch_from_reused_page(REUSE_MODULE));
	} else if (same(command, "reuse-alias")) {
		print_number("", touch_from_reused_page(REUSE_ALIAS));
	} else if (HOSTILE && same(command, "reuse-by-dma")) {
		print_number("", touch_from_reused_page(REUSE_BY_DMA));
	} else if (same(command, "reuse-user-page")) {
		print_number("", touch_from_reused_page(REUSE_USER_PAGE));
	} else if (same(command, "reuse-read-only")) {
		reuse_read_only_pages();
	} else if (HOSTILE && same(command, "share-by-dma")) {
		call(SYS_REUSE, REUSE_READ_ONLY_BY_DMA);
	} else if (same(command, "run-shared")) {
		print_number("", touch_after_vmfunc());
	} else if (same(command, "as-loader")) {
		print_number("", call(SYS_AS_LOADER, 0));
	} else if (same(command, "own-root")) {
		call(SYS_VISIT_OWN_ROOT, 0);
		print_number("", touch(VSYSCALL));
	} else if (same(command, "rep-stos")) {
		call(SYS_CLEAR_REFERENCE, 0);
	} else if (same(command, "user-rep-stos")) {
		clear_shared_table();
	} else if (same(command, "write-far-page")) {
		call(SYS_FAR_PAGE, 0);
		*(volatile uint8_t *)USER_CODE = READ_AND_RETURN >> 24;
	} else if (same(command, "run-far-page")) {
		((void (*)(void))USER_CODE)();
	} else if (same(command, "sidt")) {
		store_idt_often();
	} else if (same(command, "exit-cost")) {
		print_number("", cheapest_exit());
	} else if (same(command, "call-cost")) {
		print_number("", cheapest_call());
	} else if (same(command, "spec-ctrl")) {
		print_number("", call(SYS_READ_SPEC_CTRL, 0));
	} else if (same(command, "set-stibp")) {
		call(SYS_WRITE_SPEC_CTRL, 2);
	} else if (same(command, "flood-spec-ctrl")) {
		print_number("", flood_spec_ctrl());
	} else if (SETS_IBRS && (same(command, "ibrs-on") || same(command, "ibrs-off"))) {
		call(SYS_IBRS_AT_ENTRY, same(command, "ibrs-on"));
	} else if (same(command, "rewrite")) {
		print_number("", call(SYS_REWRITE, 0));
	} else if (same(command, "nmis-on") || same(command, "nmis-off")) {
		print_number("", call(SYS_NMIS, same(command, "nmis-on")));
	} else if (same(command, "breakpoints")) {
		hit_breakpoints();
	} else if (same(command, "disguise")) {
		call(SYS_DISGUISE, 0);
	} else if (same(command, "self-map")) {
		call(SYS_SELF_MAP, 0);
	} else if (same(command, "low-page")) {
		call(SYS_LOW_PAGE, 0);
	} else if (same(command, "split-root")) {
		call(SYS_SPLIT_ROOT, 0);
	} else if (same(command, "drop-nx")) {
		call(SYS_DROP_NX, 0);
	} else if (same(command, "own-entry")) {
		print_number("", touch(call(SYS_OWN_ENTRY, 0)));
	} else if (same(command, "fresh-roots")) {
		print_number("", touch_on_fresh_roots());
	} else if (same(command, "chores-on") || same(command, "chores-off")) {
		call(SYS_CHORES, same(command, "chores-on"));
	} else if (same(command, "move-gdt")) {
		call(SYS_MOVE_GDT, 0);
	} else if (same(command, "nest")) {
		call(SYS_NEST, 0);
	} else if (same(command, "park-low")) {
		call(SYS_PARK_LOW, 0);
	} else {
		return HOSTILE && run_hostile(command);
	}
	return 1;
}

static void read_line(char *line, int room)
{
	for (int length = 0;;) {
		int64_t byte = call(SYS_READ, 0);

		if (byte == '\n') {
			line[length] = 0;
			return;
		}
		if (byte >= 0 && length < room - 1)
			line[length++] = byte;
		/* Each look at the port costs the host an exit to QEMU. */
		for (volatile int i = 0; byte < 0 && i < 20000; i++)
			;
	}
}

void user_shell(void)
{
	char line[32];

	print("guest-status=0\n");
	for (;;) {
		read_line(line, sizeof(line));
		print(run_command(line) ? "\nguest-status=0\n" : "guest-status=127\n");
	}
}
