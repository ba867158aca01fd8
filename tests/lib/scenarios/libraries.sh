# shellcheck shell=dash disable=SC2154,SC2086
# The tests of protected libraries, on Debian's own kernel. Takes $backend and $modules.

echo daemon:x:1:1::/:/bin/false >>/etc/passwd
chmod 666 /dev/kvm
# libp11's wrappers were made where /bin is /usr/bin.
[ ! -e /bin/sed ] || ln -s /bin/sed /usr/bin
# A cell's program runs in the first view, which to the tracer is a kernel's.
[ $backend != vmfunc ] || set_tracer counting
case $modules in *test_copies*)
	# What a library has lent goes to a disk.
	modprobe -a loop ext4
	truncate -s 400M /tmp/disk.img
	mke2fs -F /tmp/disk.img >/dev/null
	mkdir -p /var/tmp
	busybox mount -t ext4 -o loop /tmp/disk.img /var/tmp
	chmod 1777 /var/tmp
	;;
esac
modprobe overlay
# A device's memory is pinned.
ulimit -l unlimited
cd /in/library-tests || exit
export LOUVER_BACKEND=$backend LOUVER_STAGE=/in/libraries LOUVER_DEADLINE=3000 LOUVER_KILLS="${kills:-20}"
python3 -B -m unittest -v $modules || fail "the tests of $backend"
if [ $backend = vmfunc ]; then
	for kind in stale-frame stale-execute stale-table flag-write; do
		expect "findings of $kind" 0 "$(findings $kind)"
	done
fi
