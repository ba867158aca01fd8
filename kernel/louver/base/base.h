/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Layer 1: a VM's state, its log of events, and the ways to make its vCPUs wait or run a job.
 */
#ifndef LOUVER_BASE_H
#define LOUVER_BASE_H

#include "state.h"

/* history.c */
void louver_note(struct louver_vm *vm, u32 kind);

/* attend.c */
bool louver_has_called(struct louver_vm *vm);
long louver_answer_remaining(struct louver_vm *vm);
void louver_note_first_process(struct louver_vm *vm);
void louver_hold_guest(struct louver_vm *vm, u8 cause);
void louver_release_guest(struct louver_vm *vm);
void louver_hold_if_untested(struct louver_vm *vm);
void louver_release_if_tested(struct louver_vm *vm);

/* remote.c */
typedef int (*louver_job_fn)(struct kvm_vcpu *vcpu, void *data);
int louver_on_vcpu(struct louver_vm *vm, u32 index, louver_job_fn fn, void *data);
void louver_serve(struct louver_vm *vm, struct kvm_vcpu *vcpu);
void louver_hold(struct louver_vm *vm, unsigned long until);
void louver_release(struct louver_vm *vm);

#endif
