/* What the hostile kernel and its user mode agree on. */
#ifndef CALLS_H
#define CALLS_H

#include "abi.h"

enum hostile_call {
	HOSTILE_START = SYS_FAIL + 1, HOSTILE_FINISH, HOSTILE_TANGLE, HOSTILE_FLOOD, HOSTILE_STRETCH,
	HOSTILE_SHAKE, HOSTILE_CROWD, HOSTILE_MOVE_IDT, HOSTILE_GARBLE_MSRS, HOSTILE_REWRITE,
	HOSTILE_SWAP_STORE, HOSTILE_AIM, HOSTILE_CHAOS, HOSTILE_OPEN_RETURNS, HOSTILE_STORM,
	HOSTILE_SCATTER_GDT,
};

enum tangle { TANGLE_CYCLES, TANGLE_ROOT, TANGLE_MMIO, TANGLE_NOTHING };

/* From HOSTILE_AIM: the last breakpoint was hit, and only padding follows the new one. */
#define AIM_HIT		1
#define AIM_PADDING	2

#endif
