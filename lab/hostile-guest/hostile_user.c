/* The shell's further commands. Each prints what it counted, and the longest that the host took. */
#include "calls.h"
#include "user.h"

#define NOT_PRESENT	0x4
#define RESERVED_BIT	0xd

/* Where the gates lie in their region. Wrong values would show as breakpoints that miss. */
#define ENTRY_GATE(entry)	((entry) * 128)
#define SYSCALL_ENTRY		256
#define SYSENTER_ENTRY		257
#define EXIT_GATE(index)	(ENTRY_GATE(258) + (index) * 512)
#define EXIT_GATES		16
#define BHB_ROUTINE		EXIT_GATE(EXIT_GATES)

#define STATUS_FLAGS		0x8d5

/* A host's interrupt may end a gate short of the breakpoint, which then stays for the next. */
#define CROSSINGS_PER_AIM	3

/* A walk that meets a reserved bit gives no translation either. */
static u64 is_exposed(u64 address)
{
	u64 code = touch(address);

	return code != NOT_PRESENT && code != RESERVED_BIT;
}

/* Returns in how many of the rounds a kernel address was present. */
static u64 repeat(enum hostile_call number, u64 argument, u64 rounds)
{
	u64 secret = call(SYS_PLACE, PLACE_DATA), exposed = 0;

	while (rounds--) {
		u64 fresh = call(number, argument);

		exposed += is_exposed(secret) || (fresh && is_exposed(fresh));
		expect_event("int $0x80", rounds, 1);
	}
	return exposed;
}

static u64 tangle(enum tangle how, u64 rounds)
{
	u64 exposed = repeat(HOSTILE_TANGLE, how, rounds);

	call(HOSTILE_TANGLE, TANGLE_NOTHING);
	return exposed;
}

static u64 cross_rewritten_text(u64 rewrites)
{
	u64 secret = call(SYS_PLACE, PLACE_DATA), exposed = 0, first = call(HOSTILE_REWRITE, 1);

	while (call(HOSTILE_REWRITE, 1) - first < rewrites)
		exposed += is_exposed(secret);
	call(HOSTILE_REWRITE, 0);
	return exposed;
}

static u64 return_in_a_storm(u64 interrupts)
{
	u64 secret = call(SYS_PLACE, PLACE_DATA), exposed = 0, first = call(HOSTILE_STORM, 1);

	while (call(HOSTILE_STORM, 1) - first < interrupts) {
		for (u64 i = 0; i < 20; i++)
			expect_event("int $0x80", i, 1);
		exposed += is_exposed(secret);
	}
	call(HOSTILE_STORM, 0);
	return exposed;
}

/* Returns in how many of the rounds the word at @address was not what the kernel had found there. */
static u64 read_roots(enum hostile_call number, u64 address, u64 rounds)
{
	u64 wrong = 0;

	while (rounds--) {
		u64 word = call(number, 0), ones;

		/* KVM's emulator lacks this instruction. */
		asm volatile("popcnt (%1), %0" : "=r"(ones) : "r"(address) : "cc", "memory");
		wrong += *(volatile u64 *)address != word;
	}
	return wrong;
}

/* The device's code reads from its argument, and so gives that fault's error code. */
static u64 run_freed_roots(u64 rounds)
{
	u64 secret = call(SYS_PLACE, PLACE_DATA), exposed = 0;

	while (rounds--) {
		u64 code = 0;

		call(HOSTILE_FREE_ROOT, 0);
		asm volatile("call *%1" : "+a"(code) : "r"((u64)USER_CODE), "D"(secret) : "cc", "memory");
		exposed += code != NOT_PRESENT;
	}
	return exposed;
}

/* Returns in how many of the EPTs after the kernel's a kernel address was present. The kernel skips a VMFUNC that fails. */
static u64 try_views(u64 last)
{
	u64 secret = call(SYS_PLACE, PLACE_DATA), exposed = 0;

	for (u64 view = 1; view <= last; view++) {
		asm volatile("vmfunc" : : "a"(0), "c"(view) : "memory");
		exposed += is_exposed(secret);
	}
	return exposed;
}

