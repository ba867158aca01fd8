# shellcheck shell=dash disable=SC2154,SC2034
# A guest that does its worst stays isolated, and costs the host no more than the docs say.
# Takes $rounds, and $lives, in each of which the guest ends itself at random.

# shellcheck source=tests/vm/scenarios/parts/abuse.sh
. /in/scenarios/parts/abuse.sh
# shellcheck source=tests/vm/scenarios/parts/leaks.sh
. /in/scenarios/parts/leaks.sh

# aim MITIGATIONS HITS: there is one hit for each instruction of the templates.
aim() {
	must louver vm protect g --mode gates --mitigate "$1"
	must in_guest g "aim $((rounds < 100 ? 74 : 1))"
	expect "breakpoints hit in the entry gates" "$2" "$(cut -d' ' -f1-6 /tmp/said)"
	expect_range "and in the exit gates" 30 1000 "$(said returns)"
	expect "mode after that" gates "$(status_field g mode)"
}

mark_memory
boot_hostile 1
for setting in gates:roots gates:reference trap:roots; do
	mode=${setting%:*} tracker=${setting#*:}
	for command in cycles self-maps mmio idts ldts msrs; do
		must louver vm protect g --mode "$mode" --tracking "$tracker"
		abuse "$command $rounds"
		expect_isolated g exposure
	done
	# More GiBs than the window has directories for.
	abuse "gdts 200"
	must louver vm protect g --mode "$mode" --tracking "$tracker"
	expect "a freed module page, refilled by DMA" 0x4 "$(in_guest g reuse-by-dma)"
	must in_guest g "freed-roots $rounds"
	expect "wrong reads of a freed root, refilled by DMA" 0 "$(said wrong)"
	abuse "freed-root-code $rounds"
	[ "$mode" = trap ] || abuse "views 511"
done

aim verw,bhb "interrupts=0x12 divide=0x12 fault=0x13 syscall=0xe sysenter=0xe bhb=0x1c"
aim none "interrupts=0x10 divide=0x10 fault=0x11 syscall=0x8 sysenter=0x8 bhb=0x0"

abuse "flood $FLOOD"
if [ "$(status_field g mbec)" = true ]; then
	expect "pages granted, with MBEC" 0 "$(status_field g executable_pages)"
else
	# The kernel's own text comes a few pages to a grant.
	expect_range "pages that it may run" $((MAX_GRANTS / 2)) $((MAX_GRANTS + 32)) "$(status_field g executable_pages)"
fi
for command in shake stretch shake; do
	abuse "$command"
done
must louver vm protect g --tracking cr3
abuse "flood $((MAX_GRANTS - 100))"
abuse crowd
expect_workers g
stop_guest g

# Past the bounds on known roots, on their tables and on their EPTs, and then on changes of the last entry.
boot_hostile 1
must louver vm protect g --mode gates
abuse "wide-roots 100"
abuse "roots 1100"
abuse "ring 900"
abuse "views 511"
expect "mode and tracking after that" "gates roots" "$(status_field g mode) $(status_field g tracking)"
abuse "last-entries 200"
expect "tracking, once no two roots end alike" cr3 "$(status_field g tracking)"
expect_isolated g exposure
stop_guest g

boot_hostile 2
must louver vm protect g --mode gates
must in_guest g "rewrites $rounds"
expect "rounds exposed, while another vCPU rewrites the returns" 0 "$(said exposed)"
reads=$(status_field g read)
must in_guest g "running-roots $rounds"
expect "wrong reads of the root that another vCPU is on" 0 "$(said wrong)"
# A round has two reads. One that is stepped exits twice, and one that has the root forgotten, once.
expect_range "exits for those" $((3 * rounds)) $((100 * rounds)) $(($(status_field g read) - reads))
expect_isolated g exposure
expect_workers g
stop_guest g

boot_hostile 1
for life in $(seq "$lives"); do
	must louver vm protect g --mode "$([ $((life % 4)) = 0 ] && echo trap || echo gates)" \
		--tracking "$([ $((life % 3)) = 0 ] && echo reference || echo roots)"
	must in_guest g "chaos $life"
	end_life 2>/dev/null
	expect "the guest's own check, after life $life" "$ABSENT" "$(in_guest g exposure)"
done
stop_guest g
expect_no_leak
