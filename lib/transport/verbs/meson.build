lib_sources += files('aside.c', 'channel.c', 'device.c', 'iomap.c', 'lane.c', 'life.c', 'path.c', 'post.c',
  'receive.c', 'send.c', 'setup.c', 'wire.c')
