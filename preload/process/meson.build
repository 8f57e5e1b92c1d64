wrapper_sources += files('clone.c', 'exec.c', 'exit.c', 'late_libraries.c', 'privileges.c', 'release.c', 'signals.c', 'startup.c')
