/* The test program inside the lab's Linux guests. Each command returns an exit status. */
#ifndef PROBE_H
#define PROBE_H

#include <setjmp.h>
#include <signal.h>
#include <stdint.h>

#define PAGE 4096

/* Where a caught signal resumes; sigsetjmp() then returns its number. */
extern sigjmp_buf recovery;
void recover_from(int signal);
void catch(int signal, void (*handler)(int, siginfo_t *, void *));
long null_syscall(void);
long int80_getpid(void);
uint64_t all_instructions(void);

int show_exposure(long unused);
int try_vmfunc(long rounds);

int make_syscalls(long count);
int make_int80_calls(long count);
int make_faults(long count);
int use_filter(long unused);
int make_processes(long count);
int count_instructions(long unused);
int switch_ldts(long batches);
int use_huge_pages(long count);
int read_device(long batches);
int run_load(long unused);
int await_progress(long loads);
int show_rounds(long unused);

int cross_oddly(long rounds);
int keep_using_port(long unused);
int show_emulated(long unused);
int use_vsyscall(long unused);
int set_nmi_rate(long per_second);
int run_nested_vm(long seconds);
int use_nested_spec_ctrl(long rounds);

#endif
