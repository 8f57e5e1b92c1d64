/* The one part of the support for Go that is in the preload itself. */
#pragma once

/* Loads the rest, if the environment asks for it. Call it from a constructor. */
void go_start_if_asked(void);
