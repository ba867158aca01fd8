/* SPDX-License-Identifier: GPL-2.0-only */
/* Layer 7: the beginning and end of a VM's state, of its protection, and of each kernel it runs. */
#ifndef LOUVER_LIFE_H
#define LOUVER_LIFE_H

#include "../writes/writes.h"

/* forget.c */
void louver_vcpu_release(struct louver_vcpu *lv);
void louver_forget(struct louver_vm *vm);
void louver_check_room(struct louver_vm *vm);
void louver_read_afresh(struct louver_vcpu *lv);

/* vm.c */
struct louver_vm *louver_vm_get(struct kvm *kvm);
void louver_vm_destroy(struct kvm *kvm);

/* arming.c */
void louver_turn_on(struct louver_vm *vm, u32 event);
int louver_vm_created(struct kvm *kvm);

/* succession.c */
void louver_setting_rip(struct kvm_vcpu *vcpu, unsigned long rip);
void louver_take_signs(struct kvm_vcpu *vcpu);
void louver_expect_kernel(struct louver_vm *vm, bool is_booting);

#endif
