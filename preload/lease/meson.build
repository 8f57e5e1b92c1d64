preload_sources += files('lease.c', 'leg.c', 'machine.c', 'plain.c', 'readiness.c', 'timers.c', 'transfer.c')
