preload_sources += files('booking.c', 'closing.c', 'heirs.c', 'io_uring.c', 'lookup.c', 'queue_hint.c',
  'remainder.c', 'reuse.c',
  'route.c', 'schedule.c', 'share.c', 'stay.c', 'stream.c', 'transfer.c')
