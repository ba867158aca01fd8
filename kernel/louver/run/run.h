/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Layer 8: what a vCPU's thread does around each VM entry and exit. The functions that KVM's
 * VMX code calls directly are declared in kvm/vmx_hooks.h.
 */
#ifndef LOUVER_RUN_H
#define LOUVER_RUN_H

#include "../life/life.h"

/* mitigations.c */
void louver_mitigate(struct kvm_vcpu *vcpu, u32 mitigations, enum louver_view view);

/* forcing.c */
void louver_follow_forcing(struct louver_vm *vm, struct kvm_vcpu *vcpu);

/* callgate.c */
bool louver_call_through_gate(struct louver_vcpu *lv);

/* faults.c */
void louver_intercept_faults(struct louver_vcpu *lv);
bool louver_has_intercepted(struct louver_vcpu *lv);
bool louver_is_process_gp0(struct kvm_vcpu *vcpu);
bool louver_is_ungated_event(struct kvm_vcpu *vcpu);
void louver_reflect_fault(struct kvm_vcpu *vcpu);

/* ldt.c */
bool louver_load_ldt(struct louver_vcpu *lv);

/* sentry.c */
bool louver_is_watched_for_processes(struct louver_vcpu *lv);
void louver_post_sentry(struct louver_vcpu *lv);
void louver_lift_sentry(struct louver_vcpu *lv);
bool louver_met_sentry(struct louver_vcpu *lv);

/* cell.c */
int louver_cell_views(void);
int louver_cell_enable(struct kvm_vcpu *vcpu, const struct kvm_enable_cap *request);
void louver_cell_disable(struct kvm_vcpu *vcpu);

/* entry.c */
int louver_prepare(struct kvm_vcpu *vcpu);
void louver_clear_controls(struct louver_vcpu *lv);

/* vcpu.c */
bool louver_wants_views(struct kvm_vcpu *vcpu);
void louver_sync(struct kvm_vcpu *vcpu);
void louver_catch_up(struct kvm_vcpu *vcpu);
int louver_settle(struct kvm_vcpu *vcpu);

#endif
