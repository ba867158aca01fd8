/*
 * The test kernel, built with HOSTILE, does what no sane kernel would, to whatever
 * Louver reads. All but chaos.c leave it alive, so that it can check its isolation.
 * Everything here runs on the shell's processor, with interrupts off, unless it says so.
 */
#ifndef HOSTILE_H
#define HOSTILE_H

#include "calls.h"
#include "kernel.h"

#define COUNT(array)	(sizeof(array) / sizeof(*(array)))
#define PICK(array)	((array)[random() % COUNT(array)])

/* Where Louver keeps its own pages, among the guest's physical addresses. */
#define WINDOW		0xfee01000UL

#define SLOT_ADDRESS(slot) (0xffff000000000000 | (u64)(slot) << 39)

static inline void exit_to_host(void)
{
	uint32_t leaf = 0;

	asm volatile("cpuid" : "+a"(leaf) : : "rbx", "rcx", "rdx", "memory");
}

/* support.c */
extern int alone, others_stay;
void seed(u64 value);
u64 random(void);
void lap(void);
void set_slot(int slot, u64 entry);
void try_call(u64 code, u64 first, u64 second);
void try_read(u64 address);
void try_write(u64 address, u64 value);
void try_msr(uint32_t index, u64 value);
u64 find_gates(void);
u64 odd_address(void);

/* tables.c */
u64 odd_frame(void);
u64 tangle_tables(enum tangle how);
void flood_with_code(u64 pages);
void stretch_code(void);
void shake_flood(void);
void visit_crowded_root(void);

/* many_roots.c */
u64 move_to_new_root(u64 links);
void change_last_entry(void);
void move_round_ring(void);
u64 free_root_unseen(void);
u64 share_running_root(void);

/* given.c */
u64 give_frame(u64 frame);
u64 link_frame(u64 frame);

/* entries.c */
void load_ldt(u64 base);
void pass_ldts(void);
void move_idt(void);
void scatter_gdt(void);
void garble_msrs(void);
void restore_msrs(void);
u64 rewrite_returns(int on);
void rewrite_if_asked(void);
u64 swap_store(void);

/* aim.c */
void prepare_to_aim(void);
u64 aim_at(u64 offset);
void note_hit(struct registers *registers);

/* storm.c */
extern struct registers *open_frame;
void open_returns(int is_late);
u64 set_storm(int on);
int storm_event(struct registers *registers);

/* chaos.c */
_Noreturn void run_wild(u64 first_seed);

#endif
