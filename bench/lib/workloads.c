/* The paper's databases, and its forwarding of packets. */
#define _GNU_SOURCE
#include <errno.h>
#include <lmdb.h>
#include <pthread.h>

#include "../../examples/burst/burst.h"
#include "../../examples/warehouse/warehouse.h"
#include "../../tests/lib/fixtures/cases.h"
#include "measure.h"

#define RECORDS 10000

int records_open(const char *path);
int records_operate(long record, int is_update);

static void must(bool holds)
{
	if (!holds)
		exit(1);
}

static void ycsb(void) { must(!records_operate(random() % RECORDS, random() % 5 == 0)); }

CASE(ycsb)
{
	must(!records_open(arguments[0]));
	for (long record = 0; record < RECORDS; record++)
		must(!records_operate(record, 1));
	return measure(ycsb, repeats(50000), 1);
}

static MDB_txn *reader;
static MDB_dbi table;

static void get(void)
{
	static long record;
	MDB_val key = { sizeof(record), &record }, value = { 0 };

	record = (record + 7919) % RECORDS;
	must(!mdb_get(reader, table, &key, &value) && *(long *)value.mv_data == record);
}

/* LMDB's own call, for values of 100 bytes that all differ. One transaction reads each of them many times. */
CASE(get)
{
	MDB_env *env;
	MDB_txn *txn;

	must(!mdb_env_create(&env) && !mdb_env_set_mapsize(env, 64 << 20) &&
	     !mdb_env_open(env, arguments[0], MDB_NOSYNC, 0600));
	must(!mdb_txn_begin(env, NULL, 0, &txn) && !mdb_dbi_open(txn, NULL, 0, &table));
	for (long record = 0; record < RECORDS; record++) {
		long words[13] = { record };

		must(!mdb_put(txn, table, &(MDB_val){ sizeof(record), &record }, &(MDB_val){ 100, words }, 0));
	}
	must(!mdb_txn_commit(txn) && !mdb_txn_begin(env, NULL, MDB_RDONLY, &reader));
	for (int i = 0; i < RECORDS; i++)
		get();
	return measure(get, repeats(100000), 1);
}

/* TPC-C's mix, in the same order each time. */
static void hundred_transactions(void)
{
	for (int step = 0; step < 100; step++) {
		uint32_t kind = step * 37 % 100, district = random() % DISTRICTS, customer = random() % CUSTOMERS;
		int64_t result = kind < 45 ? warehouse_new_order(district, customer, random()) :
				 kind < 88 ? warehouse_payment(district, customer, random() % 5000) :
				 kind < 92 ? warehouse_order_status(district, customer) :
				 kind < 96 ? warehouse_delivery() : warehouse_stock_level(district, 15);

		must(result >= 0 || result == -EBUSY);
	}
}

CASE(tpcc)
{
	for (int i = 0; i < 5; i++)
		hundred_transactions();
	return measure(hundred_transactions, is_counted() ? 2 : 10, 100) || warehouse_audit();
}

static int burst_size, bursts;
static pthread_barrier_t round_edge;

static void forward(long queue)
{
	pthread_barrier_wait(&round_edge);
	for (int i = 0; i < bursts; i++)
		must(burst_take(queue, burst_size) == burst_size && burst_pass(queue) == burst_size);
	pthread_barrier_wait(&round_edge);
}

static void *forward_for_ever(void *queue)
{
	for (;;)
		forward((long)queue);
	return NULL;
}

static void forward_first(void) { forward(0); }

/* Takes the size of a burst, and the number of threads. */
CASE(forward)
{
	long threads = atoi(arguments[1]);

	burst_size = atoi(arguments[0]);
	bursts = is_counted() ? 1000 : 20000;
	must(!burst_open_ports(threads));
	pthread_barrier_init(&round_edge, NULL, threads);
	for (long queue = 1; queue < threads; queue++)
		must(!pthread_create(&(pthread_t){ 0 }, NULL, forward_for_ever, (void *)queue));
	return measure(forward_first, 1, threads * bursts * burst_size);
}
