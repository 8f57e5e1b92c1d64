preload_sources += files('drive.c', 'io_uring.c', 'lookup.c', 'readiness.c', 'remainder.c', 'share.c',
  'start.c', 'stream.c', 'transfer.c')
