status_sources = files()
