/* More roots than Louver keeps, and roots that differ where no kernel's do. */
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

void change_last_entry(void)
{
	u64 *root = copy_of(current()->root);

	root[511] = physical(copy_of(table_at(root[511]))) | KERNEL_PAGE | USER;
	move_to(root);
}
