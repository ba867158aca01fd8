# shellcheck shell=dash disable=SC2154,SC2034
# Programs give the same result protected as not. Takes $kernel, $vcpus, $passes and $suite, and
# $only and $except, patterns for the names.
# A pass is a mode, with `+nmi` for a storm of NMIs.

NMIS_A_SECOND=250

list_selftests() {
	in_guest g "ls /tools/selftests"
}

# The exit status, and how many checks passed, failed and were skipped.
run_selftests() {
	in_guest g "cd /tmp; /tools/selftests/$1 >out 2>&1; echo status=\$? \
		\$(grep -oE '^(\[(OK|FAIL|SKIP)\]|ok |not ok )' out | sort | uniq -c)"
}

list_stressors() {
	in_guest g "stress-ng --stressors" | tr ' ' '\n'
}

run_stressors() {
	in_guest g "cd /tmp; stress-ng --$1 1 --$1-ops 2 --timeout 1 --verify --quiet >out 2>&1; echo status=\$?"
}

nmis() {
	in_guest g "awk '/^ *NMI:/ { print \$2 }' /proc/interrupts"
}

# run_all FILE
run_all() {
	local name
	for name in $names; do
		echo "$name $("run_$suite" "$name" | tail -n 1)"
	done | tee "$1"
}

guest_options="pti=off vsyscall=emulate"
boot_with_tools g "$kernel" "$vcpus" -m 512 -no-hpet -global kvm-pit.lost_tick_policy=discard
# The kernel reports each NMI of unknown cause.
must in_guest g "dmesg -n 1 && insmod /spare/*msr.ko && ip link set lo up"
names=$("list_$suite" | grep -E "${only:-.}" | grep -vE "${except:-^$}")
run_all /tmp/unprotected
expect_range "$suite that pass unprotected" $(($(wc -l </tmp/unprotected) / 2 + 1)) 1000 \
	"$(grep -c ' status=0' /tmp/unprotected)"

for this in $passes; do
	must louver vm protect g --mode "${this%+nmi}"
	before=$(nmis)
	[ "$this" = "${this%+nmi}" ] || must in_guest g "probe nmis $NMIS_A_SECOND"
	run_all /tmp/protected
	if [ "$this" != "${this%+nmi}" ]; then
		must in_guest g "probe nmis 0"
		expect_range "NMIs meanwhile" 100 100000000 $(($(nmis) - before))
	fi
	diff /tmp/unprotected /tmp/protected || fail "$this: the results differ"
	pass "$this: $(wc -l </tmp/protected) $suite give the same results"
	expect "mode after them" "${this%+nmi}" "$(status_field g mode)"
	expect_isolated g "probe exposure"
done
