# shellcheck shell=bash disable=SC2154
# For `lab/run --nested`: Bochs boots an outer host on stock KVM, and that boots the host proper from the same disks.

# shellcheck disable=SC2034
OUTER_MIB=512

# add_outer_host TREE MIB: what lab/host/outer.sh needs, for a host proper with that much memory.
add_outer_host() {
	local outer=$1/lab/outer
	mkdir "$outer"
	extract_boot_files "$outer"
	(cd "$outer" && unpack_vmlinux . && rm vmlinuz)
	echo "$2" >"$outer/mebibytes"
	unpack_stock_modules "$outer"
}
