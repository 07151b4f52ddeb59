/* Holds one task to its leases: ends each on time, and stops and resumes the host. */
#ifndef FREERIDE_LEASES_H
#define FREERIDE_LEASES_H

#include "page/page.h"

_Noreturn void enforce_leases(fr_page *page, uint32_t owner, bool gated, bool on_core);
/* Any thread. While `must_run` stands, the host is never stopped. */
void let_the_host_run(fr_slot *slot, bool must_run);

#endif
