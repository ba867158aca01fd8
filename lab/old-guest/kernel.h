#ifndef KERNEL_H
#define KERNEL_H

#include "abi.h"

#define PRESENT		1
#define WRITABLE	2
#define USER		4
#define ACCESSED_DIRTY	0x60
#define KERNEL_PAGE	(PRESENT | WRITABLE | ACCESSED_DIRTY)
#define USER_PAGE	(PRESENT | WRITABLE | USER)

#define VMALLOC		0xffffc90000000000
#define MODULES		0xffffffffa0000000

#define ADDRESS		0x000ffffffffff000
#define SELF_MAP_SLOT	493
#define SELF_MAP	(0xffff000000000000 | (u64)SELF_MAP_SLOT << 39)
#define POOL		0xffffffffc0000000
#define SESSION		0xfffff90000000000

#define TASKS_PER_CPU	3

struct registers {
	u64 r11, r10, r9, r8, rax, rcx, rdx, rsi, rdi;
	u64 vector, error_code, rip, cs, rflags, rsp, ss;
};

struct tss {
	uint32_t reserved;
	u64 sp[3], reserved1, ist[7], reserved2;
	uint16_t reserved3, io_bitmap;
} __attribute__((packed));

struct table_register {
	uint16_t limit;
	u64 base;
} __attribute__((packed));

struct task {
	u64 rsp, stack_top, *root, *fresh_page, rounds;
};

struct cpu {
	struct cpu *self;
	u64 kernel_stack, user_rsp;
	struct task tasks[TASKS_PER_CPU];
	int current, has_pool, has_gdt_apart;
	u64 ticks, checksum;
	struct tss tss;
	u64 gdt[16] __attribute__((aligned(PAGE)));
	char ist_stacks[3][PAGE] __attribute__((aligned(PAGE)));
};

extern struct cpu cpus[MAX_CPUS];
extern int cpu_count;
extern u64 reference_root[512];
extern char text_start[], text_end[], user_start[], user_end[], user_image[];

static inline struct cpu *this_cpu(void)
{
	struct cpu *cpu;

	asm volatile("mov %%gs:0, %0" : "=r"(cpu));
	return cpu;
}

static inline struct task *current(void)
{
	return &this_cpu()->tasks[this_cpu()->current];
}

static inline void write_msr(uint32_t index, u64 value)
{
	asm volatile("wrmsr" : : "c"(index), "a"(value), "d"(value >> 32) : "memory");
}

static inline u64 read_msr(uint32_t index)
{
	uint32_t low, high;

	asm volatile("rdmsr" : "=a"(low), "=d"(high) : "c"(index));
	return low | (u64)high << 32;
}

static inline void out(uint16_t port, uint8_t value)
{
	asm volatile("outb %0, %1" : : "a"(value), "d"(port));
}

static inline uint8_t in(uint16_t port)
{
	uint8_t value;

	asm volatile("inb %1, %0" : "=a"(value) : "d"(port));
	return value;
}

static inline u64 *table_at(u64 entry)
{
	return (u64 *)(DIRECT_MAP + (entry & ADDRESS));
}

static inline u64 physical(const void *pointer)
{
	return (u64)pointer - ((u64)pointer >= KERNEL_MAP ? KERNEL_MAP : DIRECT_MAP);
}

/* memory.c */
void *new_page(void);
void map(u64 *root, u64 address, u64 entry);
void flush_tlb(void);
u64 *new_root(void);
u64 new_stack(void);

/* setup.c */
void load_idt(int debug);
void move_gdt_apart(void);
u64 checksum_self(void);

/* syscalls.c */
extern u64 secret;

/* reuse.c */
void reuse_code_page(enum reuse how);

/* roots.c */
u64 checksum_as_loader(void);
void visit_own_root(void);
void clear_reference(void);
void share_table(void);
void free_spare_root(u64 mark);
u64 use_spare_root(void);

/* windows.c */
extern int has_chores, keeps_gdt_apart;
void shape_root(u64 *root);
void do_windows_chores(void);

/* lab/hostile-guest */
void hostile_setup(void);
u64 hostile_syscall(u64 number, u64 argument);
int hostile_event(struct registers *registers);
void refill_by_dma(void *page);

/* tasks.c */
void check_frame(const struct registers *registers);
_Noreturn void run_tasks(struct cpu *cpu);
void print(const char *text);
_Noreturn void fail(const char *what, u64 value);
extern u64 nmi_count;

#endif
