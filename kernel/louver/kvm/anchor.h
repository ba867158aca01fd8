/* SPDX-License-Identifier: GPL-2.0-only */
/* The fields that the hooks' patch adds to each struct vcpu_vmx. */
#ifndef LOUVER_ANCHOR_H
#define LOUVER_ANCHOR_H

#include <linux/types.h>

struct louver_anchor {
	/* One of the two pointers is set. Each hook tests this first, so other vCPUs pay one test. */
	bool is_hooked;
	/* Even an unprotected vCPU needs these, to notice a new kernel; see life/succession.c. */
	u8 signs, start;
	u64 own_lstar;
	struct louver_vcpu *lv;
	struct louver_cell *cell;
};

#endif
