// SPDX-License-Identifier: GPL-2.0-only
/*
 * The ioctls that report on a VM, its vCPUs, and what user mode's EPT (the user view) maps.
 * Pages are reported from the EPT that the processor uses, not from our records of what it
 * should hold. Those only tell why a frame is absent. The window is the guest-physical range of
 * each vCPU's own pages.
 */
#include <linux/highmem.h>

#include "control.h"

#define MAX_FAULT_TRIES 100

int louver_get_status(struct louver_vm *vm, struct louver_status *status)
{
	struct louver_gates *gates;

	if (mutex_lock_killable(&vm->lock))
		return -EINTR;
	gates = louver_gates_of(vm);
	*status = (struct louver_status){
		.vcpus = atomic_read(&vm->kvm->online_vcpus),
		.protected = vm->protected,
		.hidden_tables = vm->known_count ? vm->linked_tables : vm->hidden_tables,
		.executable_frames = vm->granted_frames,
		.exit_gates = gates ? gates->placed_exits : 0,
		.mitigations = vm->mitigations,
		.standing_by = vm->standing_by,
		.kernel_changes = vm->kernel_changes,
		.required = vm->required,
		.held = vm->held,
		.ran_process = vm->ran_process,
		.calls = vm->calls,
		.forced = vm->forced,
		.sets_forced = READ_ONCE(vm->sets_forced),
		.since = vm->since,
	};
	if (vm->protected)
		status->tracker = louver_tracker_at_work(vm);
	for (int cause = 0; cause < LOUVER_EXIT_CAUSES; cause++)
		status->exits[cause] = atomic64_read(&vm->exits[cause]);
	mutex_unlock(&vm->lock);
	return 0;
}

static void describe_protection(struct louver_vcpu *lv, struct louver_vcpu_state *state)
{
	state->has_views = true;
	state->copies_root = lv->root_copy || (louver_has_shadow_root(lv) &&
		louver_root_needs_copy(lv->vm->kvm, louver_current_root(lv->vcpu), lv->layout.levels));
	state->kernel_base = lv->kernel_base;
	state->syscall_gates = lv->syscall_gated;
	state->sysenter_gates = lv->sysenter_gated;
	state->event_gates = lv->event_gates;
	louver_user_root(lv, &state->user_root);
}

/*
 * The system-call entry that is surest to be the kernel's own. In VMX operation LSTAR may be a
 * nested VM's, but the processor itself switches SYSENTER's entry.
 */
static u64 own_entry(struct kvm_vcpu *vcpu, const struct louver_own_kernel *kernel)
{
	if (kernel->levels <= PT32E_ROOT_LEVEL || (louver_is_in_vmx(vcpu) && kernel->sysenter_eip))
		return kernel->sysenter_eip;
	return kernel->lstar;
}

static int describe_vcpu(struct kvm_vcpu *vcpu, void *data)
{
	const struct louver_forcing *forcing = &louver_anchor(vcpu)->forcing;
	struct louver_own_kernel kernel = louver_own_kernel(vcpu);
	struct louver_vcpu_state *state = data;
	struct louver_layout layout;
	int r;

	louver_read_layout(vcpu, &layout);
	*state = (struct louver_vcpu_state){
		.vcpu = state->vcpu,
		.condition = louver_condition(vcpu, &layout),
		.levels = kernel.levels,
		.uses_pebs = louver_uses_pebs(vcpu),
		.has_cet = layout.has_cet,
		.has_smep = kernel.has_smep,
		.forced_seen = forcing->seen & ~forcing->missed,
		.own_entry = own_entry(vcpu, &kernel),
		.root.cr3 = kernel.cr3,
		.lstar = kernel.lstar,
		.sysenter = kernel.sysenter_eip,
		.spec_ctrl = louver_spec_ctrl(vcpu),
		.idt = layout.idt,
		.gdt = layout.gdt,
		.ldt = layout.ldt,
		.tss = layout.tss,
	};
	for (int i = 0; i < LOUVER_PDPTES && kernel.levels == PT32E_ROOT_LEVEL; i++)
		state->root.pdptes[i] = kvm_pdptr_read(vcpu, i);
	state->user_root = state->root;
	/* The root of a parked vCPU may be long gone, and must not be tracked. */
	if (state->condition == LOUVER_VCPU_OFFLINE || state->condition == LOUVER_VCPU_IN_SMM ||
	    !kernel.levels)
		return 0;
	if (is_guest_mode(vcpu)) {
		state->kernel_base = louver_upper_half(kernel.levels);
		return 0;
	}

	r = louver_settle(vcpu);
	if (r)
		return r;
	if (louver_has_views(vcpu)) {
		describe_protection(to_louver_vcpu(vcpu), state);
	} else {
		if (to_louver_vcpu(vcpu) && !READ_ONCE(to_louver_vm(vcpu->kvm)->has_room))
			state->condition = LOUVER_VCPU_NO_ROOM;
		state->kernel_base = louver_kernel_base(vcpu, &layout);
		state->copies_root = layout.levels == PT32E_ROOT_LEVEL ? state->kernel_base != LOUVER_PAE_BASE :
			louver_root_needs_copy(vcpu->kvm, louver_current_root(vcpu), layout.levels);
	}
	return 0;
}

