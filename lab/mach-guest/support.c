/* What the test programs of GNU Mach expect their own build to generate. */

const char *TEST_SUCCESS_MARKER = "passed", *TEST_FAILURE_MARKER = "FAILED";

/* Errors are then printed by number. */
const char *e2s_gnumach(int error)
{
	return 0;
}
