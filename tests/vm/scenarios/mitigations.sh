# shellcheck shell=dash disable=SC2154,SC2034
# Each mitigation runs on every crossing, and only if asked for. The processor must be open to MDS
# and BHI, and have the microcode.

# shellcheck source=tests/vm/scenarios/parts/crossings.sh
. /in/scenarios/parts/crossings.sh

# mitigate MODE LIST
mitigate() {
	echo "$1, $2:"
	must louver vm protect g --mode "$1" --mitigate "$2"
	# NMIs land in the gates, which the host then finishes or undoes.
	watch_crossings survive_nmis g 100
}

guest_patience=20
boot_old g 1
make_nice g
for mode in gates trap; do
	mitigate $mode verw
	expect "returns without VERW" 0 $without_verw
	expect "entries without the BHB sequence" $entries $without_bhb
	# The host has fences of its own, so the trap path has no such control.
	[ $mode = trap ] || expect_range "entries without a fence" $((entries * 8 / 10)) $entries $without_fence

	mitigate $mode bhb
	expect "entries without the BHB sequence" 0 $without_bhb
	expect "returns without VERW" $returns $without_verw

	mitigate $mode fence
	expect "entries without a fence" 0 $without_fence
	expect "entries without the BHB sequence" $entries $without_bhb
done

must louver vm protect g --mitigate none --json
expect "with none" "false none" "$(mitigation verw applied) $(mitigation verw cover)"
must louver vm protect g --dry-run --json
expect "by the dry run" "true false" "$(mitigation verw applied) $(mitigation bhb applied)"
must louver vm protect g
must louver vm status g --json
expect "mode" gates "$(field mode </tmp/said)"
expect "VERW, by default" "true full" "$(mitigation verw applied) $(mitigation verw cover)"
expect "the BHB sequence, on a host without Meltdown" "false none" "$(mitigation bhb applied) $(mitigation bhb cover)"
expect "those that it lists" "verw bhb ibrs ssbd" "$(pick mitigations </tmp/said | while read -r each; do echo "$each" | field name; done | xargs)"
must louver vm protect g --mitigate verw,bhb --json
expect "on request, with the IBRS that it needs" "true partial true" \
	"$(mitigation bhb applied) $(mitigation bhb cover) $(mitigation ibrs applied)"
watch_crossings survive_nmis g 100
expect "crossings without either" "0 0" "$without_verw $without_bhb"
expect_isolated g exposure
expect_workers g

must louver vm unprotect g --json
expect "after unprotect" "false none" "$(mitigation verw applied) $(mitigation verw cover)"
