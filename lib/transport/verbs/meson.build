lib_sources += files('channel.c', 'device.c', 'iomap.c', 'lane.c', 'life.c', 'post.c', 'receive.c', 'send.c',
  'setup.c', 'wire.c')
