# shellcheck shell=dash disable=SC2154,SC2034
# A guest comes back from disk by way of a boot kernel at other addresses. Takes $resumes.

BOOT_ID="cat /proc/sys/kernel/random/boot_id"

truncate -s 256M /tmp/swap
guest_image=vmlinuz guest_options="pti=off hibernate=nocompress"
boot_linux g 6.1 1 -m 192 -drive file=/tmp/swap,format=raw,if=virtio
must in_guest g "load_modules /disk-modules && mkswap /dev/vda && swapon /dev/vda && echo reboot >/sys/power/disk"
must louver vm protect g
boot_id=$(in_guest g "$BOOT_ID") hidden=$(status_field g hidden_tables)

for resume in $(seq "$resumes"); do
	echo "Resume $resume:"
	must in_guest g "cat /sys/block/vda/dev >/sys/power/resume; echo disk >/sys/power/state"
	[ "$(answer g "$BOOT_ID")" != "$boot_id" ] || fail "no other kernel has booted"
	must louver vm protect g
	must in_guest g "load_modules /disk-modules && cat /sys/block/vda/dev >/sys/power/resume"
	expect "its boot_id" "$boot_id" "$(in_guest g "$BOOT_ID")"
	expect "its own check" "$ABSENT" "$(in_guest g "probe exposure")"
	expect "tracking" roots "$(status_field g tracking)"
	must louver vm protect g
	expect "tracking, and hidden tables" "reference $hidden" "$(status_field g tracking) $(status_field g hidden_tables)"
	expect_isolated g "probe exposure"
	expect_gates g
done
