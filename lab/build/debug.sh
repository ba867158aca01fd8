# shellcheck shell=bash disable=SC2154
# The debug host's kernel: the source of Debian's, with lab/host/debug.config.

build_debug_kernel() {
	local config=$PWD/debug.config missing here=$PWD
	cp "$root/lab/host/debug.config" "$config"
	# Linux 7 has no voluntary preemption on x86, and KVM's interrupt controllers are an option there.
	[[ $host_series == 6.12 ]] || sed -i 's/PREEMPT_VOLUNTARY/PREEMPT_LAZY/; $a CONFIG_KVM_IOAPIC=y' "$config"
	with_series "$host_series" unpack_source "$host_series" "$host_release"
	tar xf "usr/src/linux-source-$host_series.tar.xz"
	cd "linux-source-$host_series" || return
	with_compiler make KCONFIG_ALLCONFIG="$config" allnoconfig
	# Kconfig drops, in silence, an option that lacks what it depends on.
	missing=$(grep ^CONFIG "$config" | grep -vxFf .config) && die "not in effect: $missing"
	with_compiler make -j"$(nproc)" bzImage modules
	with_compiler make INSTALL_MOD_PATH="$here" modules_install
	with_compiler make run-command KBUILD_RUN_COMMAND="scripts/package/install-extmod-build $here/headers"
	cp .config "$here/headers"
	cp arch/x86/boot/bzImage "$here/vmlinuz"
	cp include/config/kernel.release "$here/release"
	cd .. && rm -r usr "linux-source-$host_series" lib/modules/*/build
	ln -s "$host_kernel/source" source
}

# After need_host_kernel, makes this the host's kernel instead.
# shellcheck disable=SC2034
need_debug_kernel() {
	local directory
	directory=$cache/linux-debug-$(digest "${BASH_SOURCE[0]}" "$root/lab/host/debug.config" "$host_kernel/release")
	need_tools bc bison flex libelf-dev
	cached "$directory" "building the debug host's kernel (10 to 30 minutes)" build_debug_kernel
	host_kernel=$directory host_release=$(<"$directory/release") built=$built-debug
}
