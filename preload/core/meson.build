subdir('rules')
subdir('status')
subdir('sandbox')

preload_sources += files('capture.c', 'control.c', 'directory.c', 'process.c')
wrapper_sources += files('linkage.c', 'next.c')
