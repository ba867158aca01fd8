# shellcheck shell=dash
# The outer host of `lab/run --nested`. It runs the host proper on stock KVM, and gives it the two serial ports.

# shellcheck source=lab/host/tracer.sh
. /lab/tracer.sh

# The tracer sees only this KVM's shadow of the inner host's EPTs, and its rules do not hold for that.
set_tracer counting
cd /lab/outer || exit
insmod kvm.ko
insmod kvm-intel.ko nested=1
stty -F /dev/ttyS1 115200 raw -echo
stty -F /dev/ttyS0 -opost
# lab/run watches the console for the end of the script. If QEMU ends first, so does this process, and the host panics.
exec qemu-system-x86_64 -accel kvm -cpu host -smp "$(nproc)" -m "$(cat mebibytes)" -nodefaults -display none -no-reboot \
	-kernel vmlinux -initrd initrd -append "$(cat options)" -serial file:/dev/ttyS0 -serial file:/dev/ttyS1 \
	-drive file=/dev/sda,format=raw,index=0,snapshot=on -drive file=/dev/sdb,format=raw,index=1,snapshot=on
