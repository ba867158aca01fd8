/* Events, and a round-robin scheduler for each processor. */
#include "kernel.h"

#define APIC_EOI 0x80b

void switch_stacks(u64 *from, u64 to);
void return_to_user(void);

u64 nmi_count;

void print(const char *text)
{
	while (*text)
		out(0x3f8, *text++);
}

void fail(const char *what, u64 value)
{
	asm volatile("cli");
	print(what);
	for (int shift = 60; shift >= 0; shift -= 4)
		out(0x3f8, "0123456789abcdef"[(value >> shift) % 16]);
	print("\nguest-status=1\n");
	for (;;)
		asm volatile("hlt");
}

static void switch_to(struct cpu *cpu, u64 *saved_rsp, int index)
{
	struct task *next = &cpu->tasks[index];

	cpu->current = index;
	cpu->tss.sp[0] = next->stack_top;
	cpu->kernel_stack = next->stack_top;
	asm volatile("mov %0, %%cr3" : : "r"(physical(next->root)) : "memory");
	switch_stacks(saved_rsp, next->rsp);
}

static void create_task(struct task *task, void (*entry)(void))
{
	struct registers *registers;
	u64 *return_address;

	task->stack_top = new_stack();
	task->root = new_root();
	task->fresh_page = new_page();
	registers = (struct registers *)task->stack_top - 1;
	registers->rip = (u64)entry;
	registers->cs = USER_CS;
	registers->rflags = 0x202;
	registers->rsp = USER_STACK + PAGE - 8;
	registers->ss = USER_DS;
	return_address = (u64 *)registers - 1;
	*return_address = (u64)return_to_user;
	task->rsp = (u64)(return_address - 6);
}

void run_tasks(struct cpu *cpu)
{
	static int turn;
	u64 abandoned;

	while (__atomic_load_n(&turn, __ATOMIC_ACQUIRE) != cpu - cpus)
		asm volatile("pause");
	for (int i = 0; i < TASKS_PER_CPU; i++)
		create_task(&cpu->tasks[i], cpu == cpus && i == 0 ? user_shell : user_worker);
	if (HOSTILE)
		hostile_setup();
	__atomic_fetch_add(&turn, 1, __ATOMIC_RELEASE);

	switch_to(cpu, &abandoned, 0);
	__builtin_unreachable();
}

/* A read of the kernel returns to its caller, with the processor's error code. */
static void handle_page_fault(struct registers *registers)
{
	u64 address;

	asm volatile("mov %%cr2, %0" : "=r"(address));
	if (registers->cs == USER_CS && address == USER_FRESH) {
		map(current()->root, USER_FRESH, physical(current()->fresh_page) | USER_PAGE);
	} else if (registers->cs == USER_CS && address >= DIRECT_MAP) {
		registers->rax = registers->error_code;
		registers->rip += 3;
	} else {
		fail("page fault at ", registers->rip);
	}
}

/* No frame may name a gate, and each from user mode lies where the real TSS says. */
void check_frame(const struct registers *registers)
{
	if (registers->cs == KERNEL_CS) {
		if (registers->rip < (u64)text_start ||
		    (registers->rip >= (u64)text_end && !(WINDOWS_SHAPED && registers->rip >= POOL)))
			fail("interrupted outside the text, at ", registers->rip);
	} else if (registers->vector > 3 && (u64)(registers + 1) != current()->stack_top) {
		fail("entered on the wrong stack, at ", (u64)registers);
	}
}

void handle_event(struct registers *registers)
{
	if (HOSTILE && hostile_event(registers))
		return;
	check_frame(registers);
	switch (registers->vector) {
	case 2:
		__atomic_fetch_add(&nmi_count, 1, __ATOMIC_RELAXED);
		break;
	case 3:
		/* As if to allow a nested breakpoint. */
		this_cpu()->tss.ist[1] -= PAGE;
		registers->rax++;
		asm volatile("" : : : "memory");
		this_cpu()->tss.ist[1] += PAGE;
		break;
	case 6:
		/* Only a process's VMFUNC is expected to be undefined. */
		if (!HOSTILE && !(registers->cs & 3))
			fail("undefined instruction in the kernel, at ", registers->rip);
		registers->rip += 3;
		break;
	case 14:
		handle_page_fault(registers);
		break;
	case 0x80:
		registers->rax++;
		break;
	case TIMER_VECTOR:
		write_msr(APIC_EOI, 0);
		if (registers->cs != USER_CS)
			break;
		if (WINDOWS_SHAPED)
			do_windows_chores();
		/* Its switches can take longer than a tick, and the next task would then never run. */
		if (HOSTILE && this_cpu()->ticks++ % 2)
			break;
		switch_to(this_cpu(), &current()->rsp, (this_cpu()->current + 1) % TASKS_PER_CPU);
		break;
	default:
		fail("unexpected vector ", registers->vector);
	}
}
