# shellcheck shell=dash
# For scripts on the emulated host: starts the guests of `--add build/guests`,
# and talks to them. A guest's files are $guest_files/NAME.*.

# The benchmarks also run on a real host, where these lie elsewhere.
: "${guest_files:=/tmp}" "${guest_images:=/in/guests}"

# start_qemu NAME VCPUS [QEMU-ARG]...
start_qemu() {
	local name=$1 vcpus=$2
	shift 2
	rm -f "$guest_files/$name".*
	mkfifo "$guest_files/$name.shell.in" "$guest_files/$name.shell.out" "$guest_files/$name.monitor.in"
	touch "$guest_files/$name.monitor.out" "$guest_files/$name.console"
	qemu-system-x86_64 -name "guest=$name" -accel "${guest_accelerator:-kvm}" -cpu host -smp "$vcpus" -m 256 \
		-nodefaults -display none -monitor "pipe:$guest_files/$name.monitor" \
		-chardev "pipe,id=shell,path=$guest_files/$name.shell" "$@" 2>>"$guest_files/$name.console" &
	echo $! >"$guest_files/$name.pid"
}

# start_with_shell NAME VCPUS [QEMU-ARG]...: with the devices that lab/guest/init talks through.
start_with_shell() {
	start_qemu "$@" -chardev "file,id=console,path=$guest_files/$1.console,append=on" -serial chardev:console \
		-device virtio-serial-pci -device virtserialport,chardev=shell
}

# start_linux NAME KERNEL VCPUS [QEMU-ARG]...: $guest_options replaces `pti=off`,
# and $guest_image may be `vmlinuz`, which boots slower but has KASLR.
start_linux() {
	local name=$1 kernel=$guest_images/$2 vcpus=$3 image
	shift 3
	image=$kernel/${guest_image:-vmlinux}
	[ -e "$image" ] || image=$kernel/vmlinuz
	start_with_shell "$name" "$vcpus" -kernel "$image" -initrd "$kernel/initrd" \
		-append "console=ttyS0 quiet cryptomgr.notests ${guest_options:-pti=off}" "$@"
}

# start_test_kernel NAME GUEST VCPUS [QEMU-ARG]...: one of the lab's own kernels.
start_test_kernel() {
	local name=$1 kernel=$guest_images/$2/kernel vcpus=$3
	shift 3
	start_qemu "$name" "$vcpus" -kernel "$kernel" -serial chardev:shell \
		-global kvm-pit.lost_tick_policy=discard "$@"
}

# start_mach NAME KERNEL PROGRAM [QEMU-ARG]...: the program prints to NAME.console, and QEMU ends with it.
start_mach() {
	local name=$1 kernel=$guest_images/$2 program=$3
	shift 3
	# shellcheck disable=SC2016 # Mach expands these
	start_qemu "$name" 1 -kernel "$kernel/kernel" -append console=com0 -no-reboot \
		-initrd "$kernel/programs/$program "'${host-port} ${device-port} $(task-create) $(task-resume)' \
		-chardev "file,id=console,path=$guest_files/$name.console,append=on" -serial chardev:console "$@"
}

# boot_old NAME VCPUS: the test kernel with the layout of Linux before 4.15.
boot_old() {
	start_test_kernel "$1" old "$2"
	await_guest "$1"
}

# await_guest NAME: prints the guest's answer and returns its status.
await_guest() {
	local line
	# shellcheck disable=SC3045 # busybox has it
	while read -r -t "${guest_patience:-300}" line; do
		case $line in
		# The guest's kernel has cut in with its last words.
		guest-status=*[!0-9]*) echo "$line" ;;
		guest-status=?*) return "${line#*=}" ;;
		?*) echo "$line" ;;
		esac
	done <>"$guest_files/$1.shell.out"
	echo "guest $1 does not answer" >&2
	cat "$guest_files/$1.console" >&2
	return 124
}

boot_linux() {
	start_linux "$@"
	await_guest "$1"
}

# boot_with_tools NAME KERNEL VCPUS [QEMU-ARG]...: needs `--add build/disks`.
boot_with_tools() {
	boot_linux "$@" -drive file=/in/disks/tools.img,format=raw,if=virtio,readonly=on
	in_guest "$1" mount_tools
}

# in_guest NAME COMMAND
in_guest() {
	echo "$2" 1<>"$guest_files/$1.shell.in"
	await_guest "$1"
}

# monitor NAME COMMAND: QEMU's answers pile up in NAME.monitor.out.
monitor() {
	echo "$2" 1<>"$guest_files/$1.monitor.in"
}

# ask_monitor NAME COMMAND: waits for the answer. A second command marks its end.
ask_monitor() {
	local answers="$guest_files/$1.monitor.out" start
	start=$(stat -c %s "$answers")
	monitor "$1" "$2"
	monitor "$1" "print /u 0x1234567"
	until tail -c "+$((start + 1))" "$answers" | grep -q $((0x1234567)); do sleep 0.05; done
	tail -c "+$((start + 1))" "$answers" | tr -d '\r'
}

stop_guest() {
	local pid
	pid=$(cat "$guest_files/$1.pid")
	kill "$pid"
	wait "$pid" || true
} 2>/dev/null

# kvm_exits NAME: KVM's own count.
kvm_exits() {
	cat "/sys/kernel/debug/kvm/$(cat "$guest_files/$1.pid")"-*/exits
}

# use_modules DIRECTORY: loads the kvm.ko and kvm-intel.ko there.
use_modules() {
	rmmod kvm_intel kvm
	insmod "$1/kvm.ko"
	insmod "$1/kvm-intel.ko"
}
