preload_sources += files(
  'age.c',
  'course.c',
  'lease.c',
  'leg.c',
  'machine.c',
  'plain.c',
  'readiness.c',
  'receiving.c',
  'sending.c',
  'timers.c',
  'transfer.c',
)
