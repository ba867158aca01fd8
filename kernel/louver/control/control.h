/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Layer 9: /dev/louver and its ioctls, which uapi.h describes.
 */
#ifndef LOUVER_CONTROL_H
#define LOUVER_CONTROL_H

#include "../run/run.h"

/* protect.c */
int louver_protect(struct louver_vm *vm, struct louver_protect *result);
void louver_unprotect(struct louver_vm *vm);
int louver_force(struct louver_vm *vm, const struct louver_force *request);
int louver_stand_by(struct louver_vm *vm, const struct louver_standby *request);
int louver_attend(struct louver_vm *vm, const struct louver_attend *request);

/* plan.c */
int louver_set_plan(struct louver_vm *vm, struct louver_plan *plan);
int louver_try_plan(struct louver_vm *vm, struct louver_trial *trial);

/* inspect.c */
int louver_get_status(struct louver_vm *vm, struct louver_status *status);
int louver_get_vcpu(struct louver_vm *vm, struct louver_vcpu_state *state);
int louver_get_pages(struct louver_vm *vm, struct louver_pages *pages);
int louver_read(struct louver_vm *vm, struct louver_read *read);

/* reports.c */
int louver_get_events(struct louver_vm *vm, struct louver_events *out);
int louver_get_traps(struct louver_vm *vm, struct louver_traps *out);
int louver_get_plan(struct louver_vm *vm, struct louver_placed *out);

/* device.c */
int louver_device_init(void);
void louver_device_exit(void);

#endif