int louver_get_vcpu(struct louver_vm *vm, struct louver_vcpu_state *state)
{
	return louver_on_vcpu(vm, state->vcpu, describe_vcpu, state);
}

/*
 * The LOUVER_PAGE_* kind that the user view holds at @gpa. @ram is the host page of the guest's
 * memory there, and unless it is INVALID_PAGE the caller holds mmu_lock.
 */
static int look_up(struct louver_vcpu *lv, gpa_t gpa, hpa_t ram, void *contents)
{
	u64 eptp = lv->window.eptp_list[LOUVER_USER_VIEW];
	bool is_ram = VALID_PAGE(ram);
	hpa_t hpa;

	guard(rcu)();
	/*
	 * The vCPU's copy of the EPT may name tables of KVM's that have gone since the last
	 * entry.
	 */
	if (is_ram) {
		louver_window_mirror(lv);
		louver_drop_root_views(&lv->window);
		eptp = louver_user_eptp(lv);
	}

	hpa = louver_translate(eptp, gpa);
	/* Another root is absent only until a process reaches for it. */
	if (!VALID_PAGE(hpa) && is_ram &&
	    louver_frame_mapping(lv->vm->kvm, LOUVER_USER_VIEW, gpa_to_gfn(gpa)).is_absent)
		return LOUVER_PAGE_GUEST;
	if (!VALID_PAGE(hpa))
		return LOUVER_PAGE_ABSENT;
	if (hpa == ram)
		return LOUVER_PAGE_GUEST;
	if (contents)
		memcpy(contents, __va(hpa), PAGE_SIZE);
	return louver_is_zero_page(hpa) ? LOUVER_PAGE_ZERO : LOUVER_PAGE_OURS;
}

/*
 * Maps @gpa, unless the dirty ring is full. A fault can log the page as dirty, and only KVM_RUN
 * makes user space drain the ring.
 */
static int fault_in(struct kvm_vcpu *vcpu, gpa_t gpa)
{
	if (kvm_test_request(KVM_REQ_DIRTY_RING_SOFT_FULL, vcpu))
		return -EAGAIN;
	return louver_fault_in(vcpu, gpa, 0);
}

/*
 * As look_up(), for guest RAM. KVM fills the EPT on demand, so an empty entry proves nothing
 * until the page has been faulted in.
 */
static int look_up_ram(struct louver_vcpu *lv, gpa_t gpa, void *contents)
{
	struct kvm *kvm = lv->vm->kvm;

	for (int try = 0; try < MAX_FAULT_TRIES; try++) {
		unsigned long sequence = kvm->mmu_invalidate_seq;
		int kind = LOUVER_PAGE_ABSENT, r;
		struct louver_pfn held;

		smp_rmb(); /* pairs with kvm_mmu_invalidate_end() */
		held = louver_get_pfn(kvm, gpa_to_gfn(gpa));
		if (is_error_noslot_pfn(held.pfn))
			return -EFAULT;

		r = louver_load_views(lv->vcpu);
		if (!r && try)
			r = fault_in(lv->vcpu, gpa);
		scoped_guard(read_lock, &kvm->mmu_lock)
			if (!r && !mmu_invalidate_retry(kvm, sequence))
				kind = look_up(lv, gpa, pfn_to_hpa(held.pfn), contents);
		louver_put_pfn(held);
		if (r || kind != LOUVER_PAGE_ABSENT)
			return r ?: kind;
		cond_resched();
	}
	return -EAGAIN;
}

