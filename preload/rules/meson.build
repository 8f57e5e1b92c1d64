rules_sources = files()
