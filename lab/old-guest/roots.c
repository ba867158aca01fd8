/* What loaders and kernels do to their own page tables once in a while. */
#include "kernel.h"

/* Runs for a while with its whole image open to user mode, as a boot loader's is. */
u64 checksum_as_loader(void)
{
	volatile u64 *image = &table_at(table_at(reference_root[511])[510])[8];
	u64 sum;

	*image |= USER;
	flush_tlb();
	sum = checksum_self();
	*image &= ~USER;
	flush_tlb();
	return sum;
}

/*
 * Opens a vsyscall page to user mode. Then it changes its IDT and changes it back, on a root
 * whose last entry is the kernel's alone, as that of a firmware call is.
 */
void visit_own_root(void)
{
	u64 *root = new_page();

	map(reference_root, VSYSCALL, physical(new_page()) | PRESENT | USER | ACCESSED_DIRTY);
	for (int slot = 256; slot < 512; slot++)
		root[slot] = reference_root[slot];
	root[511] &= ~USER;

	asm volatile("cli; mov %0, %%cr3" : : "r"(physical(root)) : "memory");
	load_idt(1);
	load_idt(0);
	asm volatile("mov %0, %%cr3; sti" : : "r"(physical(current()->root)) : "memory");
}

/* Writes the zeros of the reference's user half again, a byte at a time. */
void clear_reference(void)
{
	void *to = reference_root;
	u64 count = PAGE / 2;

	asm volatile("rep stosb" : "+D"(to), "+c"(count) : "a"(0) : "memory");
}

/* Maps the table above its stacks for the shell, at USER_CODE. All but its first entry are empty. */
void share_table(void)
{
	map(current()->root, USER_CODE, (reference_root[(VMALLOC >> 39) % 512] & ADDRESS) | USER_PAGE);
}

static u64 *spare_root, *home_root;

static void move_to(u64 *root)
{
	asm volatile("cli" : : : "memory");
	current()->root = root;
	asm volatile("mov %0, %%cr3; sti" : : "r"(physical(root)) : "memory");
}

/* Leaves the spare root, and gives its frame to the shell at USER_CODE, with @mark in each word. */
void free_spare_root(u64 mark)
{
	if (!spare_root) {
		spare_root = new_page();
		home_root = current()->root;
		map(home_root, USER_CODE, physical(spare_root) | USER_PAGE);
	}
	move_to(home_root);
	for (int slot = 0; slot < 512; slot++)
		((volatile u64 *)spare_root)[slot] = mark;
}

/* Moves the shell to a new root, which has a kernel entry that no other has. Returns an address under that. */
u64 use_spare_root(void)
{
	const u64 address = 0xfffff88000000000;
	/* The same tables each time, since the first walk of new ones would exit. */
	static u64 link;

	for (int slot = 0; slot < 512; slot++)
		((volatile u64 *)spare_root)[slot] = home_root[slot];
	spare_root[(address >> 39) % 512] = link;
	map(spare_root, address, physical(&secret) / PAGE * PAGE | KERNEL_PAGE);
	link = spare_root[(address >> 39) % 512];
	move_to(spare_root);
	return address;
}
