status_sources += files('calls.c', 'filter.c', 'mark.c', 'sandbox.c', 'trial.c')
