subdir('rules')
subdir('status')
subdir('sandbox')

preload_sources += files('process.c')
wrapper_sources += files('late_libraries.c', 'next.c')
