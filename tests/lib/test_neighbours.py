"""One protected library calls another, as it would have, and out of the program's reach."""

from harness import (BACKEND, CALLS, DIRECT, LIBRARY_USER, NEIGHBOUR, VAULT, WORK, Case, directory, launcher, plain,
                     protected, run)

STREET = WORK / "street"
BOTH = (VAULT, NEIGHBOUR)
# Under `process`, each caller has an instance of its own.
IS_SHARED = BACKEND != "process"


def own_data():
    return ["--data", f"vault={directory(LIBRARY_USER)}", "--data", f"neighbour={directory(LIBRARY_USER)}"]


def loader(name="loader"):
    path = WORK / f"{name}.toml"
    path.write_text(f"version = 1\nname = 'neighbour'\nlibrary = './lib{name}.so'\nlevel = 'hostile-caller'\n"
                    f"reads = ['{WORK}/lib']\n[functions]\nneighbour_add = '(a: i64) -> i64'\n")
    return path


def guarded(*command, protect=BOTH):
    return protected(*command, protect=protect, options=own_data(), as_root=True)


class Results(Case):
    def test_call(self):
        for protect in BOTH, BOTH[::-1], (DIRECT, NEIGHBOUR):
            self.assertEqual(self.assert_same(CALLS, "neighbour", NEIGHBOUR, protect=protect), ["42"])

    def test_buffers_of_every_size(self):
        self.assertEqual(self.assert_same(STREET, "sizes", protect=BOTH), ["0"])

    def test_callbacks_through_both(self):
        expected = self.assert_same(STREET, "callbacks", protect=BOTH)
        self.assert_prints(guarded(STREET, "callbacks"), *expected)

    def test_threads(self):
        self.assertEqual(self.assert_same(STREET, "threads", protect=BOTH), ["0"])

    def test_children(self):
        lines = self.assert_same(CALLS, "neighbour_in_children", NEIGHBOUR, protect=BOTH)
        self.assertEqual(lines, ["42"] * 3 + ["0"])
        for protect in BOTH, BOTH[::-1]:
            self.assertEqual(self.assert_same(STREET, "forks_beside_calls", protect=protect), ["0"])

    def test_first_call_from_a_fork_handler(self):
        self.assert_same(CALLS, "neighbour_in_children", WORK / "libloader.so", protect=(VAULT, loader()))

    def test_first_loading_from_a_fork_handler(self):
        for protect in (VAULT, loader("latecomer")), (loader("latecomer"), VAULT):
            self.assert_same(CALLS, "neighbour_in_children", WORK / "liblatecomer.so", protect=protect)

    def test_caller_outlives_its_callee(self):
        result = protected(STREET, "callee_crashes", protect=BOTH)
        self.assert_prints(result, -20, -2)
        self.assertIn("vault: vault_crash: the library has crashed", result.stderr)

    if IS_SHARED:
        def test_signal_while_in_the_second(self):
            self.assertEqual(self.assert_same(STREET, "signal", protect=BOTH), ["1"])

        def test_callee_outlives_its_caller(self):
            result = protected(STREET, "caller_crashes", protect=BOTH)
            self.assert_prints(result, -2, 1, -2)
            self.assertIn("neighbour: neighbour_hold: the library has crashed", result.stderr)

        def test_callee_does_not_wait_for_a_callback_that_has_crashed(self):
            self.assert_prints(protected(STREET, "callback_crashes", protect=BOTH), -2, -2)


class Reach(Case):
    def test_program_finds_no_message(self):
        self.assert_prints(plain(STREET, "overhear"), 1)
        self.assert_prints(protected(STREET, "overhear_itself", protect=BOTH), 3)
        self.assert_prints(protected(STREET, "overhear", protect=BOTH), 0)

    def test_handles_of_the_second_level_are_its_own(self):
        self.assert_prints(plain(STREET, "handle"), *["1 0"] * 3, 1)
        self.assert_prints(protected(STREET, "handle", protect=BOTH), *["1 0"] * 3, int(IS_SHARED))
        self.assert_prints(guarded(STREET, "handle"), *["1 0"] * 3, 0)

    if IS_SHARED:
        def test_one_threads_first_call_does_not_fail_anothers(self):
            self.assert_prints(protected(STREET, "first_calls", protect=BOTH), 32)

        def test_program_cannot_pass_for_the_caller(self):
            brief = WORK / "brief.toml"
            lines = VAULT.read_text().splitlines()
            kept = [line for line in lines if line.startswith(("vault_add ", "vault_append"))]
            brief.write_text("\n".join([*lines[:lines.index("[functions]") + 1], *sorted(kept)]))
            for secret, files in ("given", ["forged"]), ("guessed", []):
                place = directory()
                result = protected(STREET, "forged_visit", secret, place, protect=(brief, NEIGHBOUR))
                self.assertEqual([it.read_text() for it in place.iterdir()], files, result.stderr)
                self.assertIn("it has come into a domain past its gate", result.stderr)

        def test_program_cannot_pass_for_the_callee(self):
            failure = "vault: vault_hold: the library has crashed"
            self.assertIn(failure, protected(STREET, "forged_return", "given", protect=BOTH).stderr)
            said = protected(STREET, "forged_return", "guessed", protect=BOTH).stderr
            self.assertNotIn(failure, said)
            self.assertIn("it has come into a domain past its gate", said)

    def test_level(self):
        words = launcher(BOTH, own_data(), as_root=True)
        level = "resists a hostile caller" + IS_SHARED * "; it shares with the program all of vault but its own handles"
        self.assert_says(run(*words, "true"), 0, f"neighbour: {BACKEND} back end: {level}\n")
        unbound = [word for word in words if word not in ("--backend", BACKEND)]
        self.assert_says(run(*unbound, "true"), 0, "neighbour: process back end: resists a hostile caller")

    def test_second_level_calls_nothing_weaker(self):
        weak = WORK / "weak.toml"
        weak.write_text(VAULT.read_text().replace("hostile-caller", "stray-accesses"))
        level = "contains stray accesses; it calls vault, which does not resist" if IS_SHARED else "resists"
        self.assert_says(guarded("true", protect=(weak, NEIGHBOUR)), 0, f"neighbour: {BACKEND} back end: {level}")

        for callee in VAULT, weak:
            result = guarded(CALLS, "neighbour", WORK / "libloader.so", protect=(callee, loader()))
            self.assertIn(f"neighbour: {BACKEND} back end: resists", result.stderr)
            if callee == weak and IS_SHARED:
                self.assertIn("it does not resist a hostile caller, as the library that calls it must", result.stderr)
            else:
                self.assert_prints(result, 42)
