lib_sources += files('address.c', 'check.c', 'fork.c', 'guard.c', 'io.c', 'lock.c', 'log.c', 'own_fd.c', 'pool.c', 'text.c')
