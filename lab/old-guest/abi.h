/*
 * A small kernel laid out as Linux was before 4.15, with its own user programs:
 *
 * - TSS.sp0 is the running task's stack, which lies in the vmalloc area.
 * - The TSS shares its page with other per-CPU data, and the IDT is unaligned.
 * - The breakpoint handler moves its IST slot, and a debug IDT can be swapped in.
 * - The kernel's image is writable and executable throughout.
 * - Each root is copied from a reference table, just before the image's tables.
 *
 * Built with WINDOWS_SHAPED, it also does what Windows does (windows.c, entry_windows.S).
 * Built with SETS_IBRS, it can set that bit at each system call and clear it at the return.
 * Built with HOSTILE, it has the abuses of lab/hostile-guest.
 *
 * This header is what its assembly, its C and its user mode agree on.
 */
#ifndef ABI_H
#define ABI_H

#ifndef WINDOWS_SHAPED
#define WINDOWS_SHAPED	0
#endif
#ifndef SETS_IBRS
#define SETS_IBRS	0
#endif
#ifndef HOSTILE
#define HOSTILE		0
#endif

#define PAGE		4096
#define KERNEL_MAP	0xffffffff80000000
#define DIRECT_MAP	0xffff880000000000
#define TRAMPOLINE	0x8000
#define MAX_CPUS	4
#define TIMER_VECTOR	0xef
#define SPEC_CTRL	0x48

#define KERNEL_CS	0x10
#define USER_DS		0x2b
#define USER_CS		0x33

/* Offsets into struct cpu. */
#define CPU_KERNEL_STACK	8
#define CPU_USER_RSP		16

/* In user mode: a page that can be dropped, and two for the code under test. */
#define USER_STACK	0x700000
#define USER_FRESH	0x701000
#define USER_CODE	0x702000
#define LOW_KERNEL_PAGE	0x710000
#define VSYSCALL	0xffffffffff600000

/* testb $0, (%rdi); ret */
#define READ_AND_RETURN	0xc30007f6

#ifndef __ASSEMBLER__
#include <stdint.h>

typedef uint64_t u64;

enum syscall {
	SYS_INCREMENT, SYS_READ, SYS_WRITE, SYS_DROP_PAGE, SYS_ROUND, SYS_ROUNDS, SYS_PLACE,
	SYS_SELF_CHECK, SYS_HOTPLUG, SYS_REUSE, SYS_SWAP_IDT, SYS_NMIS, SYS_DISGUISE,
	SYS_SELF_MAP, SYS_REWRITE, SYS_LOW_PAGE, SYS_NEST, SYS_PARK_LOW, SYS_SPLIT_ROOT,
	SYS_OWN_ENTRY, SYS_DROP_NX, SYS_AS_LOADER, SYS_VISIT_OWN_ROOT, SYS_CLEAR_REFERENCE,
	SYS_SHARE_TABLE, SYS_FAR_PAGE, SYS_FREE_ROOT, SYS_FRESH_ROOT, SYS_CHORES, SYS_MOVE_GDT,
	SYS_READ_SPEC_CTRL, SYS_WRITE_SPEC_CTRL, SYS_IBRS_AT_ENTRY, SYS_FAIL,
};

/* The ways in which a page that the kernel has run comes to a process; see reuse.c. */
enum reuse {
	REUSE_ALIAS, REUSE_MODULE, REUSE_BY_DMA, REUSE_USER_PAGE,
	REUSE_READ_ONLY, REUSE_READ_ONLY_BY_FXSAVE, REUSE_READ_ONLY_BY_PROCESS, REUSE_READ_ONLY_BY_DMA,
};

enum place { PLACE_TEXT, PLACE_DATA, PLACE_DIRECT_MAP, PLACE_SESSION, PLACE_OWN_TABLES };

void user_shell(void);
void user_worker(void);
#endif

#endif
