lib_sources += files('budget.c')

subdir('shm')
subdir('verbs')