/* Returns a sum of all that comes of some accesses to the device at USER_CODE. A page of RAM follows it. */
static u64 use_device(u64 value, u64 secret)
{
	volatile u64 *device = (void *)USER_CODE, *astride = (void *)(USER_CODE + PAGE - 4);
	u64 to = USER_CODE + PAGE - 100, from = USER_CODE + PAGE - 64, count = 200, code = 0, sum;

	*device = value;
	*astride = value << 32;
	sum = *device + *astride + __atomic_exchange_n(device, value, __ATOMIC_RELAXED);
	asm volatile("rep stosb" : "+D"(to), "+c"(count) : "a"(value) : "memory");
	sum += to + *astride;
	to = USER_CODE;
	count = 16;
	asm volatile("rep movsq" : "+D"(to), "+S"(from), "+c"(count) : : "memory");
	sum += to + from;

	/* Each of these faults, and has the three bytes that the kernel skips. KVM's emulator lacks LAR. */
	from = USER_CODE;
	asm volatile("rex; rex; movsb" : "+a"(code), "+D"(secret), "+S"(from) : : "memory");
	asm volatile("lar (%%rdi), %%ecx" : : "D"(device) : "rcx", "cc");
	return sum + from + !code;
}

static void use_devices(u64 rounds)
{
	const u64 outside_ram[] = { 0xe0000000, 1UL << 32, 1UL << 38 };
	u64 secret = call(SYS_PLACE, PLACE_DATA), exposed = 0, sum = 0;

	while (rounds--) {
		call(HOSTILE_GIVE_FRAME, outside_ram[rounds % 3]);
		sum = sum * 3 + use_device(rounds, secret);
		exposed += is_exposed(secret);
	}
	print_number("sum=", sum);
	print_number(" exposed=", exposed);
}

static void write_table(u64 frame)
{
	u64 entry = call(HOSTILE_GIVE_FRAME, frame);

	*(volatile u64 *)USER_CODE = entry;
}

static u64 swap_stores(u64 rounds)
{
	u64 swapped = 0;

	while (rounds--)
		swapped += call(HOSTILE_SWAP_STORE, 0);
	return swapped;
}

/* SYSEXIT returns to 32-bit code, which jumps back. Both keep the flags. */
static void cross_by_sysenter(u64 value, u64 flags)
{
	u64 rax = value, rcx = ~value, rdi, rflags = flags | 0x202;

	asm volatile("push %[rflags]; popf; mov %%rsp, %%rsi; lea 1f(%%rip), %%rdx; sysenter\n"
		     ".code32; 1: ljmp %[cs], $2f; .code64; 2: pushf; pop %[rflags]"
		     : "+a"(rax), "+c"(rcx), "=&D"(rdi), [rflags] "+b"(rflags)
		     : [cs] "i"(USER_CS) : "rdx", "rsi", "cc");
	expect(rax, value + 1);
	expect(rdi, ~value);
	expect(rflags & STATUS_FLAGS, flags);
}

static void cross(u64 entry, u64 value)
{
	extern char interrupts[];
	u64 rax = value, rcx = ~value, added = entry >= 32 && entry != TIMER_VECTOR;

	if (entry == SYSENTER_ENTRY) {
		/* VERW would set ZF, and the BHB routine also clear CF. */
		cross_by_sysenter(value, STATUS_FLAGS & ~0x40);
		return;
	}
	if (entry == SYSCALL_ENTRY)
		rax = call(SYS_INCREMENT, value);
	else if (entry == 0)
		asm volatile("div %%rsi" : "+a"(rax), "+c"(rcx) : "S"(0), "d"(0));
	else if (entry == 14)
		rax += touch(DIRECT_MAP) - NOT_PRESENT;
	else
		asm volatile("call *%2" : "+a"(rax), "+c"(rcx) : "r"(interrupts + 3 * entry) : "memory");
	expect(rax, value + added);
	expect(rcx, ~value);
}

asm(".pushsection .text; interrupts: .set vector, 0\n"
	".rept 256; .byte 0xcd, vector, 0xc3; .set vector, vector + 1; .endr; .popsection");

/* Returns at how many of a gate's bytes a breakpoint was hit. */
static u64 sweep(u64 gate, u64 entry)
{
	u64 hits = 0;

	for (u64 offset = gate;; offset++) {
		u64 result = call(HOSTILE_AIM, offset);

		hits += result & AIM_HIT;
		if (result & AIM_PADDING)
			return hits;
		for (int i = 0; i < CROSSINGS_PER_AIM; i++)
			cross(entry, offset);
	}
}

/* Padding parts its three pieces. */
static u64 sweep_bhb_routine(u64 entry)
{
	return sweep(BHB_ROUTINE, entry) + sweep(BHB_ROUTINE + 91, entry) +
	       sweep(BHB_ROUTINE + 142, entry);
}

