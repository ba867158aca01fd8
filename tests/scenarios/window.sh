# shellcheck shell=dash disable=SC2154,SC2034
# The window makes way for memory and for devices. Takes $bits, the host's physical address bits.

DEVICE=/sys/bus/pci/devices/0000:00:10.0

window() {
	echo $(($(louver vm report g --json | field window)))
}

# little_endian NUMBER: as printf's escapes.
little_endian() {
	for shift in 0 8 16 24 32 40 48 56; do
		printf '\\%o' $((($1 >> shift) & 255))
	done
}

expect_window_gone_from() {
	[ "$(window)" != "$1" ] || fail "the window has not moved"
	expect_isolated g "probe exposure"
	expect_gates g
}

expect "the host's address bits" "$bits" "$(sed -n 's/^address sizes.*: \([0-9]*\) bits phys.*/\1/p' /proc/cpuinfo)"
boot_linux g 6.1 1 -cpu host,host-phys-bits=on -m "256,slots=1,maxmem=$(((1 << (bits - 30)) * 13 / 16))G" \
	-device virtio-rng-pci,addr=10,disable-legacy=on
must louver vm protect g
mark_log g

echo "A DIMM over the gates:"
was=$(window)
block=/sys/devices/system/memory/memory$(((was >> 27) + 1))
ask_monitor g "object_add memory-backend-ram,id=more,size=128M" >/dev/null
ask_monitor g "device_add pc-dimm,memdev=more,addr=$((was + (128 << 20)))" >/dev/null
must in_guest g "until [ -e $block ]; do sleep 0.1; done; grep -q online $block/state || echo online >$block/state"
must in_guest g "mount -t tmpfs -o size=200M none /tmp && dd if=/dev/zero of=/tmp/filler bs=1M count=140"
expect_range "pages of the DIMM's 32,768 that are left unwritten" 0 2000 \
	"$(in_guest g "awk '/zone +Normal/ { getline; print \$3 }' /proc/zoneinfo")"
expect_window_gone_from "$was"

# The device has one queue, and says so at 0x12 in BAR 4. Its BAR has no memslot.
for offset in 0 $((202 << 20)) $((256 << 20)) $(((1 << 30) - 16384)); do
	echo "A BAR at $offset in the window:"
	was=$(window)
	must in_guest g "printf '$(little_endian $((was + offset)))' | dd of=$DEVICE/config bs=8 seek=4 conv=notrunc"
	expect "the device's queues" 0x0001 "$(in_guest g "devmem $((was + offset + 0x12)) 16")"
	expect_window_gone_from "$was"
done
expect_clean_log g
