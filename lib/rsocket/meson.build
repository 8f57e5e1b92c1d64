lib_sources += files(
  'bind.c', 'calls.c', 'connect.c', 'data_calls.c', 'iomap.c', 'listen.c', 'local.c',
  'local_iomap.c', 'name.c', 'options.c', 'settings.c', 'socket.c', 'stream.c',
  'datagram/datagram.c', 'datagram/header.c', 'datagram/peers.c', 'datagram/queue.c')
