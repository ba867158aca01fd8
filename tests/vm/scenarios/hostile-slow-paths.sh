# shellcheck shell=dash disable=SC2154,SC2034
# The hostile guest on the paths of slow-paths.sh: a process's MMIO, pages of 1 GiB, and KVM's fast faults.

# shellcheck source=tests/vm/scenarios/parts/abuse.sh
. /in/scenarios/parts/abuse.sh
# shellcheck source=tests/vm/scenarios/parts/leaks.sh
. /in/scenarios/parts/leaks.sh

ROUNDS=9

mark_memory
for setting in gates:roots gates:reference trap:roots; do
	echo "$setting:"
	boot_hostile 1 -m 3072 -object memory-backend-memfd,id=ram,size=3G,hugetlb=on,hugetlbsize=1G,prealloc=on -machine memory-backend=ram
	must in_guest g "devices $ROUNDS"
	expect "rounds exposed, unprotected" $ROUNDS "$(said exposed)"
	plain_sum=$(said sum)
	must in_guest g "write-in-gib 1"
	must in_guest g "link-in-gib 1"
	expect "a table in a page of 1 GiB is exposed, unprotected" 1 "$(said exposed)"

	must louver vm protect g --mode "${setting%:*}" --tracking "${setting#*:}"
	abuse "devices $ROUNDS"
	expect "what comes of a process's MMIO" "$plain_sum" "$(said sum)"

	before=$(kvm_stat g pages_1g)
	must in_guest g "write-in-gib 2"
	expect "pages of 1 GiB that a process's write adds to the two views" 2 $(($(kvm_stat g pages_1g) - before))
	abuse "link-in-gib 2"
	expect_isolated g exposure

	before=$(kvm_stat g pf_fast)
	log_dirty_pages g
	for command in devices cycles self-maps idts ldts freed-root-code; do
		abuse "$command $ROUNDS"
	done
	expect_range "fast faults while its dirty pages are logged" 1 1000000 $(($(kvm_stat g pf_fast) - before))
	expect_isolated g exposure
	expect_workers g
	stop_guest g
done
expect_no_leak
