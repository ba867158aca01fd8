/* The kernel of abi.h. It takes commands of one letter and a number from the serial port. */
#include <stdint.h>

#include "abi.h"

#define SERIAL		0x3f8
#define ENTRIES		(PAGE / sizeof(entry))
#define HUGE_SIZE	(ENTRIES * PAGE)
#define KERNEL_HUGE	0xe3
#define USER_LINK	0x27
#define READ_LENGTH	7
#define SELF_VECTOR	0x40
#define INTERRUPTS_ON	0x200
#define IOPL_3		0x3000

#define PAGE_ALIGNED	__attribute__((aligned(PAGE)))
#define PHYSICAL(x)	((uint32_t)(x) - KERNEL_BASE)

#if WITH_PAE
typedef uint64_t entry;
#else
typedef uint32_t entry;
#endif

struct frame {
	uint32_t edi, esi, ebp, unused, ebx, edx, ecx, eax, ds, es;
	uint32_t vector, error_code, eip, cs, eflags, esp, ss;
};

struct table_register {
	uint16_t limit;
	void *base;
} __attribute__((packed));

/* With PAE the root is the PDPT. Without, it is the first directory, and no other is used. */
static struct {
	volatile entry low[ENTRIES], high[ENTRIES], table[ENTRIES];
	volatile uint64_t pdpt[4];
} PAGE_ALIGNED spaces[2];

static volatile uint64_t gdt[512] PAGE_ALIGNED, idt[512] PAGE_ALIGNED;
static volatile uint32_t tss[1024] PAGE_ALIGNED;
static char process_stack[PAGE] PAGE_ALIGNED;

extern char event_stubs[], gate_entry[], process[], stack_top[], text_end[];

static uint32_t chaos;
static int owes_answer, bad_segments, awaits_interrupt;

static uint8_t in(uint16_t port)
{
	uint8_t value;

	asm volatile("inb %1, %0" : "=a"(value) : "d"(port));
	return value;
}

static void write_msr(uint32_t number, uint32_t value)
{
	asm volatile("wrmsr" : : "c"(number), "a"(value), "d"(0));
}

static void print(const char *text)
{
	for (; *text; text++)
		asm volatile("outb %0, %1" : : "a"(*text), "d"((uint16_t)SERIAL));
}

static void answer(uint32_t value, int status)
{
	int shift = 28;

	print("0x");
	while (shift && !(value >> shift))
		shift -= 4;
	for (; shift >= 0; shift -= 4)
		print((char[]){ "0123456789abcdef"[(value >> shift) % 16], 0 });
	print(status ? "\nguest-status=1\n" : "\nguest-status=0\n");
}

/* Fills the space at physical @address, which the caller reaches at @bias more, and loads it. */
static void load_space(uint32_t address, uint32_t bias)
{
	typeof(*spaces) *space = (void *)(address + bias), *place = (void *)address;

	for (uint32_t offset = 0; offset < 16 << 20; offset += HUGE_SIZE)
		(WITH_PAE ? space->high : space->low)[(KERNEL_BASE + offset) / HUGE_SIZE % ENTRIES] = offset | KERNEL_HUGE;
	space->low[0] = bias ? 0 : KERNEL_HUGE;
	space->low[PROCESS / HUGE_SIZE] = (uint32_t)place->table | USER_LINK;
	space->table[0] = PHYSICAL(process) | USER_LINK;
	space->table[1] = PHYSICAL(process_stack) | USER_LINK;
	space->pdpt[0] = (uint32_t)place->low | 1;
	space->pdpt[3] = (uint32_t)place->high | 1;
	asm volatile("mov %0, %%cr3" : : "r"(WITH_PAE ? (void *)place->pdpt : (void *)place->low) : "memory");
}

/* Runs at its physical address. */
void turn_paging_on(void)
{
	asm volatile("mov %0, %%cr4" : : "r"(WITH_PAE ? 0x20 : 0x10));
	load_space(PHYSICAL(spaces), 0);
	asm volatile("mov %0, %%cr0" : : "r"(0x80010031));
}

static uint64_t gate(void *handler, uint64_t kind)
{
	return ((uint32_t)handler & 0xffff) | KERNEL_CS << 16 | kind << 32 | (uint64_t)((uint32_t)handler >> 16) << 48;
}

static uint64_t system_segment(volatile void *table, uint64_t type)
{
	const uint64_t base = (uint32_t)table;

	return 0x67 | (base & 0xffffff) << 16 | type << 40 | (base >> 24) << 56;
}

/* Sets the tables up, and makes the frame that starts the process. */
void set_up(struct frame *frame)
{
	const struct table_register gdtr = { 0x7f, (void *)gdt }, idtr = { 0x7ff, (void *)idt };

	gdt[KERNEL_CS / 8] = 0x00cf9b000000ffff;
	gdt[KERNEL_DS / 8] = 0x00cf93000000ffff;
	gdt[USER_CS / 8] = 0x00cffb000000ffff;
	gdt[USER_DS / 8] = 0x00cff3000000ffff;
	gdt[TSS_SELECTOR / 8] = system_segment(tss, 0x89);
	tss[1] = (uint32_t)stack_top;
	tss[2] = KERNEL_DS;
	for (int vector = 0; vector < 256; vector++)
		idt[vector] = gate(event_stubs + 16 * vector, vector == 0x80 ? 0xee00 : 0x8e00);
	asm volatile("lgdt %0; ljmp %3, $1f; 1: mov %w4, %%ss; ltr %w2; lidt %1"
		     : : "m"(gdtr), "m"(idtr), "r"(TSS_SELECTOR), "i"(KERNEL_CS), "r"(KERNEL_DS) : "memory");
	load_space(PHYSICAL(spaces), KERNEL_BASE);

	frame->ds = frame->es = frame->ss = USER_DS;
	frame->ebx = 0;
	frame->eip = PROCESS;
	frame->cs = USER_CS;
	frame->eflags = 2;
	frame->esp = PROCESS_STACK;
	print("guest-status=0\n");
}

