#pragma once

#include <check.h>

/* Each Check program defines this; main() runs it. */
Suite *test_suite(void);
