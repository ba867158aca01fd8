# shellcheck shell=dash disable=SC2154,SC2034
# Debian's kernels whose user mode runs on a copy of the root. Takes $kernel, $vcpus and $feature, and perhaps $tracking.

# Only the bzImage turns five levels on, and Linux does not boot with all of Bochs' Sapphire Rapids.
guest_image=vmlinuz cpu=host tracking=${tracking:-auto}
[ "$feature" != la57 ] || cpu=Nehalem,+la57
boot_linux g "$kernel" "$vcpus" -cpu "$cpu"
mark_log g
[ -z "$feature" ] || must in_guest g "grep -qw $feature /proc/cpuinfo"
expect_exposed g "probe exposure"
expect "the dry run" trap "$(louver vm protect g --tracking "$tracking" --dry-run --json | field mode)"
expect_refusal 3 "no gates for" louver vm protect g --tracking "$tracking" --mode gates

must louver vm protect g --tracking "$tracking"
expect "mode" trap "$(status_field g mode)"
expect_isolated g "probe exposure"
expect "VMFUNC" "refused=522 accepted=0 in-kernel-view=0" "$(in_guest g "probe vmfunc")"
must in_guest g "insmod /spare/*dummy.ko && probe int80 100 && probe faults 100 && probe processes 5 && probe ldt-switches 2"
must in_guest g "echo always >/sys/kernel/mm/transparent_hugepage/enabled && probe huge-pages 3"
[ "${kernel#no-}" = pae ] || must in_guest g "probe crossings"
expect_range "exits of ours in 2,000 system calls" 4000 6000 "$(exits_when_warm g "probe syscalls 2000")"

must louver vm unprotect g
expect_exposed g "probe exposure"
expect_clean_log g
