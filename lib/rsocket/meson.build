lib_sources += files(
  'bind.c', 'connect.c', 'listen.c', 'local.c', 'local_iomap.c', 'options.c', 'single_fd.c',
  'socket.c', 'stream.c', 'usual_options.c',
  'calls/calls.c', 'calls/data_calls.c', 'calls/iomap_calls.c',
  'common/name.c', 'common/settings.c',
  'datagram/datagram.c', 'datagram/header.c', 'datagram/peers.c', 'datagram/queue.c')