/* A LOUVER_PAGE_* kind, or an error. A page of ours is copied to @contents, if given. */
static int page_kind(struct kvm_vcpu *vcpu, gpa_t gpa, void *contents)
{
	bool is_ram = kvm_is_visible_gfn(vcpu->kvm, gpa_to_gfn(gpa));
	struct louver_vcpu *lv = to_louver_vcpu(vcpu);

	/* Stock KVM maps all of memory, and nothing else. */
	if (!louver_has_views(vcpu))
		return is_ram ? LOUVER_PAGE_GUEST : LOUVER_PAGE_ABSENT;
	if (!louver_in_window(gpa))
		return is_ram ? look_up_ram(lv, gpa, contents) : LOUVER_PAGE_ABSENT;

	/* Only this vCPU changes its window, so mmu_lock is not needed. */
	return look_up(lv, gpa, INVALID_PAGE, contents);
}

/* Brings the user view to where it would be if the vCPU now returned to user mode, or ends that. */
static int show_user_view(struct kvm_vcpu *vcpu, bool is_shown)
{
	if (is_shown)
		louver_catch_up(vcpu);
	if (to_louver_vcpu(vcpu))
		to_louver_vcpu(vcpu)->is_inspected = is_shown;
	return is_shown ? louver_settle(vcpu) : 0;
}

static int describe_pages(struct kvm_vcpu *vcpu, void *data)
{
	struct louver_pages *pages = data;
	int r = show_user_view(vcpu, true);

	for (u32 i = 0; i < pages->count && r >= 0; i++) {
		r = page_kind(vcpu, pages->gpa + i * PAGE_SIZE, NULL);
		pages->kinds[i] = r;
	}
	show_user_view(vcpu, false);
	return min(r, 0);
}

static bool is_page_address(u64 gpa)
{
	return !(gpa & ~LOUVER_ADDRESS_MASK);
}

int louver_get_pages(struct louver_vm *vm, struct louver_pages *pages)
{
	if (pages->count > LOUVER_MAX_PAGES || !is_page_address(pages->gpa))
		return -EINVAL;
	return louver_on_vcpu(vm, pages->vcpu, describe_pages, pages);
}

/* Reads a page of guest RAM. Unlike kvm_read_guest(), this works from any address space. */
static int read_ram(struct kvm *kvm, struct louver_read *read)
{
	int index = srcu_read_lock(&kvm->srcu), locked = 1;
	gfn_t gfn = gpa_to_gfn(read->gpa);
	struct kvm_memory_slot *slot = gfn_to_memslot(kvm, gfn);
	unsigned long hva = kvm_is_visible_memslot(slot) ? __gfn_to_hva_memslot(slot, gfn) : 0;
	struct page *page;
	long pinned;

	srcu_read_unlock(&kvm->srcu, index);
	if (!hva)
		return -ENXIO;

	if (mmap_read_lock_killable(kvm->mm))
		return -EINTR;
	pinned = get_user_pages_remote(kvm->mm, hva, 1, 0, &page, &locked);
	if (locked)
		mmap_read_unlock(kvm->mm);
	if (pinned != 1)
		return -EFAULT;

	memcpy_from_page(read->data, page, 0, PAGE_SIZE);
	put_page(page);
	return 0;
}

static int read_user_view(struct kvm_vcpu *vcpu, void *data)
{
	struct louver_read *read = data;
	int kind = show_user_view(vcpu, true) ?: page_kind(vcpu, read->gpa, read->data);

	show_user_view(vcpu, false);
	if (kind == LOUVER_PAGE_GUEST)
		return read_ram(vcpu->kvm, read);
	return kind == LOUVER_PAGE_ABSENT ? -ENXIO : min(kind, 0);
}

int louver_read(struct louver_vm *vm, struct louver_read *read)
{
	if (!is_page_address(read->gpa))
		return -EINVAL;
	switch (read->source) {
	case LOUVER_READ_RAM:
		return read_ram(vm->kvm, read);
	case LOUVER_READ_USER_VIEW:
		return louver_on_vcpu(vm, read->vcpu, read_user_view, read);
	default:
		return -EINVAL;
	}
}
