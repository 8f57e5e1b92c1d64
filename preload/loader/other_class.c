/* What a 32-bit program loads in our place. The dynamic linker would complain if it found none. */
const char *asan_options(void) __asm__("__asan_default_options");

/* ASan would otherwise end the program, because this library comes before its runtime. */
const char *asan_options(void)
{
	return "verify_asan_link_order=0";
}
