# shellcheck shell=bash disable=SC2154
# Debian's kernels, and our KVM modules built for the host's.

# unpack_kernel META-PACKAGE
unpack_kernel() {
	unpack_release "$(kernel_behind "$1")"
}

unpack_release() {
	local release=$1 parts
	[[ -n $release ]]
	# The newest kernels come in several packages, and keep their files under /usr.
	mapfile -t parts < <(private_apt apt-cache depends "linux-image-$release" |
		sed -n 's/^ *Depends: \(linux-\(binary\|modules\|base\)-[0-9]\)/\1/p')
	unpack . "linux-image-$release" "${parts[@]}"
	[[ -e lib ]] || ln -s usr/lib lib
	depmod -b . "$release"
	mv "$(find . -type f -name 'vmlinuz*' -print -quit)" vmlinuz
	echo "$release" >release
}

is_host_series() {
	[[ $1 =~ ^(6\.12|7\.2|7\.3)$ ]]
}

# with_series SERIES COMMAND...: debian.sh then uses the suite that has that series of Linux.
with_series() {
	if [[ $1 == 6.12 ]]; then "${@:2}"; else from_suite deb trixie-backports amd64 "${@:2}"; fi
}

# newest_release SERIES
newest_release() {
	refresh_lists
	private_apt apt-cache pkgnames "linux-image-$1." | sed -nE 's/^linux-image-(.*\+deb[0-9]+-amd64)$/\1/p' | sort -V |
		tail -n 1 | grep . || die "apt knows no Linux $1; 6.12 is in Debian's bookworm-security, and 7.x in trixie-backports"
}

# unpack_source SERIES RELEASE: leaves the tarball of just that kernel's source under ./usr/src.
unpack_source() {
	unpack . "linux-source-$1=$(private_apt apt-cache show "linux-headers-$2" | sed -n 's/^Version: //p' | sed -n 1p)"
}

# unpack_host_kernel SERIES: the headers and source come with the image, so that all three are one version.
unpack_host_kernel() {
	local release headers
	release=$(newest_release "$1")
	unpack_release "$release"
	unpack_source "$1" "$release"
	unpack . "linux-headers-$release" "linux-headers-${release%-amd64}-common" "linux-kbuild-${release%-amd64}"
	mkdir source
	tar xf "usr/src/linux-source-$1.tar.xz" -C source --strip-components=1 \
		"linux-source-$1"/{arch/x86/kvm,virt/kvm,scripts/{checkpatch.pl,spelling.txt,const_structs.checkpatch}}
	rm "usr/src/linux-source-$1.tar.xz"
	# Debian's Makefile finds the common headers by an absolute path.
	headers=usr/src/linux-headers-$release
	sed -i "s|/usr/src/|$host_kernel/usr/src/|" "$headers/Makefile"
	ln -s "$headers" headers
}

# need_host_kernel [SERIES]: sets $host_series, $host_release, the directory $host_kernel, and $built, where what is
# built for that kernel goes.
# shellcheck disable=SC2034
need_host_kernel() {
	host_series=${1:-${LOUVER_KERNEL:-6.12}}
	is_host_series "$host_series" || die "the host's kernel is 6.12, 7.2 or 7.3, not '$host_series'"
	host_kernel=$cache/linux-$host_series built=$build/linux-$host_series
	cached "$host_kernel" "fetching Debian's Linux $host_series, with its headers and source" \
		with_series "$host_series" unpack_host_kernel "$host_series"
	host_release=$(<"$host_kernel/release")
}

unpack_compiler() {
	unpack_with_dependencies . gcc-14 gcc make bash dash coreutils diffutils findutils grep sed mawk patch tar libc6-dev \
		libelf-dev libssl-dev bc bison flex perl-base kmod xz-utils gzip
	ln -s mawk usr/bin/awk
	ln -s gcc usr/bin/cc
}

# with_compiler COMMAND...: Linux 7 is built by Debian 13's compiler and tools, which then stand in for /usr.
with_compiler() {
	local tools
	if [[ $host_series == 6.12 ]]; then
		"$@"
		return
	fi
	tools=$cache/compiler-$(declare -f unpack_compiler | digest -)
	cached "$tools" "fetching Debian 13's compiler" from_suite deb trixie amd64 unpack_compiler
	bwrap --ro-bind "$tools/usr" /usr --symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64 \
		--dev /dev --ro-bind /proc /proc --tmpfs /tmp --bind "$root" "$root" --bind "$cache" "$cache" --die-with-parent \
		--setenv PATH /usr/bin:/usr/sbin --unsetenv TMPDIR "$@"
}

# build_modules DIRECTORY [PATCH]: leaves kvm*.ko there.
build_modules() {
	local module tree=$built/tree
	with_compiler "$root/kernel/build" "$host_kernel/source" "$host_kernel/headers" "$tree" "${@:2}"
	for module in kvm kvm-intel kvm-amd; do
		strip --strip-debug -o "$1/$module.ko" "$tree/arch/x86/kvm/$module.ko"
	done
}

# refresh_modules NAME [PATCH]: brings $built/NAME up to date.
refresh_modules() {
	local directory=$built/$1 inputs sources
	mapfile -t sources < <(find "$root/kernel" -type f | sort)
	inputs=$(digest "${BASH_SOURCE[0]}" "${sources[@]}" "$host_kernel/release" "${@:2}")
	[[ $(cat "$directory/inputs" 2>/dev/null) == "$inputs" ]] && return
	mkdir -p "$directory"
	step "building the KVM modules for $host_release ($1)" build_modules "$directory" "${@:2}"
	echo "$inputs" >"$directory/inputs"
}

# need_modules [NAME PATCH]
need_modules() {
	exclusively modules refresh_modules "${1:-modules}" "${@:2}"
}

# copy_modules KERNEL DIRECTORY MODULE...: with what they need, numbered in load order.
copy_modules() {
	local kernel=$1 directory=$2 file count=10
	shift 2
	mkdir -p "$directory"
	modprobe -a -C /dev/null -d "$kernel" -S "$(<"$kernel/release")" --show-depends "$@" |
		awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
		while read -r file; do
			count=$((count + 1))
			xz -dcf "$file" >"$directory/$count-$(basename "$file" .xz)"
		done
}

# pack_initramfs DIRECTORY: to standard output. Unpacking would cost emulated time.
pack_initramfs() {
	(cd "$1" && find . | cpio --quiet -o -H newc -R 0:0)
}
