# shellcheck shell=dash disable=SC2154,SC2034
# The self-test fails without each defence that it claims to check. Takes $controls, as words DEFENCE:CHECK[,CHECK].

# shellcheck source=tests/vm/scenarios/parts/without.sh
. /in/scenarios/parts/without.sh

is_nested || set_tracer counting
must louver vm self-test
for control in $controls; do
	if [ "${control%:*}" = vmfunc ]; then
		without nothing
		echo Y >/sys/module/kvm_intel/parameters/refuses_vmfunc
	else
		without "${control%:*}"
	fi
	expect "the self-test's status" 3 "$(status_of louver vm self-test)"
	expect_said "^FAILED: "
	expect "the checks that fail" "${control#*:}" "$(sed -n 's/^\([a-z-]*\) .* FAILED.*/\1/p' /tmp/said | paste -sd,)"
	echo N >/sys/module/kvm_intel/parameters/refuses_vmfunc
done
without nothing
must louver vm self-test
