/* SPDX-License-Identifier: GPL-2.0-only */
/* The anchor: the fields that Louver's patch to KVM adds to each struct vcpu_vmx. */
#ifndef LOUVER_ANCHOR_H
#define LOUVER_ANCHOR_H

#include <linux/types.h>

struct louver_anchor {
	/* Whether lv or cell is set. The hooks test this first, so other vCPUs pay one test. */
	bool is_hooked;
	bool intercepts_sysenter_eip;
	/*
	 * Even an unprotected vCPU needs the next three, to notice a new kernel; see
	 * life/succession.c.
	 */
	u8 signs, start;
	u64 own_lstar;			/* the kernel's own LSTAR, not that of a VM which it runs */
	struct louver_vcpu *lv;		/* while the vCPU is protected */
	struct louver_cell *cell;	/* while it has its owner's views; see run/cell.c */
};

#endif
