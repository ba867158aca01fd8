# shellcheck shell=dash disable=SC2034,SC2154
# Counts what protection adds to the crossings and switches of a Linux guest, g.

# The kernel's own flush after a fault takes 12 more instructions on one vCPU than on the other.
COSTS="taskset 1 probe instructions"

# expect_added WHAT KIND LEAST MOST: by `probe instructions`, in /tmp/said and in $plain_costs.
expect_added() {
	local plain
	plain=$(echo "$plain_costs" | number "$2")
	expect_range "instructions added to the $plain of $1" "$3" "$4" $(($(number "$2" </tmp/said) - plain))
}

# boot_for_costs KERNEL VCPUS: with the cheapest switches that it can have. Where KVM emulates UMIP, LLDT exits anyway.
boot_for_costs() {
	guest_options=mitigations=off
	boot_linux g "$1" "$2" -cpu host,-umip
}

ldt_switch() {
	answer g "taskset 1 probe ldt-switches 20" | number switch
}

# expect_cheap_ldt_switch PLAIN-COST
expect_cheap_ldt_switch() {
	expect_range "instructions of a switch to or from an LDT, which were $1" "$1" $((2 * $1)) "$(ldt_switch)"
}
