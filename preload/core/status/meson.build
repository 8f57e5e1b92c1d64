status_sources = files('stamped_rules.c', 'announce.c', 'table.c', 'format.c', 'option.c', 'reason.c')
