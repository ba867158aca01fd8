# shellcheck shell=bash disable=SC2154
# What tests/run and tests/fuzz share.

for part in common debian linux debug images system; do
	# shellcheck disable=SC1090
	source "$(dirname "${BASH_SOURCE[0]}")/../lab/build/$part.sh"
done

# run_scenario RUNNER SCENARIO SETTINGS [OPTION]...: a scenario passes only by reaching its end.
run_scenario() {
	local status=0 added
	added=$(mktemp -d)
	cp -r "$here"/{vm,lib,ghost}/scenarios "$added"
	[[ -z ${row_sources-} ]] || sha256sum "$here"/*/scenarios/"$2.sh" >>"$row_sources"
	"$root/lab/$1" --timeout "$deadline" --add "$added/scenarios" "${@:4}" \
		<(printf '%s\n' "$3" ". /in/scenarios/parts/assert.sh" ". /in/scenarios/$2.sh" "reach_end") || status=$?
	rm -r "$added"
	((status == 100))
}

# in_lab SCENARIO SETTINGS GUESTS [OPTION]...: GUESTS are names that lab/build-guests knows.
in_lab() {
	local guests added name status=0
	read -ra guests <<<"$3"
	"$root/lab/build-guests" "${guests[@]}" || return
	# Each run's disk holds only what it uses.
	added=$(mktemp -d)
	mkdir "$added"/{guests,disks}
	for name in "${guests[@]}"; do
		case $name in
		*-disk) ln -s "$build/disks/${name%-disk}.img" "$added/disks" ;;
		*) ln -s "$build/guests/$name" "$added/guests" ;;
		esac
	done
	run_scenario "${runner:-run}" "$1" "$2" --add "$added/guests" --add "$added/disks" "${@:4}" || status=$?
	rm -r "$added"
	return $status
}

# on_pair SCENARIO SETTINGS GUESTS [OPTION]...
on_pair() {
	runner=pair in_lab "$@"
}

# Leaves build/fuzz-ioctls. It is what `cargo test` builds too, so that costs nothing more.
build_ioctl_fuzzer() {
	cargo test --quiet --no-run --locked --workspace --manifest-path "$root/Cargo.toml" --target-dir "$root/target" &&
		strip -o "$build/fuzz-ioctls.part" "$root/target/debug/fuzz-ioctls" && mv "$build"/fuzz-ioctls{.part,}
}

# need_controls: the modules that can take a defence out, and that have the benchmark's tracker.
need_controls() {
	local patches=("$here/vm/controls.patch" "$root/bench/l3.patch")
	[[ $host_series == 6.12 ]] || patches+=("$here/vm/controls-7.patch")
	need_modules controls "${patches[@]}"
}
