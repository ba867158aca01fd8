// Follows each of a guest's accesses that misses in Bochs' TLB, which is flushed at every
// VM entry.
#include "tracer.h"

namespace tracer {

bool lets_flag_writes_pass;

namespace {

// Flags that the access under way would set, in an entry that the EPT makes read-only.
struct {
    u64 host;
    u64 flags;
} forbidden;

void set_flags(BX_CPU_C &cpu, const Walk &walk, bool is_write)
{
    for (unsigned i = 0; i < walk.count; i++) {
        const Step &step = walk.steps[i];
        const u64 flags = (ACCESSED | (is_write && i + 1 == walk.count ? DIRTY : 0)) & ~step.entry;

        if (flags == 0)
            continue;
        use_frame(cpu, step.guest, step.frame, WRITE);
        if ((step.frame.rights & WRITE) == 0)
            forbidden = {step.frame.host, flags};
    }
}

unsigned right_for(BX_CPU_C &cpu, const Walk &walk, unsigned access)
{
    if (access != BX_EXECUTE)
        return (access & 1) != 0 ? WRITE : READ;
    return cpu.vmcs.vmexec_ctrls2.MBE_CTRL() && (walk.rights & USER) != 0 ? USER_EXECUTE : EXECUTE;
}

} // namespace

void translating(BX_CPU_C &cpu, Bit64u address, bool user, unsigned access)
{
    forbidden.flags = 0;
    if (!uses_ept(cpu))
        return;

    const bool is_write = (access & 1) != 0;
    const u64 needed = (user ? USER : 0) | (access == BX_EXECUTE ? NO_EXECUTE : 0) |
                       (is_write && (user || cpu.cr0.get_WP()) ? WRITABLE : 0);
    const Walk walk = walk_guest(cpu, address);

    for (unsigned i = 0; i < walk.count; i++)
        use_frame(cpu, walk.steps[i].guest, walk.steps[i].frame, has_ept_flags(cpu) ? WRITE : READ);
    use_walk(cpu, address, walk, needed);
    if (!walk.mapped || !permits(walk.rights, needed))
        return;
    set_flags(cpu, walk, is_write);
    use_frame(cpu, walk.guest, walk_ept(cpu, walk.guest), right_for(cpu, walk, access));
}

void translated(BX_CPU_C &cpu, Bit64u address, bool user, unsigned access)
{
    if (forbidden.flags != 0 && (read_host(forbidden.host) & forbidden.flags) != 0)
        report({FLAG_WRITE, address, cpu.prev_rip});
    if (user && access == BX_EXECUTE && uses_ept(cpu))
        check_view(cpu, address);
}

} // namespace tracer