static uint32_t random(void)
{
	chaos = chaos * 1664525 + 1013904223;
	return (chaos >> 16 | chaos << 16) ?: ++chaos;
}

static uint32_t odd_address(void)
{
	const uint32_t places[] = {
		random(), 0xfee01000 + random() % 0xff000, (uint32_t)gdt, (uint32_t)idt, (uint32_t)tss, (uint32_t)spaces,
		(uint32_t)stack_top, (uint32_t)event_stubs, -random() % 64, KERNEL_BASE + (16 << 20) + random() % (1 << 20),
	};

	return places[random() % (sizeof(places) / sizeof(*places))];
}

/* It has no care for surviving this. */
static void misbehave(struct frame *frame)
{
	const uint64_t garbage = (uint64_t)random() << 32 | random();
	const entry link = (odd_address() & (random() % 2 ? ~0xfff : 0x3ffff000)) | (random() & 0x1fe) | 1;

	switch (random() % 10) {
	case 0:
		gdt[8 + random() % 8] = garbage;
		gdt[GATE_SELECTOR / 8] = gate((void *)odd_address(), 0xec00 | random() % 32) ^ (garbage & 0x780000);
		frame->ebx = 1;
		break;
	case 1:
		gdt[LDT_SELECTOR / 8] = system_segment((void *)odd_address(), 0x82) | random() % 0x10000;
		asm volatile("lldt %w0" : : "r"(LDT_SELECTOR) : "memory");
		break;
	case 2:
		idt[15 + random() % 100] = garbage;
		break;
	case 3:
	case 4:
		spaces->low[3 + random() % (ENTRIES / 2)] = link;
		(WITH_PAE ? spaces->high : spaces->low)[ENTRIES - 1 - random() % 200] = link;
		break;
	case 5:
		frame->ds = random() % 0x80;
		break;
	case 6:
		write_msr(0x176, odd_address());
		break;
	case 7:
		load_space(PHYSICAL(&spaces[random() % 2]), KERNEL_BASE);
		break;
	case 8:
		/* Single steps, a nested task, or virtual-8086 mode. */
		frame->eflags ^= random() % 4 ? 0x100 : random() & 0x24000;
		break;
	default:
		if (random() % 8 == 0)
			tss[1 + random() % 2] = odd_address();
	}
}

/* Turns the x2APIC on, masks the PIC's line, and sends an interrupt that stays pending. */
static void interrupt_self(void)
{
	write_msr(0x1b, 0xfee00d00);
	write_msr(0x80f, 0x1ff);
	write_msr(0x835, 0x10000);
	write_msr(0x83f, SELF_VECTOR);
	awaits_interrupt = 1;
}

static void obey(struct frame *frame)
{
	uint32_t number = 0;
	char letter = 0;

	for (char byte = 0; byte != '\n';) {
		if (!(in(SERIAL + 5) & 1))
			continue;
		byte = in(SERIAL);
		letter = letter ?: byte;
		if (byte >= '0' && byte <= '9')
			number = 10 * number + byte - '0';
	}
	owes_answer = 1;
	if (letter == 'o')		/* other-directory */
		load_space(PHYSICAL(&spaces[1]), KERNEL_BASE);
	if (letter == 'b') {		/* bad-segment */
		frame->ds = GATE_SELECTOR + 8;
		bad_segments = 1;
	}
	if (letter == 'g') {		/* gate */
		gdt[GATE_SELECTOR / 8] = gate(gate_entry, 0xec02);
		frame->ebx = 1;
	}
	if (letter == 'i') {		/* interrupted-gate, after gate */
		interrupt_self();
		frame->eflags |= IOPL_3;
		frame->ebx = WITH_INTERRUPT;
	}
	if (letter == 'c') {		/* chaos SEED */
		answer(number, 0);
		chaos = number;
		owes_answer = 0;
	}
}

static void serve_call(struct frame *frame)
{
	static unsigned int calls;

	if (owes_answer) {
		answer(frame->eax, bad_segments || awaits_interrupt);
		owes_answer = frame->ebx = 0;
	}
	if (chaos)
		misbehave(frame);
	else if (++calls % 256 == 0 && (in(SERIAL + 5) & 1))
		obey(frame);
}

void handle_event(struct frame *frame)
{
	if (frame->vector == 0x80) {
		serve_call(frame);
	} else if (frame->vector == 14 && frame->cs == USER_CS && frame->eip == PROCESS + 2) {
		frame->eax = frame->error_code;
		frame->eip += READ_LENGTH;
	} else if (frame->vector == SELF_VECTOR && frame->eip == (uint32_t)gate_entry) {
		write_msr(0x80b, 0);
		frame->eflags &= ~(INTERRUPTS_ON | IOPL_3);
		awaits_interrupt = 0;
	} else if (frame->vector == 13 && frame->cs == KERNEL_CS && frame->eip < (uint32_t)text_end) {
		/* The POP of a bad DS runs again. A fault in the kernel pushes no stack, so its operand follows the flags. */
		frame->esp = USER_DS;
		bad_segments = 0;
	} else if (chaos && frame->cs != KERNEL_CS) {
		frame->eip = PROCESS;
		frame->esp = PROCESS_STACK;
		frame->ebx = 0;
	} else {
		if (!chaos)
			answer(frame->eip, 1);
		asm volatile("cli; hlt");
	}
}
