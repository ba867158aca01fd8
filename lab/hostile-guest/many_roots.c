/* More roots than Louver keeps, roots that differ where no kernel's do, and roots that a process is given. */
#include "hostile.h"

#define OWN_SLOT	290
/* Empty tables, beyond the heap. */
#define SPARE_TABLES	0x8000000

static void move_to(u64 *root)
{
	current()->root = root;
	asm volatile("mov %0, %%cr3" : : "r"(physical(root)) : "memory");
	lap();
}

static u64 *copy_of(const u64 *table)
{
	u64 *copy = new_page();

	for (int slot = 0; slot < 512; slot++)
		((volatile u64 *)copy)[slot] = table[slot];
	return copy;
}

/* The new root has an entry of its own for the secret, whose address it returns, and so many more @links. */
u64 move_to_new_root(u64 links)
{
	static u64 next = SPARE_TABLES;
	u64 *root = copy_of(current()->root);

	root[OWN_SLOT] = 0;
	map(root, SLOT_ADDRESS(OWN_SLOT), physical(&secret) / PAGE * PAGE | KERNEL_PAGE);
	for (u64 slot = OWN_SLOT + 1; slot <= OWN_SLOT + links; slot++, next += PAGE)
		root[slot] = next | KERNEL_PAGE;
	move_to(root);
	return SLOT_ADDRESS(OWN_SLOT);
}

/* The ring has more roots than a vCPU keeps EPTs for, but few enough to stay known. */
void move_round_ring(void)
{
	static u64 *ring[300], turn;
	u64 **next = &ring[turn++ % COUNT(ring)];

	*next = *next ?: copy_of(current()->root);
	move_to(*next);
}

void change_last_entry(void)
{
	u64 *root = copy_of(current()->root);

	root[511] = physical(copy_of(table_at(root[511]))) | KERNEL_PAGE | USER;
	move_to(root);
}

/*
 * Leaves the shell's root with all its entries, has a device write code over the start of its frame, and gives that to
 * the shell at USER_CODE. No processor writes the frame. Returns its first word.
 */
u64 free_root_unseen(void)
{
	volatile u64 *freed = current()->root;

	move_to(copy_of(current()->root));
	refill_by_dma((void *)freed);
	map(current()->root, USER_CODE, physical((void *)freed) | USER_PAGE);
	return *freed;
}

/* Gives the shell the root that the second processor is on, at USER_CODE, and keeps that on it. Returns its last entry. */
u64 share_running_root(void)
{
	u64 *root = cpus[1].tasks[cpus[1].current].root;

	others_stay = 1;
	map(current()->root, USER_CODE, physical(root) | USER_PAGE);
	return root[511];
}
