# shellcheck shell=bash disable=SC2154
# What the rows of tests/suites.sh run. Each has a directory of its own, $scratch.

promtool() {
	cached "$cache/prometheus" "fetching promtool" unpack . prometheus
	"$cache/prometheus/usr/bin/promtool" "$@"
}

build_kvm_selftests() {
	local source=linux-source-$host_series
	with_series "$host_series" unpack . "$source"
	tar xf "usr/src/$source.tar.xz"
	make -C "$source" -j"$(nproc)" headers
	make -C "$source/tools/testing/selftests/kvm" -j"$(nproc)"
	mkdir kvm-selftests
	find "$source/tools/testing/selftests/kvm" -type f -executable ! -name '*.sh' -exec install -s -t kvm-selftests {} +
	rm -r usr "$source"
}

# linux KERNEL VCPUS CPU HOST-CPUS CYCLES
linux() {
	start "linux-$1-$2vcpu-$3-$4cpu" in_lab linux "kernel=$1 vcpus=$2 cycles=$5" "$1" \
		--cpu "$3" --cpus "$4" --package diffutils
}

# old_kernel VCPUS CPU HOST-CPUS
old_kernel() {
	start "old-kernel-$1vcpu-$2-$3cpu" in_lab old-kernel "vcpus=$1" old --cpu "$2" --cpus "$3"
}

# debian KERNEL CPU APICV WAY...
debian() {
	local ways="${*:4}" needed=$1 packages=()
	[[ ! $ways =~ seabios|ovmf ]] || needed+=" boot-disk" packages=(--package ovmf)
	start "debian-$1-$2-${ways// /-}" in_lab debian "kernel=$1 apicv=$3 ways='$ways'" "$needed" \
		--cpu "$2" "${packages[@]}"
}

# session CPU SETTINGS
session() {
	start "session-$1" in_lab session "$2" 6.1 --cpu "$1" --add "$root/packaging/policy.toml"
}

# self_test CPU HOST-CPUS
self_test() {
	local cet=
	[[ $1 != sapphire || $host_series == 6.12 ]] || cet=ok
	start "self-test-$1-$2cpu" in_lab self-test "cet=$cet" old --cpu "$1" --cpus "$2"
}

# self_test_controls CPU DEFENCE:CHECK...
self_test_controls() {
	start "self-test-controls-$1" with_controls self-test-controls "controls='${*:2}'" old --cpu "$1"
}

# forcing_daemon CPU
forcing_daemon() {
	start "forcing-daemon-$1" with_controls forcing-daemon "" old --cpu "$1" --package util-linux
}

# same_results NAME SETTINGS
same_results() {
	start "$1" in_lab same-results "kernel=6.12 $2" "6.12 tools-disk"
}

# The modules that take defences out, and Debian's own.
with_controls() {
	in_lab "$@" --add "$built/controls" --add "$built/stock"
}

# with_fuzzer COMMAND...: one that takes the options of lab/run.
with_fuzzer() {
	exclusively fuzzer build_ioctl_fuzzer && "$@" --add "$build/fuzz-ioctls"
}

# Nothing else builds these, or runs the decoder under its sanitizer.
fuzz_briefly() {
	local fuzzer
	for fuzzer in planner libraries calls ghosts; do
		FUZZ_SEED=1 FUZZ_SECONDS=10 "$here/fuzz" $fuzzer || return
	done
}

on_debug_host() {
	need_debug_kernel && need_controls && in_lab "$@" --host debug --add "$built/controls"
}

# kvm_selftests LETTERS: those whose names start with one.
kvm_selftests() {
	local directory=$cache/kvm-selftests-$host_series
	cached "$directory" "building KVM's selftests" build_kvm_selftests &&
		with_controls kvm-selftests "only='^[$1]'" old --add "$directory/kvm-selftests"
}

# host_memory BACKING HOST CPU HOST-CPUS
host_memory() {
	start "host-memory-$1-$2-$3-$4cpu" in_lab host-memory "backing=$1 vcpus=$4" 6.1 \
		--host "$2" --cpu "$3" --cpus "$4"
}

