// The hooks of Bochs that the tracer uses. Those that take the processor come from hooks.patch.
#pragma once

#pragma push_macro("BX_INSTRUMENTATION")
#undef BX_INSTRUMENTATION
#define BX_INSTRUMENTATION 0
#include "../stubs/instrument.h"
#pragma pop_macro("BX_INSTRUMENTATION")

class BX_CPU_C;
struct cpuid_function_t;

namespace tracer {

void mode_changed(BX_CPU_C &cpu);
void entered(BX_CPU_C &cpu);
void exited(BX_CPU_C &cpu);
void switched_ept(BX_CPU_C &cpu);
void wrote_pkru(BX_CPU_C &cpu);
void wrote_cr3(BX_CPU_C &cpu, Bit64u operand);

void controlled_tlb(BX_CPU_C &cpu, unsigned what, Bit64u address);
void invept(BX_CPU_C &cpu, unsigned type, Bit64u eptp);
void invvpid(BX_CPU_C &cpu, unsigned type, unsigned vpid, Bit64u address);
void invpcid(BX_CPU_C &cpu, unsigned type, unsigned pcid, Bit64u address);

// Around each miss in Bochs' own TLB. The second is not reached if the access faults.
void translating(BX_CPU_C &cpu, Bit64u address, bool user, unsigned access);
void translated(BX_CPU_C &cpu, Bit64u address, bool user, unsigned access);

// What follows slows Bochs down, so it is followed only while a script asks for it.
extern bool is_watching;

void accessed(BX_CPU_C &cpu, Bit64u address);
void fetched(BX_CPU_C &cpu);
void moved_string(BX_CPU_C &cpu, Bit64u destination, unsigned bytes);
void branched(BX_CPU_C &cpu, unsigned what, Bit64u from);
void fenced(BX_CPU_C &cpu);
void cleared_buffers(BX_CPU_C &cpu);
void swapped_gs(BX_CPU_C &cpu);

// Not 0 while the last-level cache is modelled.
extern unsigned cache_model;

void offer_cache_allocation(Bit32u leaf, Bit32u subleaf, cpuid_function_t &answer);
void write_cache_msr(BX_CPU_C &cpu, Bit32u index, Bit64u value);
void cached(BX_CPU_C &cpu, Bit64u address, Bit64u physical);
void flushed(Bit64u physical);

void offer_counters(Bit32u leaf, cpuid_function_t &answer);
void write_counter_msr(BX_CPU_C &cpu, Bit32u index, Bit64u value);
bool read_counter(BX_CPU_C &cpu);

void write_spec_ctrl_msr(BX_CPU_C &cpu, Bit32u index, Bit64u value);

bool answer_cpuid(BX_CPU_C &cpu);
bool read_msr(BX_CPU_C &cpu, Bit32u index, Bit64u *value);
void write_msr(Bit32u index, Bit64u value);

// Makes Bochs as careless as it was before ept-checks-flag-writes.patch, to test the tracer.
extern bool lets_flag_writes_pass;

} // namespace tracer

#define TRACER_WATCH(call) do { if (unlikely(tracer::is_watching)) tracer::call; } while (0)

#undef BX_INSTR_LIN_ACCESS
#define BX_INSTR_LIN_ACCESS(cpu_id, address, physical, ...) do { \
    TRACER_WATCH(accessed(*BX_CPU(cpu_id), address)); \
    if (unlikely(tracer::cache_model != 0)) tracer::cached(*BX_CPU(cpu_id), address, physical); \
} while (0)
#undef BX_INSTR_CLFLUSH
#define BX_INSTR_CLFLUSH(cpu_id, address, physical) tracer::flushed(physical)
#undef BX_INSTR_UCNEAR_BRANCH
#define BX_INSTR_UCNEAR_BRANCH(cpu_id, what, from, to) TRACER_WATCH(branched(*BX_CPU(cpu_id), what, from))
#undef BX_INSTR_VMEXIT
#define BX_INSTR_VMEXIT(cpu_id, reason, qualification) tracer::exited(*BX_CPU(cpu_id))
#undef BX_INSTR_TLB_CNTRL
#define BX_INSTR_TLB_CNTRL(cpu_id, what, address) tracer::controlled_tlb(*BX_CPU(cpu_id), what, address)
#undef BX_INSTR_WRMSR
#define BX_INSTR_WRMSR(cpu_id, index, value) do { \
    tracer::write_msr(index, value); \
    tracer::write_cache_msr(*BX_CPU(cpu_id), index, value); \
    tracer::write_counter_msr(*BX_CPU(cpu_id), index, value); \
    tracer::write_spec_ctrl_msr(*BX_CPU(cpu_id), index, value); \
} while (0)
