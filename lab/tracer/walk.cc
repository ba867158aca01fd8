// Walks the EPT and the guest's tables in the emulated RAM, and changes nothing.
#include <cstring>

#include "tracer.h"

#include "memory/memory-bochs.h"

namespace tracer {

namespace {

u64 entry_address(u64 table, u64 address, unsigned level)
{
    return (table & ADDRESS) + (address >> shift_of(level)) % 512 * 8;
}

u64 within_leaf(u64 entry, u64 address, unsigned level)
{
    const u64 offset = (1ULL << shift_of(level)) - 1;

    return (entry & ADDRESS & ~offset) | (address & offset);
}

bool is_leaf(u64 entry, unsigned level)
{
    return level == 1 || (level <= 3 && (entry & LARGE) != 0);
}

// Follows one entry of the guest's, of 32 bits without PAE.
u64 take_step(BX_CPU_C &cpu, Walk &walk, u64 table, u64 address)
{
    const bool is_narrow = !cpu.cr4.get_PAE();
    Step &step = walk.steps[walk.count++];

    step.guest = is_narrow ? (table & ADDRESS) + (address >> (2 + 10 * walk.level)) % 1024 * 4
                           : entry_address(table, address, walk.level);
    step.frame = walk_ept(cpu, step.guest);
    step.entry = (step.frame.rights & READ) != 0 ? read_host(step.frame.host & ~7) : 0;
    if (is_narrow)
        step.entry = step.entry >> step.guest % 8 * 8 & UINT32_MAX;
    return step.entry;
}

} // namespace

u64 read_host(u64 address)
{
    u64 value = 0;

    if (const Bit8u *ram = BX_MEM(0)->find_ram(address))
        std::memcpy(&value, ram, sizeof(value));
    else if (address < BX_MEM(0)->get_memory_len())
        std::memcpy(&value, BX_MEM(0)->get_vector(address), sizeof(value));
    return value;
}

Frame walk_ept(BX_CPU_C &cpu, u64 guest)
{
    const unsigned all =
        READ | WRITE | EXECUTE | (cpu.vmcs.vmexec_ctrls2.MBE_CTRL() ? USER_EXECUTE : 0);
    Frame frame = {0, cpu.vmcs.eptptr, 5, all};

    do {
        frame.level--;
        frame.leaf = read_host(entry_address(frame.leaf, guest, frame.level));
        frame.rights &= frame.leaf;
        // Writable but not readable is a misconfiguration, which KVM uses for MMIO.
        if ((frame.leaf & (READ | WRITE)) == WRITE)
            frame.rights = 0;
    } while (frame.rights != 0 && !is_leaf(frame.leaf, frame.level));

    frame.host = within_leaf(frame.leaf, guest, frame.level);
    return frame;
}

Walk walk_guest(BX_CPU_C &cpu, u64 address)
{
    Walk walk;
    u64 entry = cpu.cr3 | PRESENT;

    walk.count = 0;
    walk.rights = WRITABLE | USER;
    walk.level = cpu.cr4.get_LA57() ? 5 : 4;
    walk.guest = address;
    walk.mapped = !cpu.cr0.get_PG();
    if (walk.mapped)
        return walk;
    if (!cpu.long_mode())
        walk.level = 2;
    if (!cpu.long_mode() && cpu.cr4.get_PAE())
        entry = cpu.PDPTR_CACHE.entry[(address >> 30) % 4];

    for (; (entry & PRESENT) != 0; walk.level--) {
        entry = take_step(cpu, walk, entry, address);
        walk.rights = (walk.rights & (entry | NO_EXECUTE)) | (entry & NO_EXECUTE);
        if ((entry & PRESENT) != 0 && is_leaf(entry, walk.level)) {
            // A page of 4 MiB counts as two.
            const u64 half = walk.level == 2 && !cpu.cr4.get_PAE() ? address & 1 << 21 : 0;

            walk.guest = within_leaf(entry | half, address, walk.level);
            walk.mapped = true;
            break;
        }
    }
    return walk;
}

bool is_global(BX_CPU_C &cpu, const Walk &walk)
{
    return cpu.cr4.get_PGE() && walk.count != 0 && (walk.steps[walk.count - 1].entry & GLOBAL) != 0;
}

} // namespace tracer
