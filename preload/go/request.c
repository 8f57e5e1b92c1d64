#include "go/request.h"

#include <limits.h>
#include <string.h>

#include "base/log.h"
#include "core/linkage.h"
#include "core/next.h"
#include "core/process.h"
#include "go/divert.h"
#include "loader/lookup.h"

#define WAY_TO_LIBRARY "go/" GO_LIBRARY

void go_start_if_asked(void)
{
	const char *value = secure_getenv(GO_VARIABLE);
	char path[PATH_MAX + sizeof(WAY_TO_LIBRARY)];

	/* Under the loader, a change of rights must end our thread, which `direct` would keep. */
	if (secure_getenv(GO_PROGRAM_VARIABLE)) {
		process_forgo_direct();
		return;
	}
	if (!value || strcmp(value, "1") != 0 || loader_is_musl() ||
	    !realpath(linkage_path_of(go_start_if_asked), path))
		return;
	memcpy(strrchr(path, '/') + 1, WAY_TO_LIBRARY, sizeof(WAY_TO_LIBRARY));
	void *library = NEXT(dlopen)(path, RTLD_NOW);
	__typeof__(rspreload_go_divert_self) *divert =
		library ? dlsym(library, "rspreload_go_divert_self") : NULL;
	const char *obstacle = divert ? divert() : dlerror();

	if (!obstacle)
		return;
	log_info(GO_VARIABLE " has no effect: %s %s", program_invocation_short_name, obstacle);
	/* So a process has the library only if it is in use, which `doctor` goes by. */
	if (library)
		dlclose(library);
}
