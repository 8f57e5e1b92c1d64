/* A plug-in that takes some of the loader's reserve of static TLS. */
static _Thread_local char taken[16] __attribute__((tls_model("initial-exec")));

char *static_tls(void);
char *static_tls(void)
{
	return taken;
}
