/* Any bytes as a Go program. Each site that is found must be those very bytes of its code. */
#include <string.h>

#include "go/plan.h"
#include "script.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct go_plan plan;

	if (go_plan_parse(&plan, data, size))
		return 0;
	REQUIRE(plan.is_go && plan.sites[GO_SYSCALL].address);
	for (const struct go_code *site = plan.sites; site < plan.sites + GO_SITE_COUNT; site++) {
		uint64_t offset = site->address - plan.text.p_vaddr;

		if (!site->address)
			continue;
		REQUIRE(site->size >= GO_JUMP_BYTES && site->size <= sizeof(site->bytes));
		REQUIRE(offset < size && offset + site->size <= plan.text.p_filesz);
		REQUIRE(plan.text.p_offset + offset + site->size <= size);
		REQUIRE(memcmp(data + plan.text.p_offset + offset, site->bytes, site->size) == 0);
	}
	return 0;
}
