// SPDX-License-Identifier: GPL-2.0-only
/*
 * Checks that no memslot lies on the window. A PC has none there, but KVM lets a VMM put
 * one anywhere. Such a guest can have no views, and is held if it is required.
 */
#include "guest.h"

bool louver_has_room(struct kvm *kvm)
{
	int index = srcu_read_lock(&kvm->srcu);
	struct kvm_memslot_iter iter;
	bool is_taken;

	kvm_memslot_iter_start(&iter, kvm_memslots(kvm), gpa_to_gfn(LOUVER_WINDOW));
	is_taken = kvm_memslot_iter_is_valid(&iter, gpa_to_gfn(LOUVER_WINDOW + LOUVER_WINDOW_SIZE));
	srcu_read_unlock(&kvm->srcu, index);
	return !is_taken;
}
