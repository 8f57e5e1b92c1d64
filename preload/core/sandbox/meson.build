status_sources += files('calls.c', 'mark.c', 'sandbox.c', 'trial.c')
