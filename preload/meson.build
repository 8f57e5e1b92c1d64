preload_includes = [lib_includes, include_directories('.')]
preload_sources = []

subdir('rules')
subdir('status')
subdir('pairing')
