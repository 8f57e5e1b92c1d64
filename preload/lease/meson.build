preload_sources += files('leg.c', 'machine.c')
