/* SPDX-License-Identifier: GPL-2.0-only */
/* The anchor: the fields that Louver's patch to KVM adds to each struct vcpu_vmx. */
#ifndef LOUVER_ANCHOR_H
#define LOUVER_ANCHOR_H

#include <linux/types.h>

/* A vCPU's part in forcing bits of IA32_SPEC_CTRL; see run/forcing.c. Under vcpu->mutex. */
struct louver_forcing {
	u32 bits;			/* LOUVER_FORCE_*, as of its last KVM_REQ_LOUVER */
	u32 seen, missed;		/* those that some exit has found set, and clear */
	/* Until this time, in jiffies, the guest's kernel is left to set them. */
	bool has_lease;
	unsigned long lease_end;

	/* For one run: the guest's value, and what keeps its accesses from the processor's. */
	u64 own;
	bool is_forced, is_virtualised;
	u8 intercepts;			/* the MSR_TYPE_* that KVM would have passed through */
};

struct louver_anchor {
	/* Whether lv, cell or forcing.bits is set. The hooks test this first, so other vCPUs pay one test. */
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
	struct louver_forcing forcing;
};

#endif
