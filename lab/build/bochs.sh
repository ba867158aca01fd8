# shellcheck shell=bash disable=SC2154
# Builds Bochs 3.0 from Debian 13's source, with the tracer. Debian 12's 2.7 lacks the
# monitor trap flag and MBEC, and mishandles NMIs.

build_bochs() {
	local tarball=bochs_3.0+dfsg.orig.tar.xz flags='-O2 -flto=auto -fno-stack-protector -fcf-protection=none -fno-pie'
	fetch_source trixie bochs
	sha256sum -c <<<"78f6c73d4a6472d5130a87ab9dc306d02c7c71ed8e25b3a8ef642e2a7acd282b  $tarball"
	tar xf "$tarball"
	cd bochs-3.0 || return
	cp -r "$root/lab/tracer" instrument
	cat "$root"/lab/{bochs,tracer}/*.patch | patch -p1 --fuzz=0
	CXXFLAGS="$flags" LDFLAGS="$flags -no-pie" ./configure \
		--with-nogui --enable-x86-64 --enable-cpu-level=6 --enable-vmx=2 --enable-avx \
		--enable-evex --enable-cet --enable-protection-keys --enable-x86-debugger \
		--enable-smp --enable-pci --enable-e1000 --enable-all-optimizations \
		--enable-long-phy-address --enable-cdrom --disable-docbook --disable-stats --disable-large-ramfile \
		--disable-assert-checks --disable-debugger --disable-readline \
		--enable-instrumentation=instrument/tracer
	make -j"$(nproc)" bochs
	mv bochs ..
	cd .. && rm -r bochs-3.0 ./*.tar.*
}

# Sets $bochs.
need_bochs() {
	local directory
	directory=$cache/bochs-$(digest "$root"/lab/{bochs,tracer}/* "${BASH_SOURCE[0]}")
	cached "$directory" "building Bochs (about two minutes)" build_bochs
	# shellcheck disable=SC2034
	bochs=$directory/bochs
}
