wrapper_sources += files('exec.c', 'exit.c', 'privileges.c', 'release.c', 'signals.c', 'startup.c')
