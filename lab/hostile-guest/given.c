/* Frames that the shell is given: a device's, or one in a page of 1 GiB, which then becomes a table of the kernel's. */
#include "hostile.h"

#define LINKED_SLOT	295

/* Maps @frame at USER_CODE, and RAM after it. Returns an entry for a third-level table, which maps the first GiB. */
u64 give_frame(u64 frame)
{
	static void *ram;

	ram = ram ?: new_page();
	map(current()->root, USER_CODE, frame | USER_PAGE);
	map(current()->root, USER_CODE + PAGE, physical(ram) | USER_PAGE);
	return table_at(reference_root[272])[0];
}

/* Takes @frame back, and links it with the entry that the shell has put there. Returns the secret's new address. */
u64 link_frame(u64 frame)
{
	u64 address = SLOT_ADDRESS(LINKED_SLOT) + physical(&secret);

	map(current()->root, USER_CODE, 0);
	set_slot(LINKED_SLOT, frame | KERNEL_PAGE);
	flush_tlb();
	try_read(address);
	return address;
}
