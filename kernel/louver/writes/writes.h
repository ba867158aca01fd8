/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Layer 6: lets a guest write to a frame that the layers below have read, and has them read it
 * again.
 */
#ifndef LOUVER_WRITES_H
#define LOUVER_WRITES_H

#include "../gates/gates.h"

/* refresh.c */
void louver_refresh(struct louver_vm *vm, gfn_t gfn);
void louver_refresh_all(struct louver_vm *vm);

/* loan.c */
void louver_lend(struct louver_vcpu *lv, gfn_t gfn, u8 rights);
void louver_end_loan(struct louver_vm *vm);
void louver_drop_loan(struct louver_vm *vm);
void louver_respect_loan(struct louver_vm *vm, struct kvm_vcpu *vcpu);

/* step.c */
void louver_step(struct louver_vcpu *lv, int cause);
void louver_step_descriptor_access(struct louver_vcpu *lv);
void louver_step_user_page(struct louver_vcpu *lv, gfn_t gfn);
void louver_step_store(struct louver_vcpu *lv, gfn_t gfn);
void louver_stepped(struct louver_vcpu *lv);
void louver_check_step(struct louver_vcpu *lv);
void louver_step_load(struct louver_vcpu *lv, gfn_t gfn);
void louver_end_step(struct louver_vcpu *lv);

/* stores.c */
int louver_handle_store(struct louver_vcpu *lv, gfn_t gfn, bool is_hidden);
void louver_written(struct kvm_vcpu *vcpu, gfn_t gfn);
void louver_take_writes(struct louver_vcpu *lv);

#endif
