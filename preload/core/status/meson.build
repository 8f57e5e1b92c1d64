status_sources = files('stamped_rules.c', 'announce.c', 'table.c', 'workers.c', 'format.c', 'option.c', 'reason.c')
