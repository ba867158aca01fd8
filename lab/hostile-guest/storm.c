/* Returns to user mode with interrupts on, while another processor keeps sending them. */
#include "hostile.h"

#define APIC_EOI	0x80b
#define APIC_COMMAND	0x830
#define APIC_TIMER	0x832
#define MASKED		0x10000
#define STORM_VECTOR	0x71

/* The frame that entry.S returns through with interrupts on, or NULL. */
struct registers *open_frame;

static volatile int storming, has_sender, may_meet_gates;
static volatile u64 received;

/*
 * The timer's handler needs the kernel's GS, which such a return has given up. This waits
 * until a second processor has left its workers, so that no return of theirs comes first.
 * If that return has had a gate already, which @is_late says, an interrupt may come at its start.
 */
void open_returns(int is_late)
{
	may_meet_gates = is_late;
	write_msr(APIC_TIMER, MASKED | TIMER_VECTOR);
	asm volatile("sti; nop; cli");
	open_frame = (struct registers *)current()->stack_top - 1;
	while (!has_sender)
		asm volatile("pause");
}

u64 set_storm(int on)
{
	storming = on;
	return received;
}

/* On any processor. Returns whether the event was one of the storm's. */
int storm_event(struct registers *registers)
{
	/* Only the other processors still have a timer. */
	while (registers->vector == TIMER_VECTOR) {
		has_sender = 1;
		if (storming)
			write_msr(APIC_COMMAND, STORM_VECTOR);
		for (volatile u64 pause = random() % 256; pause; pause--)
			;
	}
	if (registers->vector != STORM_VECTOR)
		return 0;
	if (!may_meet_gates)
		check_frame(registers);
	received++;
	write_msr(APIC_EOI, 0);
	return 1;
}
