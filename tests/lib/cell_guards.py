"""The guards that only a cell needs. test_isolation.py has the rest. Each case succeeds unprotected."""

import os
import pathlib
import signal

from harness import REACH, VAULT, WORK, Case, plain, protected

GUARDS, CELL_GUARDS = WORK / "guards", WORK / "cell_guards"
POINTERS = """load write read writev readv vectors sendmsg recvmsg sent_name received_control path futex second_futex
    old_action residency discard map_over argument_of_exec mask_of_pselect socket_filter"""


class Guards(Case):
    def assert_refused(self, program, cases, *arguments, protect=(VAULT,), **rest):
        for case in cases.split():
            with self.subTest(case):
                self.assert_prints(plain(program, case, *arguments, **rest), 1)
                self.assert_prints(protected(program, case, *arguments, protect=protect), 0)

    def test_system_calls_reach_no_domain(self):
        self.assert_refused(CELL_GUARDS, f"{POINTERS} cleared_tid", "library")
        self.assert_refused(GUARDS, "unmap protect move move_over copy_as_code frame_on_secret")

    def test_system_calls_do_not_reach_the_monitor(self):
        self.assert_refused(CELL_GUARDS, POINTERS, "monitor")

    def test_calls_that_would_reach_memory_later_are_absent(self):
        self.assert_refused(GUARDS, "io_uring aio vmsplice userfaultfd shared_memory_process shared_files_process")

    def test_monitors_descriptors(self):
        with open(VAULT) as file:
            os.dup2(file.fileno(), 200)
        self.addCleanup(os.close, 200)
        cases = "duplicate wide_number replace close close_range map_descriptor send_descriptor"
        self.assert_refused(CELL_GUARDS, cases, pass_fds=[200])
        self.assert_refused(CELL_GUARDS, "passing_descriptor")

    def test_parent_does_not_outlive_a_child_that_is_killed_in_its_memory(self):
        self.assert_prints(plain(CELL_GUARDS, "killed_vfork"), 1)
        self.assert_says(protected(CELL_GUARDS, "killed_vfork"), -signal.SIGKILL, "killed in a vfork")

    def test_what_would_carry_pointers_as_data(self):
        device = pathlib.Path("/dev/sg999")
        device.touch(exist_ok=False)
        self.addCleanup(device.unlink)
        device.chmod(0o666)
        self.assert_refused(CELL_GUARDS, "open_to_write foreign_control", device)

    def test_gates(self):
        self.assert_refused(CELL_GUARDS, "switch_outside_a_gate gate_midway")
        self.assert_refused(GUARDS, "forged_base fork_in_a_call fork_in_a_handler")

    def test_library_may_read_its_callers_memory_but_not_run_it(self):
        manifest = WORK / "sees.toml"
        manifest.write_text("sees = 'caller'\n" + VAULT.read_text().replace("opaque = 0", "opaque"))
        self.assert_prints(protected(REACH, "caller_memory", protect=[manifest]), 1)
        self.assert_prints(protected(REACH, "read", 0, protect=[manifest]), 0)
        self.assert_refused(CELL_GUARDS, "callers_code switch_outside_a_gate", protect=[manifest])
