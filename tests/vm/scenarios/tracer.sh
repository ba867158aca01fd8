# shellcheck shell=dash disable=SC2034
# The tracer counts truly, and finds what is planted. Every other scenario fails on a finding.

# shellcheck source=tests/vm/scenarios/parts/without.sh
. /in/scenarios/parts/without.sh
# shellcheck source=tests/vm/scenarios/parts/abuse.sh
. /in/scenarios/parts/abuse.sh

# expect_finding KIND COMMAND...
expect_finding() {
	local kind=$1 before
	before=$(findings "$kind")
	shift
	"$@" >/dev/null
	expect_range "findings of $kind" 1 100000000 $(($(findings "$kind") - before))
}

# Another page may push a single stale entry out of the tracer's TLB.
reuse_modules() {
	for _ in 1 2 3; do
		in_guest g reuse-module
	done
}

# In a ring of roots, a view's tables soon serve another root, and then the process takes that view. Each turn leaves
# one stale entry, which 300 other views have a tenth of a chance to push out. The first turn flushes the VM for its new code.
try_reused_views() {
	for roots in 1 600 $(seq 100 7 177); do
		in_guest g "ring $roots"
		in_guest g "views 511"
	done
}

all_exits() {
	traced exits guest-kernel guest-user
}

# KVM flushes when it joins a huge page again, which would hide the planted faults.
echo never >/sys/kernel/mm/transparent_hugepage/enabled

protect_old_without nothing
expect_workers g
ask_monitor g stop >/dev/null
expect "exits, as KVM counts them" "$(kvm_exits g)" "$(all_exits)"
user=$(traced instructions guest-user) loads=$(traced cr3-writes guest-kernel)
monitor g cont
sleep 0.4
ask_monitor g stop >/dev/null
# The guest changes task at each tick from user mode, of which it has at most 250 a second.
expect_range "loads of CR3 in 0.4 s" 5 120 $(($(traced cr3-writes guest-kernel) - loads))
expect_range "user instructions, of the 80 million" 8000000 80000000 $(($(traced instructions guest-user) - user))
expect "VMFUNCs by user mode" 0 "$(traced vmfuncs guest-user)"
monitor g cont
must in_guest g reuse-module
expect "and after one" 1 "$(traced vmfuncs guest-user)"

set_tracer counting
# Bochs' own TLB hides these two, so the guest's check passes.
without flushing
expect_finding stale-execute reuse_modules
expect "the guest's own check" 0x4 "$(in_guest g reuse-module)"
expect_finding stale-frame reuse_modules
stop_guest g

# Each task then runs on the same copy of a root, and nothing else flushes between them.
without root-flushing
boot_old g 1
must in_guest g self-map
must louver vm protect g --tracking cr3-targets
expect_finding stale-table expect_workers g
stop_guest g

without view-flushing
boot_hostile 1
must louver vm protect g
expect_finding stale-frame try_reused_views
stop_guest g

protect_old_without revoking
expect_finding user-in-kernel-view in_guest g reuse-module
stop_guest g
protect_old_without hiding trap
expect_finding user-in-kernel-view in_guest g exposure
stop_guest g

without nothing
boot_hostile 1
must louver vm protect g
set_tracer careless
expect_finding flag-write in_guest g "cycles 5"
