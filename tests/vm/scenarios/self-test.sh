# shellcheck shell=dash disable=SC2154
# The self-test passes on this host, and its figures are those that the other scenarios count. Takes $cet, if KVM offers that.

# ticks CROSSING KIND
ticks() {
	field timings </tmp/report | field "$1" | field "$2"
}

must louver check
expect_said "^self-test  not run"
must louver vm self-test
cat /tmp/said
expect "the check of CET" "${cet:-absent}" "$(sed -n 's/^cet  *\(ok\)\(  *ok\)\{3\}\(  *-\)\{0,1\}$/\1/p' /tmp/said | grep . || echo absent)"
must louver vm self-test --json
mv /tmp/said /tmp/report
expect "its verdict" true "$(field passed </tmp/report)"
checks=34
[ -z "${cet-}" ] || checks=$((checks + 4))
! grep -qw ibrs /proc/cpuinfo || checks=$((checks + 3))
expect "checks in all settings" $checks "$(fields check </tmp/report | wc -w)"
expect "what holds the module afterwards" 0 "$(cat /sys/module/kvm_intel/refcnt)"
must louver check
expect_said "^self-test  passed"

if is_nested; then
	expect_said "^warning .* itself a VM"
	expect "that it is nested" true "$(field nested </tmp/report)"
	# Here each VMFUNC is an exit, but only to the outer host.
	for crossing in system_call interrupt; do
		expect_range "instructions of a $crossing with gates" 1000 "$(ticks $crossing trap)" "$(ticks $crossing gates)"
	done

	echo "Under a hypervisor that made trap mode the faster:"
	boot_old g 1
	must louver vm protect g --dry-run --json
	expect "the mode here" gates "$(field mode </tmp/said)"
	sed -i 's/"trap": [0-9]*/"trap": 1/' /var/lib/louver/self-test/*.json
	must louver vm protect g --json
	expect "the mode there" trap "$(field mode </tmp/said)"
	expect_said "has found trap mode faster"
	must louver vm protect g --mode gates
	stop_guest g
elif [ "$(nproc)" = 1 ]; then
	expect_range "instructions that gates add to a system call" 2 16 $(($(ticks system_call gates) - $(ticks system_call plain)))
	expect_range "and to an interrupt" 2 40 $(($(ticks interrupt gates) - $(ticks interrupt plain)))
	expect "writes to CR3" 2 $(($(ticks system_call kpti) - $(ticks system_call plain)))
	expect_range "instructions of a system call in trap mode" 500 20000 "$(ticks system_call trap)"
fi
