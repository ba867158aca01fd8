# shellcheck shell=dash disable=SC2154,SC2034
# What large guests and drivers in user mode depend on: pages of 1 GiB, KVM's fast faults, and MMIO.

device_read() {
	answer g "probe mmio 10" | number read
}

# Linux leaves the last two GiB alone, and so lets devmem reach them.
touch_giant_pages() {
	expect "words in its second and third GiB" "0x0000000$1 0x0000000$1" "$(in_guest g \
		"for at in 0x50000000 0x90000000; do devmem \$at 32 $1 && devmem \$at; done | xargs")"
}

guest_options="pti=off iomem=relaxed mem=256M"
# Without prealloc the host clears each GiB at its first use, and the guest warns of so long a stall.
boot_linux g 6.1 1 -m 3072 -object memory-backend-memfd,id=ram,size=3G,hugetlb=on,hugetlbsize=1G,prealloc=on -machine memory-backend=ram
mark_log g
touch_giant_pages 1
expect "pages of 1 GiB in stock KVM's EPT" 2 "$(kvm_stat g pages_1g)"
plain_read=$(device_read)

must louver vm protect g --mode gates
touch_giant_pages 2
expect "the same with both views" 6 "$(kvm_stat g pages_1g)"
expect_isolated g "probe exposure"
expect_range "instructions of a process's MMIO, which were $plain_read" 1 $((plain_read * 3 / 2)) "$(device_read)"

before=$(kvm_stat g pf_fast)
log_dirty_pages g
touch_giant_pages 3
must in_guest g "probe faults 500 && probe processes 20"
expect_range "fast faults while its dirty pages are logged" 20 1000000 $(($(kvm_stat g pf_fast) - before))
expect_isolated g "probe exposure"
expect_clean_log g
stop_guest g

echo "With a dirty ring, MMIO takes KVM's whole page fault:"
guest_accelerator=kvm,dirty-ring-size=1024 boot_linux g 6.1 1
must louver vm protect g --mode gates
log_dirty_pages g
expect_range "instructions of a process's MMIO" 1 1000000 "$(device_read)"
expect_isolated g "probe exposure"
