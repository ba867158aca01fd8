# shellcheck shell=dash disable=SC2034,SC2154
# A process sees the same of each instruction that Louver emulates as it does unprotected.
# Takes $cpu, a model of QEMU's: KVM itself emulates descriptor instructions for a guest with UMIP.

# KVM drops all its mappings when this changes, so the next #GP finds the GDT unmapped.
empty_views() {
	for setting in force off; do
		echo $setting >/sys/module/kvm/parameters/nx_huge_pages
		sleep 0.01
	done
}

# Otherwise a neighbour's fault would map the GDT too.
echo never >/sys/kernel/mm/transparent_hugepage/enabled

boot_linux g 6.1 1 -cpu "$cpu"
must in_guest g "probe emulated"
mv /tmp/said /tmp/unprotected
expect "cases, on $cpu" 287 "$(grep -c memory= /tmp/unprotected)"
for mode in trap gates; do
	must louver vm protect g --mode $mode
	must in_guest g "probe emulated"
	diff -U0 /tmp/unprotected /tmp/said || fail "a process can tell $mode from no protection"
	expect_range "instructions that Louver took, with $mode" 100 100000 "$(status_field g descriptor)"
	must louver vm unprotect g
done

must in_guest g "probe port >/dev/null 2>&1 &"
must louver vm protect g --mode gates
for _ in $(seq 20); do
	empty_views
done
expect "processes that have gone on using their port" 1 "$(in_guest g "pidof probe | wc -w")"
