/* Signatures by a key that is stored in a PKCS#11 module's first token, whose PIN is 1234. Takes the module's path. */
#include <dlfcn.h>
#include <p11-kit/pkcs11.h>

#include "../../tests/lib/fixtures/cases.h"
#include "measure.h"

#define COUNT(array) (sizeof(array) / sizeof(*(array)))

static CK_FUNCTION_LIST *module;
static CK_SESSION_HANDLE session;
static CK_OBJECT_HANDLE key;
static CK_BBOOL yes = CK_TRUE;

static void must(CK_RV status)
{
	if (status)
		exit(fprintf(stderr, "token: a call has returned %#lx\n", status) > 0);
}

static void log_in(const char *path)
{
	CK_C_GetFunctionList get_functions = dlsym(dlopen(path, RTLD_NOW), "C_GetFunctionList");
	CK_SLOT_ID slots[8];
	CK_ULONG count = COUNT(slots);

	must(get_functions ? get_functions(&module) : CKR_GENERAL_ERROR);
	must(module->C_Initialize(NULL));
	must(module->C_GetSlotList(CK_TRUE, slots, &count));
	must(module->C_OpenSession(slots[0], CKF_SERIAL_SESSION | CKF_RW_SESSION, NULL, NULL, &session));
	must(module->C_Login(session, CKU_USER, (CK_UTF8CHAR *)"1234", 4));
}

static void sign(void)
{
	CK_BYTE digest[32] = { 1 }, signature[64];
	CK_ULONG size = sizeof(signature);

	must(module->C_SignInit(session, &(CK_MECHANISM){ CKM_ECDSA, NULL, 0 }, key));
	must(module->C_Sign(session, digest, sizeof(digest), signature, &size));
}

CASE(sign)
{
	CK_BYTE p256[] = { 0x06, 0x08, 0x2a, 0x86, 0x48, 0xce, 0x3d, 0x03, 0x01, 0x07 };
	CK_ATTRIBUTE public[] = { { CKA_EC_PARAMS, p256, sizeof(p256) } };
	CK_ATTRIBUTE private[] = { { CKA_TOKEN, &yes, sizeof(yes) }, { CKA_SIGN, &yes, sizeof(yes) } };
	CK_MECHANISM mechanism = { CKM_EC_KEY_PAIR_GEN, NULL, 0 };
	CK_OBJECT_HANDLE public_key = CK_INVALID_HANDLE;

	log_in(arguments[0]);
	must(module->C_GenerateKeyPair(session, &mechanism, public, COUNT(public), private, COUNT(private),
				       &public_key, &key));
	return measure(sign, 50, 1);
}
