wrapper_sources += files('asynchronous.c', 'carry.c', 'descriptors.c', 'lookup.c', 'names.c', 'next.c', 'options.c', 'receive.c',
  'send.c', 'sockets.c', 'splice.c', 'syscall.c', 'waiting.c')
