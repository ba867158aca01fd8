/* What WRPKRU and VMFUNC cost by themselves. Under pku, a program with their bytes would run a step at a time. */
#include "../../tests/lib/fixtures/cases.h"
#include "measure.h"

static void open_all_keys(void) { __asm__ volatile(".rept 100; wrpkru; .endr" : : "a"(0), "c"(0), "d"(0)); }
static void keep_view(void) { __asm__ volatile(".rept 100; vmfunc; .endr" : : "a"(0), "c"(0)); }

CASE(wrpkru) { return measure(open_all_keys, repeats(1000), 100); }
CASE(vmfunc) { return measure(keep_view, repeats(1000), 100); }
