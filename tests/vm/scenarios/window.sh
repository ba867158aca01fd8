# shellcheck shell=dash disable=SC2154,SC2034,SC2016
# Memory and devices work wherever the guest puts them. Takes $bits, the host's physical address bits.

# shellcheck source=tests/vm/scenarios/parts/attend.sh
. /in/scenarios/parts/attend.sh

RNG=/sys/bus/pci/devices/0000:00:10.0 SHARED=/sys/bus/pci/devices/0000:00:11.0
# The GiB that firmware is least likely to use, which makes it the obvious one to borrow.
REMOTE=$(((3 << (bits - 2)) - (1 << 30)))
WINDOW=$((0xfee01000)) WINDOW_END=$((0xfef00000))
WITH_SHARED="-object memory-backend-file,id=shared,size=64K,mem-path=/tmp/shared,share=on -device ivshmem-plain,memdev=shared,addr=11"

# little_endian NUMBER: as printf's escapes.
little_endian() {
	for shift in 0 8 16 24 32 40 48 56; do
		printf '\\%o' $((($1 >> shift) & 255))
	done
}

# move_bar DEVICE BAR ADDRESS
move_bar() {
	must in_guest g "printf '$(little_endian "$3")' | dd of=$1/config bs=8 seek=$((2 + $2 / 2)) conv=notrunc"
}

# The device has one queue, and says so at 0x12 in BAR 4, which has no memslot.
expect_registers_at() {
	move_bar $RNG 4 "$1"
	expect "the queues of a device at $(printf %#x "$1")" 0x0001 "$(in_guest g "devmem $(($1 + 0x12)) 16")"
}

expect_memory_at() {
	move_bar $SHARED 2 "$1"
	expect "a word of a device's memory at $(printf %#x "$1")" 0x12345678 \
		"$(in_guest g "devmem $1 32 0x12345678 && devmem $1 32")"
}

expect_protected() {
	expect_isolated g "probe exposure"
	expect_gates g
}

expect "the host's address bits" "$bits" "$(sed -n 's/^address sizes.*: \([0-9]*\) bits phys.*/\1/p' /proc/cpuinfo)"
# shellcheck disable=SC2086 # several words
boot_linux g 6.1 1 -cpu host,host-phys-bits=on -m "256,slots=1,maxmem=$(((1 << (bits - 30)) * 13 / 16))G" \
	-device virtio-rng-pci,addr=10,disable-legacy=on $WITH_SHARED
must louver vm protect g
mark_log g

for offset in 0 $((17 << 12)) $((2 << 20)) $((202 << 20)) $((204 << 20)) $((512 << 20)); do
	expect_registers_at $((REMOTE + (offset & ~0x3fff)))
done
echo "Beside the window, where each vCPU has its own copy of KVM's entries:"
expect_registers_at $WINDOW_END
expect_registers_at $((0xfed80000))
expect_memory_at $WINDOW_END
truncate -s 0 /tmp/shared
truncate -s 64K /tmp/shared
expect "that word, once the host has taken its page away" 0x00000000 "$(in_guest g "devmem $WINDOW_END 32")"
must in_guest g "devmem $WINDOW_END 32 0x64636261"
expect "what the host finds on the new page" abcd "$(head -c 4 /tmp/shared)"
expect_memory_at $((0xfee00000 - 0x10000))
expect_registers_at $WINDOW_END
echo "On the window, where the interrupt range hides it:"
move_bar $SHARED 2 $((WINDOW + 0xf000))
expect_protected

echo "A DIMM:"
block=/sys/devices/system/memory/memory$((REMOTE >> 27))
ask_monitor g "object_add memory-backend-ram,id=more,size=128M" >/dev/null
ask_monitor g "device_add pc-dimm,memdev=more,addr=$REMOTE" >/dev/null
must in_guest g "until [ -e $block ]; do sleep 0.1; done; grep -q online $block/state || echo online >$block/state"
must in_guest g "mount -t tmpfs -o size=200M none /tmp && dd if=/dev/zero of=/tmp/filler bs=1M count=140"
expect_range "pages of the DIMM's 32,768 that are left unwritten" 0 2000 \
	"$(in_guest g "awk '/zone +Normal/ { getline; print \$3 }' /proc/zoneinfo")"
expect_protected
expect_clean_log g
stop_guest g

echo "RAM in the window's GiB, whose huge pages each vCPU has its own entries for:"
boot_linux g 6.1 1 -m 3200 -object memory-backend-ram,id=ram,size=3200M,reserve=off -machine memory-backend=ram
must louver vm protect g
sum=$(in_guest g "head -c 8000000 /dev/urandom | tee /tmp/file | md5sum")
log_dirty_pages g
expect "a file, and its copy while dirty pages are logged" "$sum" "$(in_guest g "cp /tmp/file /tmp/copy; md5sum </tmp/copy")"
must in_guest g "grep -E -e '-c7f[0-9a-f]{5} : System RAM' /proc/iomem"
expect_protected
stop_guest g

echo "Without an APIC there is no interrupt range, and a memslot can take the window:"
# shellcheck disable=SC2086 # several words
boot_linux g 6.1 1 -cpu host,-apic $WITH_SHARED
must louver vm protect g
expect_memory_at $((WINDOW + 0xf000))
expect "status" "1 exposed" "$(status_of louver vm status g --json) $(field state </tmp/said)"
expect_said "keeps for interrupts"
expect_memory_at $WINDOW_END
must louver vm protect g
expect_protected
