lib_sources += files('address.c', 'check.c', 'clock.c', 'fork.c', 'guard.c', 'heap.c', 'io.c',
  'lock.c', 'log.c', 'own_fd.c', 'pool.c', 'private_table.c', 'text.c', 'thread.c')

# For tests that use clock.h and nothing else of the library.
clock_source = files('clock.c')
