/* For `run --summary`: gathers the status tables that processes announce, and adds them up. */
#pragma once

/* Sets the variable for our children, and returns the socket to wait on; or -1 with errno. */
int summary_open(void);

/* Takes what has arrived, without waiting. */
void summary_collect(void);

void summary_print(void);
