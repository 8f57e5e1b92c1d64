subdir('rules')
subdir('status')
subdir('sandbox')

preload_sources += files('capture.c', 'control.c', 'directory.c', 'process.c')
wrapper_sources += files('late_libraries.c', 'linkage.c', 'next.c')
