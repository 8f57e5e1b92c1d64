wrapper_sources += files('carry.c', 'descriptors.c', 'lookup.c', 'names.c', 'next.c', 'options.c', 'receive.c',
  'send.c', 'sockets.c', 'splice.c', 'syscall.c', 'waiting.c')
