// SPDX-License-Identifier: GPL-2.0-only
/*
 * Checks that no memslot lies on the window, the guest-physical addresses of Louver's own pages
 * (base/window.h). A PC has none there, but KVM lets a VMM put one anywhere. Such a guest
 * cannot be isolated, and is held if it requires protection.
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
