status_sources = files('annex.c', 'announce.c', 'ledger.c', 'ledger_format.c', 'option.c', 'reason.c')