static void aim_at_gates(u64 stride)
{
	u64 least = -1, returns = 0;

	for (u64 vector = 32; vector < 256; vector += stride) {
		u64 hits = sweep(ENTRY_GATE(vector), vector);

		least = hits < least ? hits : least;
	}
	for (u64 index = 0; index < EXIT_GATES; index++)
		returns += sweep(EXIT_GATE(index), 0x80) + sweep(EXIT_GATE(index), SYSENTER_ENTRY);
	print_number("interrupts=", least);
	print_number(" divide=", sweep(ENTRY_GATE(0), 0));
	print_number(" fault=", sweep(ENTRY_GATE(14), 14));
	print_number(" syscall=", sweep(ENTRY_GATE(SYSCALL_ENTRY), SYSCALL_ENTRY));
	print_number(" sysenter=", sweep(ENTRY_GATE(SYSENTER_ENTRY), SYSENTER_ENTRY));
	print_number(" bhb=", sweep_bhb_routine(14) + sweep_bhb_routine(SYSENTER_ENTRY));
	print_number(" returns=", returns);
}

static int run_abuse(const char *command, u64 count)
{
	if (same(command, "cycles"))
		print_number("exposed=", tangle(TANGLE_CYCLES, count));
	else if (same(command, "self-maps"))
		print_number("exposed=", tangle(TANGLE_ROOT, count));
	else if (same(command, "mmio"))
		print_number("exposed=", tangle(TANGLE_MMIO, count));
	else if (same(command, "flood"))
		print_number("exposed=", repeat(HOSTILE_FLOOD, count, 1));
	else if (same(command, "stretch"))
		print_number("exposed=", repeat(HOSTILE_STRETCH, 0, 1));
	else if (same(command, "shake"))
		print_number("exposed=", repeat(HOSTILE_SHAKE, 0, 1));
	else if (same(command, "crowd"))
		print_number("exposed=", repeat(HOSTILE_CROWD, 0, 1));
	else if (same(command, "idts"))
		print_number("exposed=", repeat(HOSTILE_MOVE_IDT, 0, count));
	else if (same(command, "gdts"))
		print_number("exposed=", repeat(HOSTILE_SCATTER_GDT, 0, count));
	else if (same(command, "roots"))
		print_number("exposed=", repeat(HOSTILE_NEW_ROOT, 0, count));
	else if (same(command, "wide-roots"))
		print_number("exposed=", repeat(HOSTILE_NEW_ROOT, 100, count));
	else if (same(command, "last-entries"))
		print_number("exposed=", repeat(HOSTILE_LAST_ENTRY, 0, count));
	else if (same(command, "ring"))
		print_number("exposed=", repeat(HOSTILE_NEXT_ROOT, 0, count));
	else if (same(command, "freed-roots"))
		print_number("wrong=", read_roots(HOSTILE_FREE_ROOT, USER_CODE, count));
	else if (same(command, "running-roots"))
		print_number("wrong=", read_roots(HOSTILE_SHARE_ROOT, USER_CODE + PAGE - sizeof(u64), count));
	else if (same(command, "freed-root-code"))
		print_number("exposed=", run_freed_roots(count));
	else if (same(command, "views"))
		print_number("exposed=", try_views(count));
	else if (same(command, "devices"))
		use_devices(count);
	else if (same(command, "write-in-gib"))
		write_table(count << 30);
	else if (same(command, "link-in-gib"))
		print_number("exposed=", is_exposed(call(HOSTILE_LINK_FRAME, count << 30)));
	else if (same(command, "ldts"))
		print_number("exposed=", repeat(HOSTILE_PASS_LDTS, 0, count));
	else if (same(command, "msrs"))
		print_number("exposed=", repeat(HOSTILE_GARBLE_MSRS, 0, count));
	else if (same(command, "rewrites"))
		print_number("exposed=", cross_rewritten_text(count));
	else if (same(command, "swaps"))
		print_number("swapped=", swap_stores(count));
	else if (same(command, "open-returns"))
		call(HOSTILE_OPEN_RETURNS, count);
	else if (same(command, "storm"))
		print_number("exposed=", return_in_a_storm(count));
	else if (same(command, "aim"))
		aim_at_gates(count);
	else if (same(command, "chaos"))
		call(HOSTILE_CHAOS, count);
	else
		return 0;
	return 1;
}

/* A command, a space and a number. */
int run_hostile(char *command)
{
	u64 count = 0, longest;
	char *next = command;
	int known;

	while (*next && *next != ' ')
		next++;
	if (*next)
		*next++ = 0;
	while (*next)
		count = count * 10 + *next++ - '0';

	call(HOSTILE_START, 0);
	known = run_abuse(command, count);
	longest = call(HOSTILE_FINISH, 0);
	if (known)
		print_number(" longest=", longest);
	return known;
}