daemon() {
	local page
	in_lab daemon "" old --add "$root/packaging/libvirt-hook" || return
	page=$(sed -n 's/^metrics: //p' "$logs/daemon.log")
	[[ $page == *louver_vm_exits_total* ]] && promtool check metrics <<<"$page" &&
		promtool test rules "$here/vm/alerts.yml"
}

# packages SUITE [SERIES]
packages() {
	exclusively deb make -C "$root" deb && "$here/vm/packages.sh" "$1" "${2:-6.12}" &&
		in_lab installed "" old --system "$build/systems/$1-${2:-6.12}-dkms"
}

# With the key of the system that packages-trixie has left, and then with a stranger's.
secure_boot() {
	local system=$build/systems/trixie-6.12-dkms
	[[ -e $system/dkms.der ]] || die "run packages-trixie first"
	openssl req -new -x509 -newkey rsa:2048 -nodes -subj /CN=stranger -keyout "$scratch/key" -outform DER -out "$scratch/other.der" &&
		in_lab secure-boot modules=ours old --cpu tcg --cpus 2 --system "$system" --secure-boot "$system/dkms.der" &&
		in_lab secure-boot modules=stock old --cpu tcg --cpus 2 --system "$system" --secure-boot "$scratch/other.der"
}

from_git() {
	cargo install --quiet --locked --git "file://$root" --root "$build/from-git" louver &&
		in_lab from-git "" old --add "$build/from-git"
}

# need_system NAME [PACKAGE-FILE]...: Debian 12. The modules' package is what packages-bookworm has left.
need_system() {
	[[ $(echo "$build"/deb/louver-modules-*deb12*.deb) != *'*'* ]] || die "run packages-bookworm first"
	rm -rf "$build/systems/$1"
	"$root/lab/build-system" bookworm "$build/systems/$1" "${@:2}"
}

libvirt() {
	need_system prebuilt "$build"/deb/louver{_*,-modules-*deb12*}.deb &&
		in_lab libvirt "" old --system "$build/systems/prebuilt"
}

roll_out() {
	rm -rf "$build/systems/deb"
	need_system stock && install -D -m 644 -t "$build/systems/deb" "$build"/deb/louver{_*,-modules-*deb12*}.deb &&
		on_pair roll-out "" old --system "$build/systems/stock" --add "$build/systems/deb" --add "$root/packaging/ansible"
}

# with_libraries SCENARIO SETTINGS [OPTION]...
with_libraries() {
	"$here/lib/stage" && { [[ $2 != *outside* ]] || "$here/lib/fetch-suites"; } &&
		exclusively libraries cp -a "$build/libraries" "$scratch" &&
		in_lab "$1" "$2" old --add "$scratch/libraries" "${@:3}"
}

library_counts() {
	local packages
	read_packages "$here/lib/packages"
	with_libraries library-counts "" --cpu icelake --mips 2000 "${packages[@]/#/--package=}"
}

# library_tests BACKEND MODULES [SETTINGS] [OPTION]...: only Bochs has VMFUNC, and TCG is faster.
library_tests() {
	local cpu=tcg packages
	[[ $1 != vmfunc ]] || cpu=haswell
	read_packages "$here/lib/packages"
	packages+=(coreutils dash)
	[[ $2 != *outside* ]] || packages+=(libpython3.11-testsuite libcppunit-1.15-0 libtcl8.6 opensc bash grep sed diffutils findutils procps)
	[[ $2 != card ]] || packages+=("librte-net-e1000-$(dpdk_version)")
	[[ ! $2 =~ test_files|pku_guards ]] || packages+=(util-linux mount libc-bin)
	install -D -m 644 -t "$scratch/library-tests" "$here"/lib/*.{py,toml}
	with_libraries libraries "backend=$1 modules='$2' ${3-}" --cpu $cpu --memory 4096 --add "$scratch/library-tests" \
		"${packages[@]/#/--package=}" "${@:4}"
}

# with_ghosts SCENARIO SETTINGS [OPTION]...
with_ghosts() {
	run_scenario run-ghosts "$@"
}

# The tests of resctrl, on the kernel's own.
real_resctrl() {
	install -D -m 644 -t "$scratch/ghost-tests" "$here"/ghost/*.py
	with_ghosts resctrl "" --cpu icelake --cat --add "$scratch/ghost-tests" --package={python3,util-linux,mount,dash}
}
