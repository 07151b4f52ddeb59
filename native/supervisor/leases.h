/* Holds one task to its leases: ends each on time, stops and resumes the host, times the GPU's drain. */
#ifndef FREERIDE_LEASES_H
#define FREERIDE_LEASES_H

#include "../page.h"

_Noreturn void enforce_leases(fr_page *page, uint32_t owner, bool gated, bool on_core);
/* Any thread. From now on the host is never stopped. */
void let_the_host_run(fr_slot *slot);

#endif
