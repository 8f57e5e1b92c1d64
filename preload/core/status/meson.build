status_sources = files('announce.c', 'ledger.c', 'ledger_format.c', 'reason.c')
