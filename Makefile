PREFIX ?= /usr/local
CARGO ?= cargo
DEBS ?= build/deb

LOUVER := target/release/louver
BUILT := target/release/all-built
HELPERS := liblouver_runtime.so liblouver_watcher.so louver-host louver-cell louver-proxy
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)

.PHONY: all demo demo-lib demo-ghost check test test-long bench deb fuzz lint install uninstall clean

all: $(BUILT)

# A file rule, so that `sudo make install` needs no cargo after `make`. A bare `cargo build` leaves no proxy.
$(BUILT): Cargo.toml Cargo.lock $(shell find crates manifests packaging/guest -type f)
	$(CARGO) build --release --locked --target-dir target
	$(CARGO) rustc --release --locked --target-dir target/static --package louver-proxy --bin louver-proxy \
		-- -C target-feature=+crt-static -C strip=symbols
	cp target/static/release/louver-proxy $(dir $@)
	touch $@

demo:
	@lab/build-guests 6.1
	@lab/run --add build/guests lab/demo.sh

demo-lib:
	@examples/demo-lib/run

demo-ghost:
	@lab/run-ghosts --cpu tcg lab/demo-ghost.sh

# For the edit loop: it needs no emulator and no root.
check:
	$(CARGO) test --quiet --locked --workspace --target-dir target

test:
	tests/run quick

test-long:
	tests/run long

bench:
	bench/libraries
	bench/ghosts
	bench/run

# KERNEL is a release, as `uname -r` prints it, to prebuild modules for. With REPO_KEY, DEBS becomes an apt repository.
deb:
	VERSION="$(VERSION)" DEBS="$(DEBS)" packaging/build louver dkms $(KERNEL)
	$(if $(REPO_KEY),packaging/sign-repository "$(DEBS)" "$(REPO_KEY)")

fuzz:
	tests/fuzz

lint:
	tests/lint

install: $(BUILT)
	install -D -m 755 $(LOUVER) "$(DESTDIR)$(PREFIX)/bin/louver"
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/lib/louver" $(addprefix $(dir $(LOUVER)),$(HELPERS))
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/share/louver/manifests" manifests/lib/*.toml
	chmod 755 "$(DESTDIR)$(PREFIX)/lib/louver/louver-proxy"
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/share/louver/manifests/ghost" manifests/ghost/*.toml
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/include" include/louver.h
	sed s/@VERSION@/$(VERSION)/ include/louver.pc.in | \
		install -D -m 644 /dev/stdin "$(DESTDIR)$(PREFIX)/share/pkgconfig/louver.pc"
	for page in *.md docs/*.md docs/*/*.md; do install -D -m 644 $$page "$(DESTDIR)$(PREFIX)/share/doc/louver/$$page"; done

uninstall:
	cd "$(DESTDIR)$(PREFIX)/" && rm -rf bin/louver $(addprefix lib/louver/,$(HELPERS)) include/louver.h \
		share/louver/manifests share/pkgconfig/louver.pc share/doc/louver

clean:
	rm -rf build target
