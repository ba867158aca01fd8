// Gives the counts to the emulated host through MSRs, and to any program through CPUID. The
// findings go to lab/run in a file.
#include <cstdlib>
#include <fstream>

#include "tracer.h"

#include "gui/siminterface.h"

namespace tracer {

std::array<std::array<u64, MODES>, COUNTERS> counts;
bool is_watching, awaits_guest;

namespace {

// lab/host/tracer.sh knows these. They are 8 apart, so that dd can seek to them.
constexpr Bit32u COUNTS_MSR = 0x4c560000, FINDINGS_MSR = 0x4c561000, CONTROL_MSR = 0x4c562000,
                 WATCH_MSR = 0x4c563000;
// lab/host/mount-root writes this once the host has booted.
constexpr Bit32u SNAPSHOT_MSR = 0x4c565000;
// lab/guest/probe/counts.h knows this. It is both the leaf and the answer's signature.
constexpr Bit32u COUNTS_LEAF = 0x4c564c56;
constexpr u64 FINDINGS_ARE_EXPECTED = 1, LET_FLAG_WRITES_PASS = 2;
constexpr unsigned MAX_LINES = 20;

constexpr std::array<const char *, FINDINGS> DESCRIPTIONS = {
    "a user instruction ran in the kernel view, at",
    "a stale translation was used, for guest-physical",
    "a stale execute right was used, for guest-physical",
    "a stale walk of the host's page tables was used, for",
    "an accessed or dirty flag was set through a read-only EPT entry, for",
};

std::array<u64, FINDINGS> findings;
bool expected;

} // namespace

void report(const Incident &incident)
{
    static unsigned lines;

    findings[incident.finding]++;
    if (expected || lines++ >= MAX_LINES)
        return;
    std::ofstream("findings", std::ios::app)
        << DESCRIPTIONS[incident.finding] << std::hex << " 0x" << incident.address << " (RIP 0x"
        << incident.rip << ")\n";
}

// This causes no VM exit, so that asking changes no count but the instructions.
bool answer_cpuid(BX_CPU_C &cpu)
{
    const Bit32u index = cpu.get_reg32(BX_32BIT_REG_ECX);

    if (cpu.get_reg32(BX_32BIT_REG_EAX) != COUNTS_LEAF || index >= COUNTERS * MODES)
        return false;
    mode_changed(cpu);
    cpu.set_reg64(BX_64BIT_REG_RAX, counts[index / MODES][index % MODES] & UINT32_MAX);
    cpu.set_reg64(BX_64BIT_REG_RDX, counts[index / MODES][index % MODES] >> 32);
    cpu.set_reg64(BX_64BIT_REG_RBX, COUNTS_LEAF);
    return true;
}

bool read_msr(BX_CPU_C &cpu, Bit32u index, Bit64u *value)
{
    const Bit32u count = (index - COUNTS_MSR) / 8, finding = (index - FINDINGS_MSR) / 8;

    mode_changed(cpu);
    if (count < COUNTERS * MODES)
        *value = counts[count / MODES][count % MODES];
    else if (finding < FINDINGS)
        *value = findings[finding];
    else
        return read_counter_msr(cpu, index, value);
    return true;
}

void write_msr(Bit32u index, Bit64u value)
{
    if (index == SNAPSHOT_MSR && std::getenv("LAB_SNAPSHOT") != nullptr)
        std::_Exit(SIM->save_state(std::getenv("LAB_SNAPSHOT")) ? EXIT_SUCCESS : EXIT_FAILURE);
    if (index == WATCH_MSR) {
        awaits_guest = is_watching = value != 0;
        forget_crossings();
    }
    if (index != CONTROL_MSR)
        return;
    expected = (value & FINDINGS_ARE_EXPECTED) != 0;
    lets_flag_writes_pass = (value & LET_FLAG_WRITES_PASS) != 0;
}

} // namespace tracer
