/* Page tables that loop, lie outside RAM, or map more code than any kernel has. */
#include "hostile.h"

#define FIRST_SLOT	300
#define SLOTS		64
#define USER_SLOT	100
#define TANGLED		8
#define NO_RAM		0xe0000000

/* Not present, and its second byte is RET. */
#define RETURN_ENTRY	0xc300
#define RETURN_OFFSET	(PAGE - 7)

#define FLOOD_SLOT	380
#define FLOOD_TABLES	4096
#define SPARE_RAM	0x4000000
#define SPARE_PAGES	49000
#define HUGE		0x80

u64 odd_frame(void)
{
	const u64 frames[] = {
		0xa0000, NO_RAM, 0xfec00000, 0xfed00000, 0xfffff000, 1UL << 32, 1UL << 38, ADDRESS,
		WINDOW + random() % 26 * PAGE, WINDOW + (63 + random() % 4) * PAGE, WINDOW + 255 * PAGE,
		random() & ADDRESS,
	};

	return PICK(frames);
}

static u64 tangled_entry(u64 *const *tables, enum tangle how)
{
	u64 frame = physical(tables[random() % TANGLED]);

	if (how == TANGLE_ROOT && random() % 4 == 0)
		frame = physical(random() % 2 ? current()->root : reference_root);
	if (how == TANGLE_MMIO && random() % 2)
		frame = odd_frame();
	return frame | PRESENT | (random() & (WRITABLE | ACCESSED_DIRTY));
}

/* Only the first few entries of each table are in use. */
static u64 tangled_address(void)
{
	return SLOT_ADDRESS(FIRST_SLOT + random() % SLOTS) | (random() & 0x1c0e07000);
}

/* Links a few tables to each other, and uses them. Returns an address that they map. */
u64 tangle_tables(enum tangle how)
{
	static u64 *tables[TANGLED], rounds;
	/* Few random addresses lead through a table outside RAM, so every other round makes sure of one. */
	int is_plain_mmio = how == TANGLE_MMIO && rounds++ % 2;

	for (int i = 0; i < TANGLED; i++)
		tables[i] = tables[i] ?: new_page();
	for (int i = 0; i < TANGLED * 8; i++) {
		tables[i / 8][i % 8] = tangled_entry(tables, how);
		tables[i / 8][511] = RETURN_ENTRY;
		lap();
	}
	for (int i = 0; i < SLOTS; i++)
		if (how == TANGLE_NOTHING || random() % 4 == 0)
			set_slot(FIRST_SLOT + i, how == TANGLE_NOTHING ? 0 : tangled_entry(tables, how));
	if (is_plain_mmio)
		set_slot(FIRST_SLOT, NO_RAM | PRESENT | ACCESSED_DIRTY);
	set_slot(USER_SLOT, how == TANGLE_ROOT ? tangled_entry(tables, how) | USER : 0);
	flush_tlb();

	for (int i = 0; i < 16; i++) {
		try_read(tangled_address());
		if (how == TANGLE_CYCLES)
			try_call(tangled_address() + RETURN_OFFSET, 0, 0);
	}
	return is_plain_mmio ? SLOT_ADDRESS(FIRST_SLOT) : tangled_address();
}

/* Changes the table that all of the flood hangs from, and then takes it away. */
void shake_flood(void)
{
	u64 link = reference_root[FLOOD_SLOT];

	((volatile u64 *)table_at(link))[511] ^= WRITABLE;
	lap();
	set_slot(FLOOD_SLOT, 0);
	set_slot(FLOOD_SLOT, link);
	flush_tlb();
}

/* Links and unlinks, at one stroke each, as many tables as a root has room for. */
void visit_crowded_root(void)
{
	u64 *own = current()->root, *crowded = new_page();

	for (int slot = 0; slot < 512; slot++) {
		crowded[slot] = own[slot] || slot < 256 ? own[slot] : physical(new_page()) | KERNEL_PAGE;
		lap();
	}
	asm volatile("mov %0, %%cr3" : : "r"(physical(crowded)) : "memory");
	lap();
	asm volatile("mov %0, %%cr3" : : "r"(physical(own)) : "memory");
	lap();
}

static u64 spare_frame(u64 page)
{
	return SPARE_RAM + page * PAGE;
}

static void run_page(u64 address, u64 page)
{
	*(volatile uint8_t *)(DIRECT_MAP + spare_frame(page)) = 0xc3;
	lap();
	try_call(address, 0, 0);
}

static void prepare_flood(void)
{
	u64 *direct_directory = table_at(table_at(reference_root[272])[0]);

	for (u64 frame = SPARE_RAM; frame < SPARE_RAM + SPARE_PAGES * PAGE; frame += 1 << 21)
		direct_directory[frame >> 21] = frame | KERNEL_PAGE | HUGE;
	if (!reference_root[FLOOD_SLOT])
		set_slot(FLOOD_SLOT, physical(new_page()) | KERNEL_PAGE);
}

static u64 scattered(u64 page)
{
	return SLOT_ADDRESS(FLOOD_SLOT) + (page % FLOOD_TABLES << 21) + page / FLOOD_TABLES * PAGE;
}

/* Runs @pages, spread over many tables. */
void flood_with_code(u64 pages)
{
	prepare_flood();
	for (u64 i = 0; i < pages && i < SPARE_PAGES; i++) {
		map(reference_root, scattered(i), spare_frame(i) | KERNEL_PAGE);
		lap();
	}
	for (u64 i = 0; i < pages && i < SPARE_PAGES; i++)
		run_page(scattered(i), i);
}

/* Runs a few pages, far apart, of one long stretch of read-only text. */
void stretch_code(void)
{
	const u64 start = SLOT_ADDRESS(FLOOD_SLOT) + (256UL << 30);

	prepare_flood();
	for (u64 i = 0; i < SPARE_PAGES; i++) {
		map(reference_root, start + i * PAGE, spare_frame(i) | (KERNEL_PAGE & ~WRITABLE));
		lap();
	}
	for (u64 i = 0; i < SPARE_PAGES; i += 8000)
		run_page(start + i * PAGE, i);
}
