/* The paper's databases, and its forwarding of packets. */
#define _GNU_SOURCE
#include <errno.h>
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
