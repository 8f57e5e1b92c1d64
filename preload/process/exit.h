#pragma once

/* Arranges for lanes to be finished at exit(). Call it from the constructor. */
void exit_watch(void);
