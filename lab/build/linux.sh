# shellcheck shell=bash disable=SC2154
# Debian's kernels, and our KVM modules built for the host's.

unpack_kernel() {
	local release parts
	release=$(kernel_behind "$1")
	# The newest kernels come in several packages, and keep their files under /usr.
	mapfile -t parts < <(private_apt apt-cache depends "linux-image-$release" |
		sed -n 's/^ *Depends: \(linux-\(binary\|modules\|base\)-[0-9]\)/\1/p')
	unpack . "linux-image-$release" "${parts[@]}"
	[[ -e lib ]] || ln -s usr/lib lib
	depmod -b . "$release"
	mv "$(find . -type f -name 'vmlinuz*' -print -quit)" vmlinuz
	echo "$release" >release
}

# The headers and source come with the image, so that all three are one version.
unpack_host_kernel() {
	local release version headers
	unpack_kernel linux-image-6.12-amd64
	release=$(<release)
	version=$(private_apt apt-cache show "linux-headers-$release" | sed -n 's/^Version: //p' | sed -n 1p)
	unpack . "linux-source-6.12=$version" "linux-headers-$release" \
		"linux-headers-${release%-amd64}-common" "linux-kbuild-${release%-amd64}"
	mkdir source
	tar xf usr/src/linux-source-6.12.tar.xz -C source --strip-components=1 \
		linux-source-6.12/{arch/x86/kvm,virt/kvm,scripts/{checkpatch.pl,spelling.txt,const_structs.checkpatch}}
	rm usr/src/linux-source-6.12.tar.xz
	# Debian's Makefile finds the common headers by an absolute path.
	headers=usr/src/linux-headers-$release
	sed -i "s|/usr/src/|$host_kernel/usr/src/|" "$headers/Makefile"
	ln -s "$headers" headers
}

# Sets $host_kernel, a directory, $host_release, and $modules, where under build/ ours go.
need_host_kernel() {
	host_kernel=$cache/linux-6.12
	cached "$host_kernel" "fetching Debian's Linux 6.12, with its headers and source" unpack_host_kernel
	# shellcheck disable=SC2034
	host_release=$(<"$host_kernel/release") modules=modules
}

# build_modules DIRECTORY [PATCH]: leaves kvm*.ko there.
build_modules() {
	local module tree=$build/$modules/tree
	"$root/kernel/build" "$host_kernel/source" "$host_kernel/headers" "$tree" "${@:2}"
	for module in kvm kvm-intel kvm-amd; do
		strip --strip-debug -o "$1/$module.ko" "$tree/arch/x86/kvm/$module.ko"
	done
}

# refresh_modules NAME [PATCH]: brings build/NAME up to date.
refresh_modules() {
	local directory=$build/$1 inputs sources
	mapfile -t sources < <(find "$root/kernel" -type f | sort)
	inputs=$(digest "${BASH_SOURCE[0]}" "${sources[@]}" "$host_kernel/release" "${@:2}")
	[[ $(cat "$directory/inputs" 2>/dev/null) == "$inputs" ]] && return
	mkdir -p "$directory"
	step "building the KVM modules ($1)" build_modules "$directory" "${@:2}"
	echo "$inputs" >"$directory/inputs"
}

# need_modules [NAME PATCH]
need_modules() {
	exclusively modules refresh_modules "${1:-$modules}" "${@:2}"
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
